"""Finding boxes from image labels alone (Pandey and Lazebnik, section 4)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from dpm_torch.data.images import read_image, upright_size
from dpm_torch.data.samples import Sample, split_pose
from dpm_torch.data.splits import fingerprints
from dpm_torch.errors import require
from dpm_torch.features.backbones import Backbone
from dpm_torch.features.extractors import Extractor
from dpm_torch.models.class_maps import ClassMaps, blob_box
from dpm_torch.models.component import Component
from dpm_torch.models.dpm import DPM
from dpm_torch.models.localizer import Localizer, Located
from dpm_torch.models.rules import PlacementRule
from dpm_torch.ops.cropping import recrop
from dpm_torch.tasks.detector_settings import DetectorSettings
from dpm_torch.tasks.detector_training import DetectorTrainer, Photos
from dpm_torch.tasks.run import Run
from dpm_torch.training.discovery import Discovery, DiscoverySettings
from dpm_torch.training.targets import Target
from dpm_torch.training.team import Team
from dpm_torch.training.tokens import learn_class_maps

_BACKGROUND_PHOTOS = 60
_WHOLE_IMAGE_RESOLUTION = 256  # on finer levels no root covers 40% of a photo
_SIDES = {"left": False, "right": True}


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


@torch.no_grad()
def train_localizer(
    samples: Sequence[Sample], settings: LocalizeSettings, extractor: Extractor, run: Run
) -> tuple[Localizer, list[Located]]:
    """The model, and what each of its stages finds in each photo that has labels."""
    samples = [replace(sample, instances=None) for sample in samples]  # from here on no box can be seen
    classes = sorted({label for sample in samples for label in sample.labels})
    # Photos that face left and right teach one model: each pose is a view of it.
    views = {label: _view(label, settings.mirrored) for label in classes}
    models = sorted({model for model, _ in views.values()})
    label_of = {model: label for label, (model, _) in views.items()}
    negatives = torch.tensor([[sample.lacks(label_of[model]) for model in models] for sample in samples])
    for model, count in zip(models, negatives.sum(0).tolist(), strict=True):
        kind = split_pose(label_of[model])[0]
        advice = "Add a folder of photos without it, such as background/, and leave that out with"
        require(count, f"finding {kind} needs negatives, but every photo has one. {advice} dataset.classes=[{kind}]")

    trainer = DetectorTrainer(Photos([sample.path for sample in samples], negatives), models, extractor, run)
    positives = [sample for sample in samples if sample.labels]
    targets = [
        Target(photo, models.index(views[label][0]), (0, 0, 1, 1), views[label][1])
        for photo, sample in enumerate(samples)
        for label in sample.labels
    ]
    maps = _class_maps(samples, classes, trainer) if settings.start == "discovery" else None
    stages: list[DPM] = []
    history: list[list[Located]] = []
    for stage in range(settings.refinements + 1):
        title = f"refinement {stage}: " if stage else "initialization: "
        if stage:
            boxes = torch.cat([located.cropped[0] for located in history[-1]]).tolist()
        elif maps is not None:
            boxes = _blobs(samples, classes, maps, settings.edge_energy, trainer)
        elif settings.start == "discovery":
            boxes = _discover(targets, trainer, settings)
        else:
            boxes = [[0, 0, *upright_size(samples[target.photo].path)[::-1]] for target in targets]
        targets = [target._replace(box=tuple(box)) for target, box in zip(targets, boxes, strict=True)]
        if stage or settings.start == "discovery":
            dpm = trainer.train(targets, settings, title)
        else:
            coarse = replace(settings, resolution=_WHOLE_IMAGE_RESOLUTION, min_overlap=settings.min_image_overlap)
            rule = PlacementRule(inside_image=True, min_image_overlap=settings.min_image_overlap)
            dpm = trainer.train(targets, replace(coarse, predict_boxes=False), title, rule)
        stages.append(run.prepare(_by_label(dpm, views)))
        run.log_weights(stages[-1], stage)
        history.append(locate(Localizer(stages[-1:], settings.edge_energy, maps), positives, run.team))
    stages[-1].trained_on = fingerprints(samples)
    return Localizer(stages, settings.edge_energy, maps), list(map(Located.joined, zip(*history, strict=True)))


def locate(model: Localizer, samples: Sequence[Sample], team: Team) -> list[Located]:
    """The best box of each of each photo's labels."""

    def located(sample: Sample) -> Located:
        return model.locate(read_image(sample.path), [model.classes.index(label) for label in sample.labels])

    return team.map(located, samples, "locating")


