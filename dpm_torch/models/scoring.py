"""The scorer: pyramid -> filter responses -> distance transforms -> a score for each allowed root placement."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from dpm_torch.features.pyramid import Canvas, Pyramid, even, shelve
from dpm_torch.models.bank import FilterBank
from dpm_torch.models.lattice import Lattice
from dpm_torch.models.placements import Placements, cell_boxes
from dpm_torch.models.rules import PlacementRule
from dpm_torch.ops.boxes import clip_boxes, iou
from dpm_torch.ops.deformation import best_displacements
from dpm_torch.ops.tuning import Tuning

_BF16_MARGIN = 0.03  # bf16 moves a filter's response by up to 0.002, and a score sums about nine
_MOST_STRIPS = 12  # with more, the calls cost more than the skipped rows


@dataclass(frozen=True)
class RootScores:
    """The scores of a bank's V views at N windows. A window is a top-left corner on a level."""

    pyramid: Pyramid
    bank: FilterBank
    levels: Tensor  # (N,)
    cells: Tensor  # (N, 2)
    scores: Tensor  # (N, V), -inf where a view is not allowed
    margins: Tensor  # (V,): how far a view's true scores may lie above these
    part_responses: Tensor  # (V * P, H, W)
    part_corners: Tensor  # (L, 2): where each level's top-left cell lies on those

    def by_class(self) -> tuple[Tensor, Tensor]:
        """Each class's best score at each window, and the view that has it, the first on a tie: both (N, K)."""
        per_class = len(self.bank.labels) // self.bank.classes
        scores, views = self.scores.unflatten(1, (-1, per_class)).max(2)
        return scores, views + torch.arange(0, len(self.bank.labels), per_class, device=views.device)

    def by_image(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Regroup (N, ...) values as (B, n, ...), filled up with -inf; and the (B,) first window of each image."""
        images = self.pyramid.images[self.levels]
        counts = images.bincount(minlength=len(self.pyramid.image_sizes))
        firsts = counts.cumsum(0) - counts
        table = scores.new_full((len(counts), max(int(counts.max()), 1), *scores.shape[1:]), -torch.inf)
        table[images, torch.arange(len(images), device=images.device) - firsts[images]] = scores
        return table, firsts

    def contenders(self, thresholds: Tensor, limit: int | None) -> tuple[Tensor, Tensor]:
        """The (n,) windows and views that may score above the (V,) thresholds, and be a class's best view there.

        With a `limit`, only about that many of a class's best windows in each image count.
        """
        per_class = len(self.bank.labels) // self.bank.classes
        if limit is None:
            windows, views = (self.scores > thresholds - self.margins).nonzero().unbind(1)
            rivals = self.scores.unflatten(1, (-1, per_class))[windows, views // per_class].amax(1)
        else:
            table, firsts = self.by_image(F.max_pool1d(self.scores[None], per_class)[0])
            top, rows = table.mT.contiguous().topk(min(limit, table.shape[1]), 2)
            images, classes, ranks = (top > -torch.inf).nonzero().unbind(1)
            views = (classes[:, None] * per_class + torch.arange(per_class, device=classes.device)).flatten()
            chosen = firsts[images] + rows[images, classes, ranks], top[images, classes, ranks]
            windows, rivals = (own.repeat_interleave(per_class) for own in chosen)
        scores, margins = self.scores[windows, views], self.margins[views]
        kept = (scores > thresholds[views] - margins) & (scores >= rivals - margins / 2)
        return windows[kept], views[kept]

    def best(self) -> Placements:
        """The best placement of each class in each image that allows one."""
        scores, views = self.by_class()
        table, firsts = self.by_image(scores)
        top, rows = table.max(1)
        images, classes = (top > -torch.inf).nonzero().unbind(1)
        windows = firsts[images] + rows[images, classes]
        return self.place(windows, views[windows, classes])

    def clipped_roots(self, windows: Tensor, views: Tensor) -> Tensor:
        """The (n, 4) root boxes of the chosen placements, within their images."""
        pyramid, levels = self.pyramid, self.levels[windows]
        roots = cell_boxes(self.cells[windows], self.bank.root_sizes[views], pyramid.strides[levels])
        return clip_boxes(roots, pyramid.image_sizes[pyramid.images[levels]])

    def favour(self, boxes: Tensor, bonus: float) -> None:
        """Add `bonus` times each allowed root's IoU with a box. `boxes` broadcast to (B, V, 4): by image and view."""
        windows, views = self.scores.isfinite().nonzero().unbind(1)
        boxes = boxes.expand(len(self.pyramid.image_sizes), len(self.bank.labels), 4)
        own = boxes[self.pyramid.images[self.levels[windows]], views]
        self.scores[windows, views] += bonus * iou(self.clipped_roots(windows, views), own)

    def place(self, windows: Tensor, views: Tensor) -> Placements:
        """Find the parts of the chosen placements."""
        bank, levels, cells = self.bank, self.levels[windows], self.cells[windows]
        count = bank.parts.shape[1]
        maps = views[:, None] * count + torch.arange(count, device=views.device)
        anchors = (self.part_corners[levels] + 2 * cells)[:, None] + bank.anchors[views]
        moves = best_displacements(self.part_responses, bank.deformations.flatten(0, 1), maps, anchors, bank.radius)
        return Placements(self.pyramid, bank, levels, cells, views, moves, self.scores[windows, views])


def score_roots(
    pyramid: Pyramid, bank: FilterBank, rule: PlacementRule, tuning: Tuning, boxes: Tensor | None = None
) -> RootScores:
    """Score every allowed root placement with its parts at their best positions (Pandey and Lazebnik, eq. 1).

    `boxes` (B, 4) are for a rule that needs a box in each image. The scores are differentiable.
    """
    lattice = Lattice.of(pyramid, bank, rule, boxes)
    scores = lattice.root_scores(_correlate(pyramid.roots, bank.tiles.flatten(0, 1), tuning), tuning)
    responses, corners = bank.parts.new_zeros(bank.anchors[..., 0].numel(), 1, 1), pyramid.parts.corners
    if len(responses) and len(scores):
        responses, corners = _spread(_correlate(pyramid.parts, bank.parts.flatten(0, 1), tuning), pyramid.parts, bank)
        scores = scores + lattice.part_scores(responses, corners, tuning)
    margins = scores.new_full(bank.labels.shape, 0 if tuning.dtype == torch.float32 else _BF16_MARGIN)
    return RootScores(pyramid, bank, lattice.levels, lattice.cells, scores, margins, responses, corners)


def _correlate(canvas: Canvas, filters: Tensor, tuning: Tuning) -> Tensor:
    """The (H, W, F) responses of (F, h, w, C) filters, indexed by their top-left cell.

    Without a margin no filter lies across two shelves, so each shelf is a strip of its own, and the rows between are
    left unset.
    """
    features, kernels = (tensor.permute(0, 3, 1, 2).to(tuning.dtype) for tensor in (canvas.features[None], filters))
    if any(canvas.margin) or len(canvas.shelves) > _MOST_STRIPS:
        return F.conv2d(features, kernels)[0].permute(1, 2, 0)
    (height, width), spare = filters.shape[1:3], canvas.overhang[0]
    responses = features.new_empty(features.shape[2] - height + 1, features.shape[3] - width + 1, len(filters))
    for top, bottom in itertools.pairwise([*canvas.shelves, len(canvas.features) - spare]):
        if (rows := bottom + spare - top - height + 1) > 0:
            responses[top : top + rows] = F.conv2d(features[:, :, top : bottom + spare], kernels)[0].permute(1, 2, 0)
    return responses


def _spread(responses: Tensor, canvas: Canvas, bank: FilterBank) -> tuple[Tensor, Tensor]:
    """Give each level's (H, W, F) part responses their whole padding, and -inf beyond, so that no part can leave it.

    Returns them as channels-last (F, H', W'), with the (L, 2) corners of the levels there, which are even.
    """
    (top, left), (height, width) = map(max, zip(*bank.host_paddings, strict=True)), bank.parts.shape[2:4]
    spans = [(h + top - height + 1, w + left - width + 1) for _, _, h, w in canvas.slots]  # up to the last position
    tiles = [(even(even(top) + max(h, 0) + bank.radius), even(even(left) + max(w, 0) + bank.radius)) for h, w in spans]
    (rows, columns), tile_corners = shelve(tiles)
    border = even(bank.radius)
    size = rows + 2 * border + 2, columns + 2 * border + 2
    corners = [(y + even(top) + border, x + even(left) + border) for y, x in tile_corners]

    index = torch.arange(responses.shape[0] * responses.shape[1], device=responses.device).view(responses.shape[:2])
    blank = canvas.blank[0] * responses.shape[1] + canvas.blank[1]
    responses = responses.flatten(0, 1)
    responses[blank + 1] = -torch.inf
    sources = index.new_full(size, blank + 1)
    up, back = min(top, canvas.margin[0]), min(left, canvas.margin[1])
    for (y, x), (v, u, h, w), (rows, columns) in zip(corners, canvas.slots, spans, strict=True):
        if rows > -top and columns > -left:
            sources[y - top : y + rows, x - left : x + columns] = blank
            h, w = min(h, rows), min(w, columns)
            sources[y - up : y + h, x - back : x + w] = index[v - up : v + h, u - back : u + w]
    spread = responses.index_select(0, sources.flatten()).unflatten(0, size)
    if len(bank.host_paddings) > 1:  # some views end sooner
        beyond = index.new_zeros(*size, 2)
        for (y, x), (rows, columns) in zip(corners, spans, strict=True):
            ys, xs = (
                torch.arange(-reach, max(end, -reach), device=index.device)
                for reach, end in ((top, rows), (left, columns))
            )
            own = beyond[y - top :, x - left :][: len(ys), : len(xs)]
            own[..., 0], own[..., 1] = (
                (-ys).maximum(ys + 1 + top - rows)[:, None],
                (-xs).maximum(xs + 1 + left - columns),
            )
        outside = (beyond[..., :1] > bank.paddings[:, 0]) | (beyond[..., 1:] > bank.paddings[:, 1])
        spread.unflatten(2, bank.parts.shape[:2]).masked_fill_(outside[..., None], -torch.inf)
    return spread.permute(2, 0, 1), canvas.corners.new_tensor(corners)
