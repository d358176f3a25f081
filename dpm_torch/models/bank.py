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
TILE = 6  # cells along each side of a piece of a root that may leave the image, which keeps the canvas's margins narrow


@dataclass(frozen=True)
class FilterBank:
    """V views of K classes, each class's views in a row. A view is a component or its mirrored twin."""

    tiles: Tensor  # (V, T, h, w, C): the roots, cut into tiles of one size that are filled up with zeros
    tile_anchors: Tensor  # (V, T, 2)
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
    paddings: Tensor  # (V, 2)
    bounds: Tensor  # (V, 3, 2), on the host: see `_bounds`
    host_paddings: set[Size]
    first_octave: int
    radius: int


def make_banks(
    components: Sequence[Component],
    extractor: Extractor,
    radius: int,
    labels: Collection[int] | None = None,
    most: int = MAX_FILTERS,
) -> Iterator[FilterBank]:
    """Stack the components of the classes in `labels` (default: all). The banks are differentiable in the weights."""
    classes: dict[int, list[tuple[int, Component, bool]]] = {}
    for index, component in enumerate(components):
        if labels is None or component.label in labels:
            twins = (False, True)[: component.views]
            classes.setdefault(component.label, []).extend((index, component, twin) for twin in twins)

    alike: dict[object, list[list[tuple[int, Component, bool]]]] = {}
    for views in sorted(classes.values(), key=lambda views: views[0][1].padding):
        alike.setdefault((len(views), stacking_key(views[0][1])), []).append(views)
    for group in alike.values():
        filters = sum(max(len(component.parts), 1) for _, component, _ in group[0])
        banks = -(-len(group) // max(most // filters, 1))
        size = -(-len(group) // banks)
        for start in range(0, len(group), size):
            chosen = group[start : start + size]
            yield _stack(list(itertools.chain(*chosen)), len(chosen), extractor, radius)


def stacking_key(component: Component) -> object:
    """What components must have in common to share a bank, as those of one class do."""
    return component.parts.shape, component.offsets.shape, any(component.padding), component.first_octave


def tile_size(components: Sequence[Component]) -> Size:
    """Without padding a canvas has no margins, and a root stays whole."""
    height, width = (max(TILE if any(c.padding) else c.root.shape[axis] for c in components) for axis in (0, 1))
    return height, width


def _tiled(roots: Sequence[Tensor], size: Size) -> tuple[Tensor, Tensor]:
    corners = [list(itertools.product(range(0, r.shape[0], size[0]), range(0, r.shape[1], size[1]))) for r in roots]
    count, tiles = max(map(len, corners)), []
    for root, own in zip(roots, corners, strict=True):
        root = F.pad(root, (0, 0, 0, -root.shape[1] % size[1], 0, -root.shape[0] % size[0]))
        pieces = root.unflatten(1, (-1, size[1])).unflatten(0, (-1, size[0])).transpose(1, 2).flatten(0, 1)
        tiles.append(F.pad(pieces, (0, 0) * 3 + (0, count - len(own))))
    anchors = [own + [(0, 0)] * (count - len(own)) for own in corners]
    return torch.stack(tiles), torch.tensor(anchors, device=roots[0].device)


def _bounds(paddings: Tensor, root_sizes: Tensor, anchors: Tensor, part_size: Sequence[int]) -> Tensor:
    """The root, and every part at its anchor, must lie within the padded level.

    So a root's corner is at least the first of these, at most its map's size plus the second, and at most half of its
    parts' map's size plus the third.
    """
    if not anchors.shape[1]:
        return torch.stack([-paddings, paddings - root_sizes, torch.full_like(paddings, 2**30)], 1)
    first = torch.maximum(-paddings, -((paddings + anchors.amin(1)) // 2))
    return torch.stack([first, paddings - root_sizes, paddings - anchors.amax(1) - torch.tensor(part_size)], 1)


def _stack(views: list[tuple[int, Component, bool]], classes: int, extractor: Extractor, radius: int) -> FilterBank:
    indices, components, flags = zip(*views, strict=True)
    first = components[0]
    device = first.root.device
    twins = torch.tensor(flags, device=device)
    root_sizes = torch.tensor([c.root.shape[:2] for c in components], device=device)
    roots = [extractor.mirror(c.root) if twin else c.root for _, c, twin in views]
    tiles, tile_anchors = _tiled(roots, tile_size(components))
    paddings = torch.tensor([c.padding for c in components])

    anchors = torch.stack([c.anchors for c in components])
    mirrored_x = 2 * root_sizes[:, 1:] - anchors[..., 1] - first.parts.shape[2]
    anchors[..., 1] = torch.where(twins[:, None], mirrored_x, anchors[..., 1])
    signs = torch.tensor([[[1, -1 if twin else 1, 1, 1]] for twin in flags], device=device)
    return FilterBank(
        tiles=tiles,
        tile_anchors=tile_anchors,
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
        paddings=paddings.to(device),
        bounds=_bounds(paddings, root_sizes.cpu(), anchors.cpu(), first.parts.shape[1:3]),
        host_paddings={c.padding for c in components},
        first_octave=first.first_octave,
        radius=radius,
    )
