"""Training detectors from given boxes."""

from collections.abc import Sequence

import torch

from dpm_torch.data.images import upright_size
from dpm_torch.data.samples import Sample
from dpm_torch.data.splits import fingerprints
from dpm_torch.errors import require
from dpm_torch.features.extractors import Extractor
from dpm_torch.models.dpm import DPM
from dpm_torch.tasks.detector_settings import DetectorSettings
from dpm_torch.tasks.detector_training import DetectorTrainer, Photos
from dpm_torch.tasks.run import Run
from dpm_torch.training.mining import Objects
from dpm_torch.training.mirrors import describe_mirrors, find_mirrors
from dpm_torch.training.targets import Target, padded


def train_detectors(samples: Sequence[Sample], settings: DetectorSettings, extractor: Extractor, run: Run) -> DPM:
    """Every box that is not `difficult` is a positive. Every photo is a negative, away from the class's boxes."""
    classes = sorted({label for sample in samples for label in sample.labels})
    require(classes, "the training photos have no boxes")
    targets, objects = [], {}
    for photo, sample in enumerate(samples):
        if instances := [instance for instance in sample.instances or () if instance.name in classes]:
            labels = [classes.index(instance.name) for instance in instances]
            size = upright_size(sample.path)
            boxes = [padded(instance.box, size) for instance in instances]
            crowds = torch.tensor([instance.crowd for instance in instances])
            objects[photo] = Objects(torch.tensor(labels), torch.tensor(boxes, dtype=torch.float), crowds)
            for instance, label, box in zip(instances, labels, boxes, strict=True):
                if not instance.difficult:
                    targets.append(Target(photo, label, box, true_box=instance.box))
    negatives = torch.ones(len(samples), len(classes), 2, dtype=torch.bool)
    trainer = DetectorTrainer(Photos([sample.path for sample in samples], negatives, objects), classes, extractor, run)
    dpm = trainer.train(targets, _classes_with_twins(targets, settings, trainer), settings)
    dpm.trained_on = fingerprints(samples)
    run.log_weights(dpm)
    return dpm


def _classes_with_twins(targets: Sequence[Target], settings: DetectorSettings, trainer: DetectorTrainer) -> list[bool]:
    """Only a class that is its own mirror image may search with its mirrored filters too."""
    if settings.mirrored is not None:
        return [settings.mirrored] * len(trainer.classes)
    examples = {
        name: [(target.photo, target.box) for target in targets if target.label == label]
        for label, name in enumerate(trainer.classes)
    }
    mirrors = find_mirrors(examples, trainer.read, trainer.run.team)
    print(describe_mirrors(mirrors, "task.mirrored"), flush=True)
    return [mirrors[name] == name for name in trainer.classes]
