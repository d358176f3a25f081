"""Boxes, as (..., 4) tensors of 0-based, half-open (x1, y1, x2, y2). Leading dimensions broadcast."""

import torch
from torch import Tensor

_NMS_BLOCK = 256


def area(boxes: Tensor) -> Tensor:
    """Zero for an inverted box."""
    return (boxes[..., 2] - boxes[..., 0]).clamp(min=0) * (boxes[..., 3] - boxes[..., 1]).clamp(min=0)


def intersection(a: Tensor, b: Tensor) -> Tensor:
    """The area that two boxes share."""
    width = torch.minimum(a[..., 2], b[..., 2]) - torch.maximum(a[..., 0], b[..., 0])
    height = torch.minimum(a[..., 3], b[..., 3]) - torch.maximum(a[..., 1], b[..., 1])
    return width.clamp(min=0) * height.clamp(min=0)


def iou(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union."""
    shared = intersection(a, b)
    return shared / (area(a) + area(b) - shared)


def overlap_with_truth(boxes: Tensor, truth: Tensor, crowds: Tensor) -> Tensor:
    """The (N, M) overlaps of boxes with true ones, by COCO's rule: IoU, or for `crowds` a box's share within them."""
    boxes = boxes[:, None]
    return torch.where(crowds, intersection(boxes, truth) / area(boxes), iou(boxes, truth))


def clip_boxes(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Cut boxes to images of (..., 2) sizes (H, W). A box outside its image is left with no area."""
    limits = image_sizes.flip(-1).to(boxes)
    return torch.minimum(boxes.clamp(min=0), torch.cat([limits, limits], -1))


def predict_boxes(windows: Tensor, filter_boxes: Tensor, coefficients: Tensor) -> Tensor:
    """Move the sides of clipped (N, 4) windows by a linear function of where the filters lie (voc-release5).

    `filter_boxes` is (N, 1 + P, 4), the unclipped root and then the parts. `coefficients` is (N, 4, 2 P + 3): for
    each side, the weights of each filter's centre (x, y) relative to the window, and a constant.
    """
    inputs, sides = prediction_inputs(windows, filter_boxes)
    return windows + ((coefficients[..., :-1] * inputs[:, None]).sum(-1) + coefficients[..., -1]) * sides


def prediction_inputs(windows: Tensor, filter_boxes: Tensor) -> tuple[Tensor, Tensor]:
    """What `predict_boxes` weighs, as (N, 2 P + 2), and the (N, 4) lengths in which it measures each side's move."""
    sides = windows[:, 2:] - windows[:, :2] - 1  # release 5 measures between the centres of the end pixels
    shifts = (filter_boxes[..., :2] + filter_boxes[..., 2:] - (windows[:, :2] + windows[:, 2:])[:, None]) / 2
    # A side's move is (shift / side . weights) * side, which a one-pixel window would turn into 0 / 0.
    return (shifts / sides[:, None].clamp(min=1e-3)).flatten(1), sides.repeat(1, 2)


def nms(boxes: Tensor, scores: Tensor, max_overlap: float = 0.5) -> Tensor:
    """The indices, best first, of the (N, 4) boxes that greedy non-maximum suppression keeps.

    As in voc-release5, a box goes when a better kept box covers more than `max_overlap` of *its own area*; this is
    not IoU. Boxes on one grid often overlap by exactly that much, and are kept. Of equal scores the first is better.

    >>> nms(torch.tensor([[0.0, 0, 10, 10], [2, 2, 5, 5], [5, 0, 15, 10]]), torch.tensor([3.0, 2, 1]))
    tensor([0, 2])
    """
    order = scores.argsort(descending=True, stable=True)
    return _greedy(boxes, order, torch.zeros_like(order), max_overlap)


def nms_by_group(boxes: Tensor, scores: Tensor, groups: Tensor, limit: int | None = None) -> Tensor:
    """Which of (N, 4) boxes `nms` keeps, among the `limit` best of each of the (N,) `groups`, as an (N,) mask."""
    order = scores.argsort(descending=True, stable=True)
    ordered, places = groups[order].sort(stable=True)
    order = order[places]
    if limit is not None:
        order = order[torch.arange(len(order), device=order.device) - torch.searchsorted(ordered, ordered) < limit]
    return torch.zeros_like(groups, dtype=torch.bool).index_fill_(0, _greedy(boxes, order, groups, 0.5), True)


def _greedy(boxes: Tensor, waiting: Tensor, groups: Tensor, max_overlap: float) -> Tensor:
    """`waiting` has each group's boxes in a row, best first. Small groups share a block."""
    limits = area(boxes) * (max_overlap + 1e-4)  # so that rounding does not decide exact ties
    kept = [waiting[:0]]

    def covers(better: Tensor, worse: Tensor) -> Tensor:
        return (intersection(boxes[better, None], boxes[worse]) > limits[worse]) & (
            groups[better, None] == groups[worse]
        )

    while len(waiting):
        block, waiting = waiting[:_NMS_BLOCK], waiting[_NMS_BLOCK:]
        covered = covers(block, block).triu(1).float()
        # Each pass settles at least one more box, and the only fixed point is the greedy answer.
        alive = covered.new_ones(len(block))
        while not torch.equal(alive, survivors := (alive @ covered == 0).float()):
            alive = survivors
        kept.append(block[alive > 0])
        if len(waiting):
            same = int((groups[waiting] == groups[block[-1]]).sum())
            waiting = torch.cat([waiting[:same][~covers(kept[-1], waiting[:same]).any(0)], waiting[same:]])
    return torch.cat(kept)
