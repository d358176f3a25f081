"""From scores to detections: the placements above their thresholds, and non-maximum suppression."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dpm_torch.models.placements import Placements
from dpm_torch.ops.boxes import area, nms_by_group

_MOST_CLASSES = 2**32


class Boxed(NamedTuple):
    """n placements of one bank on one pyramid."""

    placed: Placements
    boxes: Tensor  # (n, 4): predicted from the parts
    owners: Tensor  # (n,): their images, among those that were searched together

    def select(self, mask: Tensor) -> "Boxed":
        rows = mask.nonzero()[:, 0]
        return Boxed(self.placed[rows], self.boxes[rows], self.owners[rows])


Candidates = Sequence[Boxed]


def boxed(
    placed: Placements, windows: Tensor, owners: Tensor, thresholds: Tensor, limit: int | None, benchmark: bool
) -> Boxed:
    """Keep a class's best view at each of the (n,) `windows`, the first on a tie, if it is above its threshold.

    `owners` has a number for each of the pyramid's images. `DPM.forward` explains the other arguments.
    """
    order = placed.scores.argsort(descending=True, stable=True)
    keys, places = (windows * _MOST_CLASSES + placed.labels)[order].sort(stable=True)
    order = order[places]
    placed = placed[
        order[(keys.diff(prepend=keys.new_full([1], -1)) != 0) & (placed.scores > thresholds[placed.labels])[order]]
    ]
    boxes, roots = placed.predicted_boxes(), placed.windows()
    good = (area(roots) > 0) & (area(boxes) > 0)
    if benchmark:
        good &= nms_by_group(roots, placed.scores, placed.images * _MOST_CLASSES + placed.labels, limit)
    return Boxed(placed, boxes, owners[placed.images]).select(good)


def suppress(candidates: Candidates, limit: int | None = None) -> Candidates:
    """NMS within each class of each image, among its `limit` best."""
    columns = [(boxes, placed.scores, owners * _MOST_CLASSES + placed.labels) for placed, boxes, owners in candidates]
    boxes, scores, groups = map(torch.cat, zip(*columns, strict=True))
    masks = nms_by_group(boxes, scores, groups, limit).split([len(own.boxes) for own in candidates])
    return [own.select(mask) for own, mask in zip(candidates, masks, strict=True)]
