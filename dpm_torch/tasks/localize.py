"""Finding boxes from image labels alone (Pandey and Lazebnik, section 4)."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch

from dpm_torch.data.images import read_image, upright_size
from dpm_torch.data.samples import Box, Dataset, Sample, split_pose
from dpm_torch.data.splits import fingerprints
from dpm_torch.errors import Notice, is_out_of_memory, require
from dpm_torch.features.backbones import Backbone
from dpm_torch.features.extractors import Extractor
from dpm_torch.models.class_maps import ClassMaps, blob_box
from dpm_torch.models.dpm import DPM
from dpm_torch.models.localizer import Localizer, Located
from dpm_torch.models.rules import PlacementRule
from dpm_torch.ops.cropping import is_blank, recrop
from dpm_torch.tasks.detector_settings import DetectorSettings
from dpm_torch.tasks.detector_training import DetectorTrainer, Photos
from dpm_torch.tasks.localize_views import View, by_label, model_names, named_mirror, negative_photos, views_of
from dpm_torch.tasks.run import Run
from dpm_torch.training.discovery import Discovery, DiscoverySettings
from dpm_torch.training.mirrors import Mirrors, describe_mirrors, find_mirrors
from dpm_torch.training.targets import Target
from dpm_torch.training.team import Team
from dpm_torch.training.tokens import learn_class_maps

_BACKGROUND_PHOTOS = 60
_WHOLE_IMAGE_RESOLUTION = 256  # on finer levels no root covers 40% of a photo


@dataclass
class LocalizeSettings(DetectorSettings):
    """`conf/task/localize.yaml` says what each one does."""

    ignore_pose: bool
    start: str
    discovery: DiscoverySettings
    min_image_overlap: float
    refinements: int
    edge_energy: float
    instances: int
    test: bool | None

    def __post_init__(self) -> None:
        super().__post_init__()
        starts = "discovery", "whole_images"
        require(self.start in starts, f"task.start must be {' or '.join(starts)}, not {self.start}")
        require(0.2 <= self.min_image_overlap <= 0.9, "task.min_image_overlap must be from 0.2 to 0.9")
        require(self.refinements >= 0, f"task.refinements must be at least 0, not {self.refinements}")
        require(self.instances >= 1, f"task.instances must be at least 1, not {self.instances}")
        require(0 < self.edge_energy <= 1, f"task.edge_energy must be above 0 and at most 1, not {self.edge_energy}")


class _Sighting(NamedTuple):
    """A label of a photo."""

    photo: int
    label: str


@torch.no_grad()
def train_localizer(
    dataset: Dataset, settings: LocalizeSettings, extractor: Extractor, run: Run
) -> tuple[Localizer, list[Located]]:
    """The model, and what each of its stages finds in each training photo that has labels."""
    samples = [replace(sample, instances=None) for sample in dataset.train]  # from here on no box can be seen
    classes = dataset.classes
    positives = [photo for photo, sample in enumerate(samples) if sample.labels]
    teaching = _without_blank_positives(samples, run.team)

    def trainer_for(views: dict[str, View]) -> DetectorTrainer:
        photos = Photos([sample.path for sample in samples], negative_photos(teaching, views))
        return DetectorTrainer(photos, model_names(views), extractor, run)

    mirrors, unknown = _assumed_mirrors(dataset, settings.mirrored)
    views = views_of(mirrors)
    trainer = trainer_for(views)
    sightings = [_Sighting(photo, label) for photo, sample in enumerate(teaching) for label in sample.labels]
    maps = _class_maps(teaching, classes, trainer) if settings.start == "discovery" else None
    if maps is not None:
        boxes = _blobs(teaching, classes, maps, settings.edge_energy, trainer)
    elif settings.start == "discovery":
        boxes = _discover(sightings, views, trainer, settings)
    else:
        boxes = {sighting: (0, 0, *upright_size(samples[sighting.photo].path)[::-1]) for sighting in sightings}

    if unknown:
        examples = {name: [(s.photo, boxes[s]) for s in sightings if s.label == name] for name in unknown}
        mirrors |= find_mirrors(examples, trainer.read, run.team)
        views = views_of(mirrors)
        trainer = trainer_for(views)
        one_way = [s for s in sightings if s.label in unknown and mirrors[s.label] != s.label]
        if one_way and maps is None and settings.start == "discovery":  # knowing how they face helps to find them
            boxes |= _discover(one_way, views, trainer, settings)
    if settings.mirrored is None:
        print(describe_mirrors(mirrors, "task.mirrored"), flush=True)

    stages: list[DPM] = []
    history: list[list[Located]] = []
    for stage in range(settings.refinements + 1):
        stages.append(run.prepare(_train_stage(stage, boxes, views, trainer, settings)))
        run.log_weights(stages[-1], stage)
        model = Localizer(stages[-1:], settings.edge_energy, maps)
        history.append(locate(model, [samples[photo] for photo in positives], run.team))
        for photo, located in zip(positives, history[-1], strict=True):
            for label, box, score in zip(samples[photo].labels, located.cropped[0], located.scores[0], strict=True):
                if score.isfinite() and (photo, label) in boxes:
                    boxes[_Sighting(photo, label)] = tuple(box.tolist())
    stages[-1].trained_on = fingerprints(samples)
    return Localizer(stages, settings.edge_energy, maps), list(map(Located.joined, zip(*history, strict=True)))


def locate(model: Localizer, samples: Sequence[Sample], team: Team) -> list[Located]:
    """The best box of each of each photo's labels."""

    def located(sample: Sample) -> Located:
        try:
            return model.locate(read_image(sample.path), [model.classes.index(label) for label in sample.labels])
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        warnings.warn(f"{sample.path} ran out of memory, and has no box", Notice, stacklevel=1)
        return Located.nothing(len(model.stages), len(sample.labels), upright_size(sample.path))

    return team.map(located, samples, "locating")


