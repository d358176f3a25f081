"""PASCAL VOC's average precision, and the share of photos with a correctly localized object (CorLoc)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dpm_torch.ops.boxes import iou, overlap_with_truth

MIN_OVERLAP = 0.5
HIT, MISS, IGNORED = 1, 0, -1


def match(boxes: Tensor, truth: Tensor, ignored: Tensor, crowds: Tensor | None = None) -> Tensor:
    """Judge one class's (N, 4) detections in one photo, best first, by its (M, 4) true boxes.

    A detection belongs to the true box that it overlaps most. It is a `HIT` if it is the first to reach that box, and
    is `IGNORED` if the box is. Half-open boxes have the areas that VOC gives its inclusive ones. As in COCO,
    a detection that would be a `MISS` is `IGNORED` if half of it lies in one of the (M,) `crowds`.

    >>> truth = torch.tensor([[0.0, 0, 10, 10], [20, 0, 30, 10]])
    >>> match(truth[[0, 0, 1]], truth, ignored=torch.tensor([False, True]))
    tensor([ 1,  0, -1])
    """
    crowds = torch.zeros_like(ignored) if crowds is None else crowds
    return match_overlaps(overlap_with_truth(boxes.double(), truth.double(), crowds), ignored, crowds)


def match_overlaps(overlaps: Tensor, ignored: Tensor, crowds: Tensor) -> Tensor:
    """`match`, given the (N, M) overlaps of boxes or of masks."""
    outcomes = torch.full((len(overlaps),), MISS)
    outcomes[(overlaps[:, crowds] >= MIN_OVERLAP).any(1)] = IGNORED
    overlaps, ignored = overlaps[:, ~crowds], ignored[~crowds]
    if len(ignored):
        overlaps, nearest = overlaps.max(1)
        reached = (nearest[:, None] == torch.arange(len(ignored))) & (overlaps >= MIN_OVERLAP)[:, None]
        outcomes[(reached & (reached.cumsum(0) == 1)).any(1)] = HIT
        outcomes[(reached & ignored).any(1)] = IGNORED
    return outcomes


class Ranking(NamedTuple):
    """The hits and misses so far, after each of a class's detections in all photos, best first."""

    hits: Tensor
    misses: Tensor
    objects: int

    @staticmethod
    def of(scores: Tensor, outcomes: Tensor, objects: int) -> "Ranking":
        """Of equal scores the first is better."""
        outcomes = outcomes[scores.argsort(descending=True, stable=True)]
        outcomes = outcomes[outcomes != IGNORED]
        return Ranking((outcomes == HIT).cumsum(0), (outcomes == MISS).cumsum(0), objects)

    @property
    def precision(self) -> Tensor:
        return self.hits.double() / (self.hits + self.misses)

    def average_precision(self) -> float:
        """VOC 2007's mean of the best precision at recalls of 0, 0.1, ... 1 or more. NaN without objects."""
        if not self.objects:
            return math.nan
        # In whole numbers, because 3 * 0.1 > 0.3.
        beyond = (self.precision[10 * self.hits >= tenths * self.objects] for tenths in range(11))
        return sum(float(precisions.max()) for precisions in beyond if len(precisions)) / 11

    def detection_rate(self, misses: float) -> float:
        """The best recall with at most so many false positives. NaN without objects."""
        return max(self.hits[self.misses <= misses].tolist(), default=0) / self.objects if self.objects else math.nan


def is_localized(boxes: Tensor, truth: Tensor) -> Tensor:
    """Which of (..., 4) boxes overlap one of a photo's (M, 4) true boxes enough."""
    return (iou(boxes[..., None, :].double(), truth.double()) >= MIN_OVERLAP).any(-1)


def mean_of_known(values: list[float]) -> float:
    """The mean over the classes that have a figure."""
    return float(torch.tensor(values, dtype=torch.double).nanmean())
