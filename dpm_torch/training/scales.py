"""Fitting a detector's pyramid to the sizes of its training boxes."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dpm_torch.features.layouts import MAX_ENLARGEMENT, Size, SlidingLayout
from dpm_torch.training.targets import Target

_MOST = 0.9  # of a class's boxes should be within reach
_MOST_SMALL = 0.75  # the same, where that takes enlarging, whose cost grows with its square
_TOLERABLE = 1.2  # a root that is this much larger along each side still overlaps a box by 70%
_LONGEST_ENLARGED_SIDE = 4096  # pixels
_USUAL_CELLS, _FEWEST_CELLS = 6, 3  # across a box and its surround, on the level that fits it
_SURROUND = 1.8  # times a box's side: the part of a photo that is searched for a positive


def fitted_layout(
    layout: SlidingLayout, targets: Sequence[Target], roots: Sequence[Size], sizes: Sequence[Size]
) -> SlidingLayout:
    """A layout with the levels on which each class's boxes fit their roots.

    Args:
        layout: The one that was asked for. It is changed only for a class whose typical box it cannot find, except that
            without a resolution it keeps the detail that most boxes need.
        targets: N boxes.
        roots, sizes: For each box, its root in cells and the size of its photo.
    """
    boxes = torch.tensor([target.box for target in targets], dtype=torch.float)
    labels = torch.tensor([target.label for target in targets])
    box_sides, photo_sides = boxes[:, 2:] - boxes[:, :2], torch.tensor(sizes, dtype=torch.float)
    # By how much each photo must be scaled for its box to be as large as its root.
    scales = (torch.tensor(roots).prod(1) / box_sides.prod(1)).sqrt() * layout.cell_size

    def worst_class(values: Tensor, share: float) -> float:
        return max(float(values[labels == label].quantile(share)) for label in labels.unique())

    enlargement = 1
    if worst_class(scales, 0.5) > _TOLERABLE:
        enlargement = min(math.ceil(worst_class(scales, _MOST_SMALL)), MAX_ENLARGEMENT)
    long_sides = photo_sides.amax(1)
    needed_sides = (scales.clamp(max=enlargement) * long_sides).minimum(long_sides.clamp(min=_LONGEST_ENLARGED_SIDE))
    shortfalls = needed_sides / torch.tensor([layout.longest_side(size) for size in sizes])
    resolution = layout.resolution
    if worst_class(shortfalls, 0.5) > _TOLERABLE or (resolution is None and worst_class(shortfalls, _MOST) > 1):
        resolution = math.ceil(worst_class(needed_sides, _MOST))

    cells_across = torch.minimum(photo_sides.amin(1), _SURROUND * box_sides.amin(1)) * scales / layout.cell_size
    is_thin = -worst_class(-cells_across, 0.5) < _USUAL_CELLS and min(map(min, roots)) < _USUAL_CELLS - 1
    min_cells = min(_FEWEST_CELLS, max(min(map(min, roots)), 2)) if is_thin else layout.min_cells
    return replace(layout, resolution=resolution, enlargement=enlargement, min_cells=min_cells)
