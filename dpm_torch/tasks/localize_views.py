"""Which of a localizer's labels share a model, and which photos are whose negatives.

Two labels that are each other's mirror images teach one model: each is a view of it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpm_torch.data.samples import Sample, split_pose
from dpm_torch.errors import require
from dpm_torch.models.component import Component
from dpm_torch.models.dpm import DPM
from dpm_torch.training.mirrors import Mirrors

_OPPOSITES = {"left": "right", "right": "left"}


class View(NamedTuple):
    """How a label is learned."""

    model: str
    twin: bool | None  # whether it is the model's mirrored view; None if it takes both
    mirrored: bool  # whether the model has a mirrored view


def views_of(mirrors: Mirrors) -> dict[str, View]:
    """Each label's view. Of a pair, the label that sorts first is the plain one."""
    views = {}
    for label, mirror in mirrors.items():
        if mirror is None:
            views[label] = View(label, False, mirrored=False)
        else:
            views[label] = View(min(label, mirror), None if mirror == label else label > mirror, mirrored=True)
    return views


def named_mirror(label: str) -> str:
    """The mirror image that a label's name suggests.

    >>> named_mirror("horse-left"), named_mirror("horse-rear")
    ('horse-right', 'horse-rear')
    """
    kind, pose = split_pose(label)
    return f"{kind}-{_OPPOSITES[pose]}" if pose in _OPPOSITES else label


def model_names(views: dict[str, View]) -> list[str]:
    return sorted({view.model for view in views.values()})


def negative_photos(samples: Sequence[Sample], views: dict[str, View]) -> Tensor:
    """(I, models, 2) bool: the photos that each model's plain view, and its twin, must not fire in.

    Those are the photos that lack a label's class, and those that show only its mirror image. Where that leaves none,
    the class's other poses serve.
    """
    models = model_names(views)
    negatives = torch.zeros(len(samples), len(models), 2, dtype=torch.bool)
    for label, view in views.items():
        kind = split_pose(label)[0]
        partners = {other for other in views if other != label and views[other].model == view.model}
        poses = [{name for name in s.labels + s.also_shows if split_pose(name)[0] == kind} for s in samples]
        lacking = [shown <= partners for shown in poses]
        if not any(lacking):
            lacking = [shown.isdisjoint({label, kind}) for shown in poses]
        advice = (
            f"Add a folder of photos without it, such as background/, and leave that out with dataset.classes=[{kind}]"
        )
        require(any(lacking), f"finding {kind} needs negatives, but every photo has one. {advice}")
        sides = slice(None) if view.twin is None or not partners else slice(view.twin, view.twin + 1)
        negatives[:, models.index(view.model), sides] = torch.tensor(lacking)[:, None]
    return negatives


def by_label(dpm: DPM, views: dict[str, View]) -> DPM:
    """A detector for each label, in which a view that is a label of its own has become a plain component."""
    components, thresholds = [], []
    for label, (model, twin, _) in enumerate(views.values()):
        source = dpm.classes.index(model)
        thresholds.append(float(dpm.thresholds[source]))
        [bank] = dpm.banks([source])
        for view in (bank.twins == bool(twin)).nonzero()[:, 0].tolist():
            shared = dpm.components[int(bank.components[view])]
            root = dpm.extractor.mirror(shared.root) if bank.twins[view] else shared.root
            star = bank.parts[view], bank.deformations[view], bank.offsets[view], bank.anchors[view]
            settings: dict[str, Any] = shared.settings() | {
                "label": label,
                "mirrored": shared.mirrored and twin is None,
            }
            boxes = shared.box_coefficients if twin is None else bank.box_coefficients[view, None]
            components.append(Component(root, *star, boxes, **settings))
    return DPM(list(views), components, dpm.extractor, dpm.layout, dpm.rule, dpm.radius, thresholds)
