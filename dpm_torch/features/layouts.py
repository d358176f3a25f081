"""Which levels an image's pyramid has. This is geometry only; an extractor fills the levels."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from dpm_torch.errors import require_within
from dpm_torch.ops.resampling import Size, round_half_up

MAX_FILTER = 128  # cells along a side
MAX_ASPECT = 16  # a fitted grid squeezes anything more elongated, which bounds its size
MAX_ENLARGEMENT = 8
USUAL_PIXELS = 800 * 600  # a sliding layout without a resolution searches a larger image as if it had this many
_MIN_CELL = 4  # pixels: a thumbnail is enlarged until its part cells have this many


class Grid(NamedTuple):
    """The cells of one feature map: resize the image to each of `sizes` in turn, then cut it into cells."""

    sizes: tuple[Size, ...]
    cell: tuple[float, float]  # (height, width) in the pixels of the last size

    @property
    def shape(self) -> Size:
        height, width = self.sizes[-1]
        return round_half_up(height / self.cell[0]), round_half_up(width / self.cell[1])


class LevelPlan(NamedTuple):
    """A grid for roots, and one of twice the resolution for their parts."""

    roots: Grid
    parts: Grid
    stride: tuple[float, float]  # a root cell's (height, width) in the image's pixels
    octave: int  # 0 where root cells are first at least `cell_size` pixels; -1 is the extra octave

    def after_resizing(self, size: Size, original: Size | None = None) -> "LevelPlan":
        """The same level, of an image that is first resized to the `size` that it was planned for.

        Given the image's `original` size, the stride is in those pixels.
        """
        roots, parts = (grid._replace(sizes=(size, *grid.sizes)) for grid in (self.roots, self.parts))
        height, width = original or size
        stride = self.stride[0] * (height / size[0]), self.stride[1] * (width / size[1])
        return LevelPlan(roots, parts, stride, self.octave)


def _scaled(size: Size, scale: float) -> Size:
    return max(round_half_up(size[0] * scale), 1), max(round_half_up(size[1] * scale), 1)


def _aspects(size: Size) -> list[float]:
    return [min(side / min(size), MAX_ASPECT) for side in size]


@dataclass(frozen=True)
class SlidingLayout:
    """voc-release5's pyramid, for objects of any size: every scale until the image is `min_cells` across.

    Each scale has a level for each of `stretches`, whose cells are that many times as wide as high. With several, a
    window's aspect is latent. Levels start at `enlargement` times the image's size, but no finer than where its long
    side has `resolution` pixels, or without one, where it has `USUAL_PIXELS` in all.
    """

    levels_per_octave: int = 10
    cell_size: int = 8
    stretches: tuple[float, ...] = (1.0,)
    resolution: int | None = None
    enlargement: int = 1
    min_cells: int = 5

    def __post_init__(self) -> None:
        object.__setattr__(self, "stretches", tuple(self.stretches))  # JSON and YAML give lists
        require_within("the levels in an octave", [self.levels_per_octave], 1, 128)
        require_within("the cell size", [self.cell_size], 2, 64)
        require_within("the number of stretches", [len(self.stretches)], 1, 16)
        require_within("a stretch", self.stretches, 0.25, 4, whole=False)
        require_within("the resolution", [] if self.resolution is None else [self.resolution], 1, 10**6)
        require_within("the enlargement", [self.enlargement], 1, MAX_ENLARGEMENT)
        require_within("the cells across the last level", [self.min_cells], 2, 5)

    def longest_side(self, size: Size) -> int:
        """The most pixels that the finest level of an image has along it."""
        return self.resolution or math.floor(max(size) * math.sqrt(USUAL_PIXELS / math.prod(size)))

    def source_size(self, size: Size) -> Size:
        """The size of the one copy of an image from which its levels are made.

        Up to twice a given `resolution`, that is the image itself, and its finest levels are left out.
        """
        fit = self.longest_side(size) / max(size)
        shrinking = max(fit, self.min_cells * self.cell_size / min(size))  # a thin image keeps its last level
        if shrinking < (0.5 if self.resolution else 1):
            return _scaled(size, shrinking)
        return _scaled(size, min(self.enlargement, max(fit, 1)))

    def plan(self, size: Size, first_octave: int = 0) -> list[LevelPlan]:
        size = size[0], size[1]
        source = self.source_size(size)
        plans = self._plan(source, self.longest_side(size), first_octave)
        return list(plans) if source == size else [plan.after_resizing(source, size) for plan in plans]

    @functools.lru_cache(maxsize=256)  # noqa: B019 (a layout is a few numbers)
    def _plan(self, size: Size, longest_side: int, first_octave: int) -> list[LevelPlan]:
        steps = self.levels_per_octave
        count = max(1 + math.floor(steps * math.log2(min(size) / (self.min_cells * self.cell_size))), steps)
        too_fine = max(math.ceil(steps * math.log2(max(size) / longest_side)), 0)
        extra_octave = min(first_octave, 0) * steps  # which a model that has one keeps at any resolution
        first = max(first_octave * steps, min(too_fine + extra_octave, count - 1))

        def grid(octave: int, step: int, widening: float) -> Grid:
            # Octaves below 0 use smaller cells, so nothing is enlarged; those above halve the image again and again.
            sizes = [_scaled(size, 2 ** (-step / steps))]
            for _ in range(octave):
                sizes.append(_scaled(sizes[-1], 0.5))
            cell = self.cell_size * 2.0 ** min(octave, 0)
            return Grid(tuple(sizes), (cell / widening, cell * widening))

        plans = []
        for level, widening in itertools.product(range(first, count), map(math.sqrt, self.stretches)):
            octave, step = divmod(level, steps)
            stride = self.cell_size * 2 ** (level / steps)
            grids = grid(octave, step, widening), grid(octave - 1, step, widening)
            plans.append(LevelPlan(*grids, (stride / widening, stride * widening), octave))
        return plans


@dataclass(frozen=True)
class FittedLayout:
    """Levels for a square root that covers much of the image, whatever the image's resolution.

    On the first level the root spans the image's short side. Finer levels follow while it covers `min_cover` of the
    image. With `whole_image` there is one level, which the root fills. Each grid tiles the image exactly.

    All levels cut their cells from one copy of the image, whose short side is at most `resolution` pixels. Shrinking it
    to 8 pixels a cell, as a detector does, would blur away the fine texture that tells scenes apart.
    """

    root_size: int = 9
    levels_per_octave: int = 8
    min_cover: float = 0.4
    resolution: int = 256
    whole_image: bool = False

    def __post_init__(self) -> None:
        require_within("the levels in an octave", [self.levels_per_octave], 1, 128)
        require_within("the root's size", [self.root_size], 1, MAX_FILTER)
        require_within("the share that a root covers", [self.min_cover], 0.05, 1, whole=False)
        require_within("the resolution", [self.resolution], 1, 10**6)

    def source_size(self, size: Size) -> Size:
        """The size of the one copy of an image from which its levels are made."""
        short = max(min(*size, self.resolution), _MIN_CELL * 2 * min(self._shapes(size)[-1]))
        height, width = (round_half_up(short * aspect) for aspect in _aspects(size))
        return height, width

    def plan(self, size: Size, first_octave: int = 0) -> list[LevelPlan]:
        shapes, (height, width) = self._shapes(size), self.source_size(size)

        def grid(h: int, w: int) -> Grid:
            return Grid(((height, width),), (height / h, width / w))

        return [LevelPlan(grid(h, w), grid(2 * h, 2 * w), (size[0] / h, size[1] / w), 0) for h, w in shapes]

    def _shapes(self, size: Size) -> list[Size]:
        if self.whole_image:
            return [(self.root_size, self.root_size)]
        aspects = _aspects(size)
        shapes: list[Size] = []
        for level in itertools.count():
            h, w = (
                round_half_up(self.root_size * aspect * 2 ** (level / self.levels_per_octave)) for aspect in aspects
            )
            if shapes and self.root_size**2 < self.min_cover * h * w:
                break
            if (h, w) not in shapes:
                shapes.append((h, w))
        return shapes


Layout = SlidingLayout | FittedLayout
