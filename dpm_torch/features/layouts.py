"""Which levels an image's pyramid has. This is geometry only; an extractor fills the levels."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from dpm_torch.ops.resampling import round_half_up

Size = tuple[int, int]  # (height, width)

MAX_ASPECT = 16  # a fitted grid squeezes anything more elongated, which bounds its size


class Grid(NamedTuple):
    """The cells of one feature map: resize the image to each of `sizes` in turn, then cut it into cells."""

    sizes: tuple[Size, ...]
    cell_size: int

    @property
    def shape(self) -> Size:
        height, width = self.sizes[-1]
        return round_half_up(height / self.cell_size), round_half_up(width / self.cell_size)


class LevelPlan(NamedTuple):
    """A grid for roots, and one of twice the resolution for their parts."""

    roots: Grid
    parts: Grid
    stride: tuple[float, float]  # a root cell's (height, width) in the image's pixels
    octave: int  # 0 where root cells are first at least `cell_size` pixels; -1 is the extra octave


def _scaled(size: Size, scale: float) -> Size:
    return max(round_half_up(size[0] * scale), 1), max(round_half_up(size[1] * scale), 1)


@dataclass(frozen=True)
class SlidingLayout:
    """voc-release5's pyramid, for objects of any size: every scale until the image is five cells across."""

    levels_per_octave: int = 10
    cell_size: int = 8

    def plan(self, size: Size, first_octave: int = 0) -> list[LevelPlan]:
        steps = self.levels_per_octave
        count = max(1 + math.floor(steps * math.log2(min(size) / (5 * self.cell_size))), steps)

        def grid(octave: int, step: int) -> Grid:
            # Octaves below 0 use smaller cells, so nothing is enlarged; those above halve the image again and again.
            sizes = [_scaled(size, 2 ** (-step / steps))]
            for _ in range(octave):
                sizes.append(_scaled(sizes[-1], 0.5))
            return Grid(tuple(sizes), self.cell_size >> max(-octave, 0))

        plans = []
        for level in range(first_octave * steps, count):
            octave, step = divmod(level, steps)
            stride = self.cell_size * 2 ** (level / steps)
            plans.append(LevelPlan(grid(octave, step), grid(octave - 1, step), (stride, stride), octave))
        return plans


@dataclass(frozen=True)
class FittedLayout:
    """Levels for a square root that covers much of the image, whatever the image's resolution.

    On the first level the root spans the image's short side. Finer levels follow while it covers `min_cover` of the
    image. Each grid tiles the image exactly. With `whole_image` there is one level, which the root fills.
    """

    root_size: int = 9
    levels_per_octave: int = 8
    min_cover: float = 0.4
    cell_size: int = 8
    whole_image: bool = False

    def plan(self, size: Size, first_octave: int = 0) -> list[LevelPlan]:
        shapes = self._shapes(size)
        # Halve a large photo once, as far as the finest level allows, rather than read all of it for every level.
        spare = min(side / (2 * self.cell_size * cells) for side, cells in zip(size, shapes[-1], strict=True))
        start = (_scaled(size, 0.5 ** math.floor(math.log2(spare))),) if spare >= 2 else ()
        plans = []
        for h, w in shapes:
            fine, coarse = ((h * factor * self.cell_size, w * factor * self.cell_size) for factor in (2, 1))
            roots, parts = Grid((*start, fine, coarse), self.cell_size), Grid((*start, fine), self.cell_size)
            plans.append(LevelPlan(roots, parts, (size[0] / h, size[1] / w), 0))
        return plans

    def _shapes(self, size: Size) -> list[Size]:
        if self.whole_image:
            return [(self.root_size, self.root_size)]
        aspects = [min(side / min(size), MAX_ASPECT) for side in size]
        shapes: list[Size] = []
        for level in itertools.count():
            h, w = (round_half_up(self.root_size * aspect * 2 ** (level / self.levels_per_octave)) for aspect in aspects)
            if shapes and self.root_size**2 < self.min_cover * h * w:
                break
            if (h, w) not in shapes:
                shapes.append((h, w))
        return shapes


Layout = SlidingLayout | FittedLayout