def _view(label: str, mirrored: bool) -> tuple[str, bool | None]:
    """The model that learns a label, and whether the label is its mirrored view; None if it takes both."""
    kind, pose = split_pose(label)
    return (f"{kind}-left", _SIDES[pose]) if mirrored and pose in _SIDES else (label, None)


def _discover(targets: Sequence[Target], trainer: DetectorTrainer, settings: LocalizeSettings) -> list[list[float]]:
    background = map(trainer.read, trainer.negative_order[:_BACKGROUND_PHOTOS])
    discovery = Discovery(background, settings.discovery, trainer.run.compiled)
    numbers = [[n for n, target in enumerate(targets) if target.label == k] for k in range(len(trainer.classes))]

    def found(own: list[int]) -> torch.Tensor:
        twins = [targets[number].twin if settings.mirrored else False for number in own]
        return discovery.boxes(lambda n: trainer.read(targets[own[n]].photo), twins, settings.components).cpu()

    boxes = torch.cat(trainer.run.team.map(found, numbers, "discovering", "classes"))
    return boxes[torch.tensor([number for own in numbers for number in own]).argsort()].tolist()


def _class_maps(samples: Sequence[Sample], classes: list[str], trainer: DetectorTrainer) -> ClassMaps | None:
    """With pretrained features, a map for each label. The poses of a class share theirs."""
    if not isinstance(backbone := trainer.extractor, Backbone):
        return None
    kinds = sorted({split_pose(label)[0] for label in classes})
    shows = torch.tensor([[kind in {split_pose(own)[0] for own in s.labels} for kind in kinds] for s in samples])
    lacks = torch.tensor([[sample.lacks(kind) for kind in kinds] for sample in samples])
    maps = learn_class_maps(backbone, trainer.read, shows, lacks, trainer.run.team)
    rows = [kinds.index(split_pose(label)[0]) for label in classes]
    return ClassMaps(maps.filters[rows], maps.background[rows], maps.power)


def _blobs(
    samples: Sequence[Sample], classes: list[str], maps: ClassMaps, energy: float, trainer: DetectorTrainer
) -> list[list[float]]:
    """The re-cropped box of the weightiest blob, for each label of each photo."""
    backbone = cast(Backbone, trainer.extractor)

    def boxes(photo: int) -> list[list[float]]:
        image, labels = trainer.read(photo), [classes.index(label) for label in samples[photo].labels]
        heats = maps(backbone.tokens(image).maps, labels)
        return [
            recrop(image, blob_box(heat, (image.shape[1], image.shape[2])).to(heat), energy).tolist() for heat in heats
        ]

    photos = [photo for photo, sample in enumerate(samples) if sample.labels]
    return [box for own in trainer.run.team.map(boxes, photos, "discovering") for box in own]


def _by_label(dpm: DPM, views: dict[str, tuple[str, bool | None]]) -> DPM:
    """A detector for each label, in which a view that is a pose of its own has become a plain component."""
    components, thresholds = [], []
    for label, (model, twin) in enumerate(views.values()):
        source = dpm.classes.index(model)
        thresholds.append(float(dpm.thresholds[source]))
        [bank] = dpm.banks([source])
        for view in (bank.twins == bool(twin)).nonzero()[:, 0].tolist():
            own = dpm.components[int(bank.components[view])]
            root = dpm.extractor.mirror(own.root) if bank.twins[view] else own.root
            star = bank.parts[view], bank.deformations[view], bank.offsets[view], bank.anchors[view]
            settings: dict[str, Any] = own.settings() | {"label": label, "mirrored": own.mirrored and twin is None}
            boxes = own.box_coefficients if twin is None else bank.box_coefficients[view, None]
            components.append(Component(root, *star, boxes, **settings))
    return DPM(list(views), components, dpm.extractor, dpm.layout, dpm.rule, dpm.radius, thresholds)
