"""Feature pyramids, and their packing onto canvases so that each scoring step is one large op."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from dpm_torch.features.extractors import Extractor
from dpm_torch.features.layouts import Layout, LevelPlan, Size
from dpm_torch.ops.cropping import Region

T = TypeVar("T")

_BORDER = 18  # about the rows, and the columns, that a canvas has around its tiles


class Level(NamedTuple):
    """One scale of one image."""

    roots: Tensor  # (h, w, C)
    parts: Tensor  # (about 2h, about 2w, C)
    stride: tuple[float, float]  # a root cell's (height, width) in pixels
    octave: int


class ImageLevels(NamedTuple):
    """One image's pyramid, before packing."""

    size: Size
    levels: list[Level]

    @property
    def cells(self) -> int:
        return sum(level.parts.shape[0] * level.parts.shape[1] for level in self.levels)

    def split(self, cells: int) -> list["ImageLevels"]:
        """Runs of levels that each have about `cells` part cells or more, or else the whole."""
        singles = ((level, ImageLevels(self.size, [level])) for level in self.levels)
        return [ImageLevels(self.size, levels) for levels, _ in in_batches(singles, cells)]


def extract_levels(
    image: Tensor, extractor: Extractor, layout: Layout, first_octave: int = 0, compiled: bool = False
) -> ImageLevels:
    """The pyramid of a (3, H, W) image."""
    return fill_levels(image, extractor, layout.plan((image.shape[1], image.shape[2]), first_octave), compiled)


def fill_levels(
    image: Tensor,
    extractor: Extractor,
    plans: Sequence[LevelPlan],
    compiled: bool = False,
    region: Region | None = None,
) -> ImageLevels:
    """Some levels of a (3, H, W) image, or of a region of it. A map that serves roots and parts is computed once."""
    region = region or (0, 0, image.shape[2], image.shape[1])
    size = region[3] - region[1], region[2] - region[0]
    grids = list(dict.fromkeys(grid for plan in plans for grid in (plan.parts, plan.roots)))
    maps = dict(zip(grids, extractor.in_region(image, region, grids, compiled), strict=True))
    return ImageLevels(size, [Level(maps[plan.roots], maps[plan.parts], plan.stride, plan.octave) for plan in plans])


@dataclass(frozen=True)
class Canvas:
    """Many feature maps side by side, with just enough padding between them for a filter that straddles an edge.

    A filter that lies wholly in a map's padding always sees the same thing, so the margin stands for all of that.
    """

    features: Tensor  # (H, W, C)
    corners: Tensor  # (L, 2): where each map's top-left cell lies; even if there is a margin
    shapes: Tensor  # (L, 2)
    slots: list[tuple[int, int, int, int]]  # the same (y, x, h, w), on the host
    margin: Size  # of padding, before and after each map
    overhang: Size  # the rows and columns after the last tiles, for the zeros that fill up a filter
    blank: Size  # on the parts' canvas, the corner of a tile of padding that is one cell wider than the largest filter
    shelves: list[int]  # without margins, the first row of each row of tiles

    def lines(self, axis: int, levels: Tensor, positions: Tensor, reach: int) -> Tensor:
        """The canvas's rows (axis 0) or columns for `positions` on `levels`, held within `reach` cells before a map.

        After a map they are held at the first cell of its padding.
        """
        return positions.clamp(min=-reach).minimum(self.shapes[levels, axis]) + self.corners[levels, axis]


@dataclass(frozen=True)
class Pyramid:
    """The L levels of B images, packed."""

    roots: Canvas
    parts: Canvas
    features: Tensor  # With padding, the parts' canvas is its first rows and the roots' its last, and they share maps.
    images: Tensor  # (L,): the image that each level belongs to
    ranks: Tensor  # (L,): its place among that image's levels
    strides: Tensor  # (L, 2)
    octaves: Tensor  # (L,)
    image_sizes: Tensor  # (B, 2)
    host_octaves: list[int]


