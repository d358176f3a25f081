"""Filter banks: the filters of many classes, stacked for one `conv2d`."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from dpm_torch.features.extractors import Extractor
from dpm_torch.features.layouts import Size
from dpm_torch.models.component import Component

MAX_FILTERS = 256  # in one bank, unless a single class has more: this bounds the memory of the responses


@dataclass(frozen=True)
class FilterBank:
    """V views of K classes, each class's views in a row. A view is a component or its mirrored twin."""

    roots: Tensor  # (V, h, w, C), smaller roots filled with zeros at the bottom and right
    root_sizes: Tensor  # (V, 2)
    parts: Tensor  # (V, P, part h, part w, C)
    anchors: Tensor  # (V, P, 2)
    deformations: Tensor  # (V, P, 4)
    offsets: Tensor  # (V, n)
    box_coefficients: Tensor  # (V, 4, 2 P + 3)
    components: Tensor  # (V,): each view's index among the model's components
    twins: Tensor  # (V,) bool: which views are mirrored
    labels: Tensor  # (V,)
    classes: int  # K
    mirrored_channels: Tensor  # (C,)
    padding: Size
    first_octave: int
    radius: int


def make_banks(
    components: Sequence[Component], extractor: Extractor, radius: int, labels: Collection[int] | None = None
) -> Iterator[FilterBank]:
    """Stack the components of the classes in `labels` (default: all). The banks are differentiable in the weights."""
    classes: dict[int, list[tuple[int, Component, bool]]] = {}
    for index, component in enumerate(components):
        if labels is None or component.label in labels:
            twins = (False, True)[: component.views]
            classes.setdefault(component.label, []).extend((index, component, twin) for twin in twins)

    alike: dict[object, list[list[tuple[int, Component, bool]]]] = {}
    for views in classes.values():
        alike.setdefault((len(views), stacking_key(views[0][1])), []).append(views)
    for group in alike.values():
        filters = sum(max(len(component.parts), 1) for _, component, _ in group[0])
        banks = -(-len(group) // max(MAX_FILTERS // filters, 1))
        size = -(-len(group) // banks)
        for start in range(0, len(group), size):
            chosen = group[start : start + size]
            yield _stack(list(itertools.chain(*chosen)), len(chosen), extractor, radius)


def stacking_key(component: Component) -> object:
    """What components must have in common to share a bank, as those of one class do."""
    return component.parts.shape, component.offsets.shape, component.padding, component.first_octave


def _stack(views: list[tuple[int, Component, bool]], classes: int, extractor: Extractor, radius: int) -> FilterBank:
    indices, components, flags = zip(*views, strict=True)
    first = components[0]
    device = first.root.device
    twins = torch.tensor(flags, device=device)
    root_sizes = torch.tensor([c.root.shape[:2] for c in components], device=device)
    height, width = (max(c.root.shape[axis] for c in components) for axis in (0, 1))
    roots = [extractor.mirror(c.root) if twin else c.root for _, c, twin in views]

    anchors = torch.stack([c.anchors for c in components])
    mirrored_x = 2 * root_sizes[:, 1:] - anchors[..., 1] - first.parts.shape[2]
    anchors[..., 1] = torch.where(twins[:, None], mirrored_x, anchors[..., 1])
    signs = torch.tensor([[[1, -1 if twin else 1, 1, 1]] for twin in flags], device=device)
    return FilterBank(
        roots=torch.stack([F.pad(root, (0, 0, 0, width - root.shape[1], 0, height - len(root))) for root in roots]),
        root_sizes=root_sizes,
        parts=torch.stack([extractor.mirror(c.parts) if twin else c.parts for _, c, twin in views]),
        anchors=anchors,
        deformations=torch.stack([c.deformations for c in components]) * signs,
        offsets=torch.stack([c.offsets for c in components]),
        box_coefficients=torch.stack([c.box_coefficients[int(twin)] for _, c, twin in views]),
        components=torch.tensor(indices, device=device),
        twins=twins,
        labels=torch.tensor([c.label for c in components], device=device),
        classes=classes,
        mirrored_channels=extractor.mirrored_channels,
        padding=first.padding,
        first_octave=first.first_octave,
        radius=radius,
    )
