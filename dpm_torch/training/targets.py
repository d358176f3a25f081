"""Boxes as training examples: warped to a root's size, or cut out with the levels on which a root can overlap them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from dpm_torch.data.samples import Box
from dpm_torch.features.extractors import Extractor
from dpm_torch.features.layouts import Grid, LevelPlan, Size, SlidingLayout
from dpm_torch.models.initialisation import MAX_ROOT_ASPECT
from dpm_torch.ops.cropping import Region, grown

_EDGE = 0.1  # of its side: a box this near the photo's edge may be cut off by it


class Target(NamedTuple):
    """An object to learn."""

    photo: int
    label: int
    box: Box
    twin: bool | None = None  # whether it faces as the mirrored view does; None if that is latent
    true_box: Box | None = None  # where `box` has been padded


class Cutout(NamedTuple):
    """The part of a photo in which a root can overlap a box."""

    region: Region
    box: Box  # within it
    plans: list[LevelPlan]  # empty if the box is too small or too thin for every root

    def within(self, box: Box | None) -> Box | None:
        """Another box of the photo, in the region's pixels."""
        x, y = self.region[:2]
        return box and (box[0] - x, box[1] - y, box[2] - x, box[3] - y)


def padded(box: Box, size: Size) -> Box:
    """A box that is no thinner than a root can be, within a photo of `size`."""
    x1, y1, x2, y2 = box
    least = max(x2 - x1, y2 - y1) / MAX_ROOT_ASPECT

    def widened(start: float, end: float, side: int) -> tuple[float, float]:
        if end - start >= least:
            return start, end
        start = max(min((start + end - least) / 2, side - least), 0)
        return start, min(start + least, side)

    (y1, y2), (x1, x2) = widened(y1, y2, size[0]), widened(x1, x2, size[1])
    return x1, y1, x2, y2


def warped_features(image: Tensor, box: Box, size: Size, extractor: Extractor, cell: int = 8) -> Tensor:
    """The (h, w, C) features of a box in a uint8 photo, stretched to `size` cells."""
    grid = Grid((((size[0] + 2) * cell, (size[1] + 2) * cell),), (cell, cell))  # with a ring of cells to normalise by
    return extractor.in_region(image, grown(box, (1 / size[0], 1 / size[1])), [grid])[0][1:-1, 1:-1]


def cut_out(size: Size, box: Box, roots: Sequence[Size], layout: SlidingLayout, min_overlap: float) -> Cutout:
    """Where to search a photo of `size` for windows of the `roots`' sizes that overlap `box` by `min_overlap`."""
    spans = (box[1], box[3]), (box[0], box[2])
    reach = 1 / min_overlap - 1  # any window that goes further beyond one side overlaps too little
    rows, columns = (
        slice(max(math.floor(start - reach * (end - start)), 0), min(math.ceil(end + reach * (end - start)), side))
        for (start, end), side in zip(spans, size, strict=True)
    )

    def best_overlap(root: Size, stride: tuple[float, float]) -> float:
        shared = window = own = 1.0
        for (start, end), side, cells, step in zip(spans, size, root, stride, strict=True):
            length, room = cells * step, min(start, side - end)
            if room < _EDGE * (end - start) and length < 2 * (end - start):  # the photo's edge may clip the window
                length = min(length, end - start + max(room, 0))
            shared, window, own = shared * min(length, end - start), window * length, own * (end - start)
        return shared / (window + own - shared)

    shape = rows.stop - rows.start, columns.stop - columns.start
    plans = layout.plan(shape) if min(shape) > 0 else []
    plans = [plan for plan in plans if any(best_overlap(root, plan.stride) >= min_overlap for root in roots)]
    x, y = columns.start, rows.start
    return Cutout((x, y, columns.stop, rows.stop), (box[0] - x, box[1] - y, box[2] - x, box[3] - y), plans)
