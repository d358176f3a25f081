"""Data-driven grouping (Monroy and Ommer, section 3.2): from a photo's segments to a few groups of pixels in a box."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dpm_torch.errors import require
from dpm_torch.grouping.cuts import connected_pieces
from dpm_torch.grouping.segments import Segments
from dpm_torch.ops.boxes import iou

MAX_GROUPS = 10
METHODS = "mean_shift", "best_segments", "segment_windows"

_SPILL = 2.0  # a segment's pixel outside the box cancels this many inside
_BINS, _BANDWIDTH, _STEPS = 32, 0.04, 10  # of the mean shift, on densities from 0 to 1


@dataclass
class Grouping:
    """How a box's groups are found. `conf/task/shape.yaml` says what each setting does."""

    method: str = "mean_shift"
    groups: int = 8
    best_segments: int = 1

    def __post_init__(self) -> None:
        require(self.method in METHODS, f"grouping.method must be one of {', '.join(METHODS)}, not {self.method}")
        require(1 <= self.groups <= MAX_GROUPS, f"grouping.groups must be from 1 to {MAX_GROUPS}, not {self.groups}")
        require(self.best_segments >= 1, f"grouping.best_segments must be at least 1, not {self.best_segments}")


class Groups(NamedTuple):
    """The groups of N boxes, on a photo's S superpixels."""

    labels: Tensor  # (h, w): the superpixels
    size: tuple[int, int]  # of the photo
    density: Tensor  # (N, S), from 0 to 1
    numbers: Tensor  # (N, S): each superpixel's group, from 1 for the weightiest; 0 is none

    @staticmethod
    def of_no_box(size: tuple[int, int]) -> "Groups":
        return Groups(torch.zeros(1, 1, dtype=torch.long), size, torch.zeros(0, 1), torch.zeros(0, 1, dtype=torch.long))

    def of_boxes(self, rows: Tensor | slice) -> "Groups":
        return self._replace(density=self.density[rows], numbers=self.numbers[rows])

    def at(self, values: Tensor, ys: Tensor, xs: Tensor) -> Tensor:
        """Read (N, S) values at each box's own (N, ...) pixel positions. They are zero beyond the photo."""
        (height, width), (h, w) = self.size, self.labels.shape
        regions = self.labels[(ys * h / height).long().clamp(0, h - 1), (xs * w / width).long().clamp(0, w - 1)]
        within = (ys >= 0) & (ys < height) & (xs >= 0) & (xs < width)
        return values.gather(1, regions.flatten(1)).view_as(regions) * within


def group(segments: Segments, size: tuple[int, int], boxes: Tensor, grouping: Grouping) -> Groups:
    """Group the pixels of (N, 4) boxes in a photo of `size`. The result is on the boxes' device."""
    device, boxes = boxes.device, boxes.cpu()
    labels, members = segments.labels, segments.members.float()
    areas = labels.flatten().bincount().float()
    inside = torch.zeros(len(boxes), len(areas))  # how many of each superpixel's pixels
    scales = torch.tensor([labels.shape[1] / size[1], labels.shape[0] / size[0]] * 2)
    for row, (x1, y1, x2, y2) in enumerate((boxes * scales).round().clamp(min=0).long().tolist()):
        inside[row] = labels[y1:y2, x1:x2].flatten().bincount(minlength=len(areas))

    if grouping.method == "mean_shift":
        density = density_map(members, areas, inside)
        pieces = connected_pieces(segments.pairs, mean_shift(density, inside))
        numbers = _weightiest(pieces, density * inside, grouping.groups)
    else:
        if grouping.method == "best_segments":
            within = inside @ members.T >= 0.9 * (members @ areas)
            chosen = within & (within.cumsum(1) <= grouping.best_segments)
        else:
            chosen = F.one_hot(iou(boxes[:, None], segments.boxes(size)).argmax(1), len(members))
        density = (chosen.float() @ members > 0).float()
        numbers = density.long()
    return Groups(labels.to(device), size, density.to(device), numbers.to(device))


def density_map(members: Tensor, areas: Tensor, inside: Tensor) -> Tensor:
    """Equations 11 and 12, scaled to a peak of 1, with weights that favour segments within the box as the text says."""
    within = inside @ members.T
    weights = (within - _SPILL * (members @ areas - within)).clamp(min=0)
    return F.normalize(weights @ members * (inside > 0), p=torch.inf)


def mean_shift(density: Tensor, weights: Tensor) -> Tensor:
    """The mode, as a bin from 1 up, to which each of (N, S) weighted densities climbs. A density of 0 gets 0."""
    bins, centres = (density * (_BINS - 1)).round().long(), torch.linspace(0, 1, _BINS)
    histograms = torch.zeros(len(density), _BINS).scatter_add_(1, bins, weights * (density > 0)) + 1e-6
    modes = centres.expand_as(histograms)
    for _ in range(_STEPS):
        pulls = ((modes[..., None] - centres) / _BANDWIDTH).square().clamp(max=60).div(-2).exp() * histograms[:, None]
        modes = pulls @ centres / pulls.sum(2)
    # Neighbouring bins that end within a bandwidth of each other have reached one mode.
    clusters = F.pad((modes.diff() > _BANDWIDTH).cumsum(1), (1, 0)) + 1
    return clusters.gather(1, bins) * (density > 0)


def _weightiest(pieces: Tensor, masses: Tensor, count: int) -> Tensor:
    """Renumber each row's `count` weightiest pieces from 1, and the rest as 0."""
    totals = torch.zeros(len(pieces), int(pieces.max()) + 1).scatter_add_(1, pieces, masses * (pieces > 0))
    top, chosen = totals.topk(min(count, totals.shape[1]), 1)
    ranks = torch.arange(1, top.shape[1] + 1) * (top > 0)
    return torch.zeros_like(totals, dtype=torch.long).scatter_(1, chosen, ranks).gather(1, pieces)
