"""A DPM's placements in one photo, with what the shape model needs to know of them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from dpm_torch.features.layouts import SlidingLayout
from dpm_torch.features.pyramid import fill_levels
from dpm_torch.models.candidates import Boxed, Candidates
from dpm_torch.models.dpm import DPM
from dpm_torch.models.rules import PlacementRule
from dpm_torch.ops.cropping import grown
from dpm_torch.rows import Rows

_MARGIN = 0.25  # of a given box's side, which is searched too
_SCALES, _ENLARGEMENT = 4, 1.3  # a given box starts this much larger than a root, and shrinks by quarter octaves
_OVERLAP_BONUS = 2.0


@dataclass(frozen=True)
class Windows(Rows):
    """N placements, in the photo's pixels."""

    boxes: Tensor  # (N, 4): the objects'
    scores: Tensor  # (N,): the DPM's
    labels: Tensor  # (N,)
    components: Tensor  # (N,)
    twins: Tensor  # (N,) bool
    filter_boxes: Tensor  # (N, 1 + P, 4): the root and the parts, unclipped
    features: Tensor  # (N, D): as `Placements.features` gives them, filled up with zeros

    def by_component(self) -> Iterator[tuple[int, Tensor]]:
        """Each component that occurs, and its rows."""
        for index in self.components.unique().tolist():
            yield index, (self.components == index).nonzero()[:, 0]

    def best_first(self) -> Self:
        return self[self.scores.argsort(descending=True, stable=True)]

    def ranks(self) -> Tensor:
        """(N,): how many windows of the same class come before each."""
        counts = (self.labels[:, None] == self.labels.unique()).long()
        return (counts.cumsum(0) * counts).sum(1) - 1

    def pixel_spans(self) -> list[tuple[slice, slice]]:
        """The rows and the columns of each box, at least one of each."""
        corners = (self.boxes + self.boxes.new_tensor([0.5, 0.5, -0.5, -0.5])).floor().long()
        lasts = torch.maximum(corners[:, 2:], self.boxes[:, :2].long())
        spans = torch.cat([torch.minimum(corners[:, :2], lasts), lasts + 1], 1)
        return [(slice(y1, y2), slice(x1, x2)) for x1, y1, x2, y2 in spans.tolist()]

    @staticmethod
    def of(dpm: DPM, candidates: Candidates) -> "Windows":
        """In the order given."""
        length = max(sum(block.numel() for block in component.weights()) for component in dpm.components)
        pieces = []
        for placed, boxes, _ in candidates:
            features = boxes.new_zeros(len(placed), length)
            for _, rows, own in placed.features():
                features[rows] = F.pad(own, (0, length - own.shape[1]))
            views = placed.bank.components[placed.views], placed.bank.twins[placed.views]
            pieces.append(Windows(boxes, placed.scores, placed.labels, *views, placed.filter_boxes(), features))
        return Windows.joined(pieces)


@torch.no_grad()
def place_in_boxes(dpm: DPM, image: Tensor, boxes: Tensor, labels: Tensor) -> Windows:
    """The best placement of its class in each of (N, 4) boxes, which are first cut to the image.

    Each box is warped to a size and an aspect that some root has, so even the smallest and the thinnest get one.
    """
    if boxes.shape != (len(labels), 4) or not set(labels.tolist()) <= set(range(len(dpm.classes))) or not len(labels):
        raise ValueError("expected one or more boxes of shape (N, 4), and for each the index of one of the classes")
    image, labels, pieces, order = image.to(dpm.device), labels.to(dpm.device), [], []
    limits = dpm.thresholds.new_tensor([image.shape[2], image.shape[1]])
    corners = boxes[:, :2].to(limits).clamp(min=0).minimum(limits - 1)
    boxes = torch.cat([corners, boxes[:, 2:].to(limits).clamp(corners + 1, limits)], 1)
    for label in labels.unique().tolist():
        [bank] = dpm.banks([label])
        heights, widths = bank.root_sizes.T.float() * 8 * _ENLARGEMENT
        rows = (labels == label).nonzero()[:, 0]
        own, crops = boxes[rows], []
        for x1, y1, x2, y2 in own.tolist():
            aspect = float((heights / widths).new_tensor((y2 - y1) / (x2 - x1)).clamp(*(heights / widths).aminmax()))
            width = math.sqrt(float((heights * widths).mean()) / aspect) * (1 + 2 * _MARGIN)
            size = round(width * aspect), round(width)
            plans = [plan.after_resizing(size) for plan in SlidingLayout(_SCALES).plan(size)[:_SCALES]]
            region = grown((x1, y1, x2, y2), (_MARGIN, _MARGIN))
            crops.append(fill_levels(image, dpm.extractor, plans, dpm.compiled, region)._replace(size=size))
        pyramid = dpm.pack(crops)
        sides = pyramid.image_sizes.flip(1).repeat(1, 2) / (1 + 2 * _MARGIN)
        inner = sides * sides.new_tensor([_MARGIN, _MARGIN, 1 + _MARGIN, 1 + _MARGIN])
        scored = dpm.search(pyramid, bank, PlacementRule(min_box_overlap=0.2), inner)
        scored.favour(inner[:, None], _OVERLAP_BONUS)
        best = scored.best()
        placed = Windows.of(dpm, [Boxed(replace(best, scores=dpm.rescore(best)), own, best.images)])
        scales, corners = (own[:, 2:] - own[:, :2]).repeat(1, 2) / sides, own[:, :2].repeat(1, 2)
        moved = (placed.filter_boxes - (sides * _MARGIN)[:, None]) * scales[:, None] + corners[:, None]
        pieces.append(replace(placed, filter_boxes=moved))
        order.append(rows)
    return Windows.joined(pieces)[torch.cat(order).argsort()]
