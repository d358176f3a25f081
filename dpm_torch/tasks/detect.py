"""Training detectors from given boxes."""

from collections.abc import Sequence

import torch

from dpm_torch.data.samples import Sample
from dpm_torch.data.splits import fingerprints
from dpm_torch.errors import require
from dpm_torch.features.extractors import Extractor
from dpm_torch.models.dpm import DPM
from dpm_torch.tasks.detector_settings import DetectorSettings
from dpm_torch.tasks.detector_training import DetectorTrainer, Photos
from dpm_torch.tasks.run import Run
from dpm_torch.training.targets import Target


def train_detectors(samples: Sequence[Sample], settings: DetectorSettings, extractor: Extractor, run: Run) -> DPM:
    """Every box that is not `difficult` is a positive. Every photo is a negative, away from the class's boxes."""
    classes = sorted({label for sample in samples for label in sample.labels})
    require(classes, "the training photos have no boxes")
    targets, objects = [], {}
    for photo, sample in enumerate(samples):
        if own := [instance for instance in sample.instances or () if instance.name in classes]:
            labels = [classes.index(instance.name) for instance in own]
            objects[photo] = torch.tensor(labels), torch.tensor([instance.box for instance in own], dtype=torch.float)
            targets += [Target(photo, k, i.box) for k, i in zip(labels, own, strict=True) if not i.difficult]
    photos = Photos(
        [sample.path for sample in samples], torch.ones(len(samples), len(classes), dtype=torch.bool), objects
    )
    dpm = DetectorTrainer(photos, classes, extractor, run).train(targets, settings)
    dpm.trained_on = fingerprints(samples)
    run.log_weights(dpm)
    return dpm