def _without_blank_positives(samples: Sequence[Sample], team: Team) -> list[Sample]:
    """A blank photo would teach that nothing is an object, so it becomes neither a positive nor a negative."""
    blanks = team.map(lambda sample: bool(sample.labels) and is_blank(read_image(sample.path)), samples, "looking")
    kept = [
        replace(sample, labels=(), also_shows=sample.labels + sample.also_shows) if blank else sample
        for sample, blank in zip(samples, blanks, strict=True)
    ]
    lost = {label for sample in samples for label in sample.labels} - {label for s in kept for label in s.labels}
    require(not lost, f"all photos of {', '.join(sorted(lost))} are blank")
    return kept


def _assumed_mirrors(dataset: Dataset, mirrored: bool | None) -> tuple[Mirrors, list[str]]:
    """Each label's mirror image to start with, and the labels for which the photos are to decide."""
    if mirrored is False:
        return dict.fromkeys(dataset.classes), []
    if mirrored:
        return {label: named_mirror(label) for label in dataset.classes}, []
    mirrors: Mirrors = {label: named_mirror(label) if dataset.has_stated_poses else label for label in dataset.classes}
    return mirrors, [label for label in mirrors if mirrors[label] == label]


def _train_stage(
    stage: int,
    boxes: dict[_Sighting, Box],
    views: dict[str, View],
    trainer: DetectorTrainer,
    settings: LocalizeSettings,
) -> DPM:
    """A detector for each label, from the boxes so far."""
    models = list(trainer.classes)
    targets = [
        Target(photo, models.index(views[label].model), box, views[label].twin) for (photo, label), box in boxes.items()
    ]
    has_twin = {view.model: view.mirrored for view in views.values()}
    mirrored = [has_twin[model] for model in models]
    title = f"refinement {stage}: " if stage else "initialization: "
    if stage or settings.start == "discovery":
        return by_label(trainer.train(targets, mirrored, settings, title), views)
    overlap = settings.min_image_overlap
    coarse = replace(settings, resolution=_WHOLE_IMAGE_RESOLUTION, min_overlap=overlap, predict_boxes=False)
    rule = PlacementRule(inside_image=True, min_image_overlap=overlap)
    return by_label(trainer.train(targets, mirrored, coarse, title, rule), views)


def _discover(
    sightings: Sequence[_Sighting], views: dict[str, View], trainer: DetectorTrainer, settings: LocalizeSettings
) -> dict[_Sighting, Box]:
    background = map(trainer.read, trainer.negative_order[:_BACKGROUND_PHOTOS])
    discovery = Discovery(background, settings.discovery, trainer.run.compiled)
    groups = [[s for s in sightings if views[s.label].model == model] for model in trainer.classes]

    def found(group: list[_Sighting]) -> dict[_Sighting, Box]:
        twins = [views[sighting.label].twin for sighting in group]
        boxes = discovery.boxes(lambda number: trainer.read(group[number].photo), twins, settings.components)
        return dict(zip(group, map(tuple, boxes.tolist()), strict=True))

    results = trainer.run.team.map(found, list(filter(None, groups)), "discovering", "classes")
    boxes = {sighting: box for result in results for sighting, box in result.items()}
    return {sighting: boxes[sighting] for sighting in sightings}


def _class_maps(samples: Sequence[Sample], classes: list[str], trainer: DetectorTrainer) -> ClassMaps | None:
    """With pretrained features, a map for each label. The poses of a class share theirs."""
    if not isinstance(backbone := trainer.extractor, Backbone):
        return None
    kinds = sorted({split_pose(label)[0] for label in classes})
    shows = torch.tensor([[kind in {split_pose(own)[0] for own in s.labels} for kind in kinds] for s in samples])
    lacks = torch.tensor([[sample.lacks(kind) for kind in kinds] for sample in samples])
    lacks[:, ~lacks.any(0)] = True  # poses that are each other's only negatives: all photos stand for the background
    maps = learn_class_maps(backbone, trainer.read, shows, lacks, trainer.run.team)
    rows = [kinds.index(split_pose(label)[0]) for label in classes]
    return ClassMaps(maps.filters[rows], maps.background[rows], maps.power)


def _blobs(
    samples: Sequence[Sample], classes: list[str], maps: ClassMaps, energy: float, trainer: DetectorTrainer
) -> dict[_Sighting, Box]:
    """The re-cropped box of the weightiest blob, for each label of each photo."""
    backbone = cast(Backbone, trainer.extractor)

    def boxes(photo: int) -> list[list[float]]:
        image, labels = trainer.read(photo), [classes.index(label) for label in samples[photo].labels]
        heats = maps(backbone.tokens(image).maps, labels)
        return [
            recrop(image, blob_box(heat, (image.shape[1], image.shape[2])).to(heat), energy).tolist() for heat in heats
        ]

    photos = [photo for photo, sample in enumerate(samples) if sample.labels]
    found = zip(photos, trainer.run.team.map(boxes, photos, "discovering"), strict=True)
    return {
        _Sighting(photo, label): (x1, y1, x2, y2)
        for photo, corners in found
        for label, (x1, y1, x2, y2) in zip(samples[photo].labels, corners, strict=True)
    }