def pack(
    images: Sequence[ImageLevels],
    outside: Tensor,
    padding: Size,
    root_size: Size,
    part_size: Size,
    overhang: Size,
    radius: int,
) -> Pyramid:
    """Lay out levels on `outside`'s device, for filters up to the given sizes that reach `padding` cells into it."""
    levels = [level for image in images for level in image.levels]
    device = outside.device
    root_maps, part_maps = [level.roots for level in levels], [level.parts for level in levels]
    if any(padding):
        size = max(root_size[0], part_size[0]), max(root_size[1], part_size[1])
        beyond = even(max(overhang[0], radius + 2)), even(max(overhang[1], radius + 2))
        whole, [parts, roots] = _paint([part_maps, root_maps], outside, padding, size, beyond)
    else:
        _, [roots] = _paint([root_maps], outside, padding, root_size, overhang)
        whole, [parts] = _paint([part_maps], outside, padding, part_size, (0, 0))
    return Pyramid(
        roots=roots,
        parts=parts,
        features=whole,
        images=torch.tensor([i for i, image in enumerate(images) for _ in image.levels], device=device),
        ranks=torch.tensor([rank for image in images for rank in range(len(image.levels))], device=device),
        strides=torch.tensor([level.stride for level in levels], dtype=torch.float, device=device),
        octaves=torch.tensor([level.octave for level in levels], device=device),
        image_sizes=torch.tensor([image.size for image in images], device=device),
        host_octaves=[level.octave for level in levels],
    )


def even(value: int) -> int:
    return value + value % 2


def _paint(
    groups: Sequence[Sequence[Tensor]], outside: Tensor, padding: Size, size: Size, overhang: Size
) -> tuple[Tensor, list[Canvas]]:
    """A canvas for each of one or two groups of maps, as rows of one tensor. The last group's maps come last."""
    top, left = (even(min(reach, side + 1)) for reach, side in zip(padding, size, strict=True))
    later = {id(m): m for m in groups[-1]}
    maps = {id(m): m for m in groups[0] if id(m) not in later} | later
    # A tile has its margin in front. The one behind is the next tile's, or the canvas's own.
    tiles = [(size[0], size[1] + 1), *((top + m.shape[0], left + m.shape[1]) for m in maps.values())]
    tiles = [(even(h), even(w)) for h, w in tiles] if top + left else tiles
    (height, width), [blank, *corners] = shelve(tiles, len(tiles) - len(later) if len(groups) > 1 else 0)
    up, back = overhang if top + left else (0, 0)  # parts move beyond the first tiles too
    features = outside.expand(up + height + top + overhang[0], back + width + left + overhang[1], -1).clone()
    places = {key: (up + y + top, back + x + left) for key, (y, x) in zip(maps, corners, strict=True)}
    for (y, x), m in zip(places.values(), maps.values(), strict=True):
        features[y : y + m.shape[0], x : x + m.shape[1]] = m

    def canvas(group: Sequence[Tensor]) -> Canvas:
        start = 0 if group is groups[0] else min(places[id(m)][0] for m in group) - top
        slots = [(places[id(m)][0] - start, places[id(m)][1], m.shape[0], m.shape[1]) for m in group]
        end = max(up + blank[0] + size[0], *(y + h for y, _, h, _ in slots)) + top + overhang[0]
        rows = features[start:] if group is groups[-1] else features[:end]
        table, shelves = torch.tensor(slots, device=outside.device), sorted({y for y, _ in [*corners, blank]})
        return Canvas(
            rows, table[:, :2], table[:, 2:], slots, (top, left), overhang, (up + blank[0], back + blank[1]), shelves
        )

    return features, list(map(canvas, groups))


def shelve(tiles: Sequence[Size], first: int = 0) -> tuple[Size, list[Size]]:
    """A small canvas for rectangles, and their corners on it: first fit on shelves, tallest first.

    The `first` tiles have the top shelves to themselves.
    """
    order = sorted(range(len(tiles)), key=lambda i: (i < first, tiles[i]), reverse=True)

    def fill(width: int) -> tuple[Size, list[Size]]:
        corners, height = [(0, 0)] * len(tiles), 0
        shelves: list[list[int]] = []  # each one's top, and how much of its width is used
        for placed, i in enumerate(order):
            shelves = [] if placed == first else shelves
            shelf = next((shelf for shelf in shelves if shelf[1] + tiles[i][1] <= width), None)
            if shelf is None:
                shelves.append(shelf := [height, 0])
                height += tiles[i][0]
            corners[i] = shelf[0], shelf[1]
            shelf[1] += tiles[i][1]
        return (height, width), corners

    widest = max(width for _, width in tiles)
    widths = {max(width, widest) for width in itertools.accumulate(tiles[i][1] for i in order[:10])}
    return min(map(fill, sorted(widths)), key=lambda packing: (packing[0][0] + _BORDER) * (packing[0][1] + _BORDER))


def in_batches(items: Iterable[tuple[T, ImageLevels]], cells: int) -> Iterator[tuple[list[T], list[ImageLevels]]]:
    """Group keyed pyramids, in order, until each group has `cells` part cells."""
    keys: list[T] = []
    images: list[ImageLevels] = []
    total = 0
    for key, image in items:
        keys.append(key)
        images.append(image)
        total += image.cells
        if total >= cells:
            yield keys, images
            keys, images, total = [], [], 0
    if keys:
        yield keys, images
