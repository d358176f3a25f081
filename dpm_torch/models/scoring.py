"""The scorer: pyramid -> filter responses -> distance transforms -> a score for each allowed root placement."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from dpm_torch.features.pyramid import Canvas, Pyramid, shelve
from dpm_torch.models.bank import FilterBank
from dpm_torch.models.placements import Placements, cell_boxes, octave_offsets
from dpm_torch.models.rules import PlacementRule
from dpm_torch.ops.boxes import clip_boxes
from dpm_torch.ops.deformation import best_displacements, distance_transform
from dpm_torch.ops.tuning import Tuning

_MOST_STRIPS = 12  # with more, the calls cost more than the skipped rows


@dataclass(frozen=True)
class RootScores:
    """The scores of a bank's V views at N windows. A window is a top-left corner on a level."""

    pyramid: Pyramid
    bank: FilterBank
    levels: Tensor  # (N,)
    cells: Tensor  # (N, 2)
    scores: Tensor  # (N, V), -inf where a view is not allowed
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
    levels, cells, allowed = _allowed_windows(pyramid, bank, rule, boxes)
    views, count = bank.parts.shape[:2]
    responses, corners = bank.parts.new_zeros(views * count, 1, 1), pyramid.parts.corners

    spare = (bank.root_sizes.amax(0) - bank.root_sizes.amin(0)).tolist()
    y, x = pyramid.roots.locate(levels, cells).unbind(1)
    scores = _correlate(pyramid.roots, bank.roots, tuning, spare)[y, x].float()  # (N, V)
    scores = scores + bank.offsets.T[octave_offsets(pyramid, bank)][levels]

    if count and len(levels):
        responses, corners = _spread(_correlate(pyramid.parts, bank.parts.flatten(0, 1), tuning), pyramid.parts, bank)
        # Roots read every second part cell, starting from an even one or an odd one as the part's anchor says.
        anchors, deformations = bank.anchors.flatten(0, 1), bank.deformations.flatten(0, 1)
        moved = distance_transform(
            responses[None], deformations, bank.radius, stride=2, phases=anchors % 2, compiled=tuning.compiled
        )
        moved = moved[0].permute(1, 2, 0)  # (H / 2, W / 2, V * P)
        steps = cells.new_tensor([moved.shape[1] * moved.shape[2], moved.shape[2]])
        starts = ((corners[levels] // 2 + cells) * steps).sum(1)
        shifts = (anchors // 2 * steps).sum(1) + torch.arange(len(anchors), device=anchors.device)
        reads = (starts[:, None] + shifts).clamp_(0, moved.numel() - 1)  # only views that are not allowed stray
        scores = scores + moved.flatten().take(reads).view(-1, views, count).sum(2)
    return RootScores(pyramid, bank, levels, cells, scores.masked_fill(~allowed, -torch.inf), responses, corners)


def _correlate(canvas: Canvas, filters: Tensor, tuning: Tuning, spare: Sequence[int] = (0, 0)) -> Tensor:
    """The (H, W, F) responses of (F, h, w, C) filters, indexed by their top-left cell.

    Up to `spare` of a filter's last rows and columns are zeros, which may hang over the canvas. Without a margin no
    filter lies across two shelves, so each shelf is a strip of its own, and the rows between are left unset.
    """
    features = F.pad(canvas.features, (0, 0, 0, spare[1], 0, spare[0])) if any(spare) else canvas.features
    features, kernels = (tensor.permute(0, 3, 1, 2).to(tuning.dtype) for tensor in (features[None], filters))
    if canvas.margin[0] or len(canvas.shelves) > _MOST_STRIPS:
        return F.conv2d(features, kernels)[0].permute(1, 2, 0)
    height, width = filters.shape[1:3]
    responses = features.new_empty(features.shape[2] - height + 1, features.shape[3] - width + 1, len(filters))
    for top, bottom in itertools.pairwise([*canvas.shelves, len(canvas.features)]):
        if (rows := bottom + spare[0] - top - height + 1) > 0:
            responses[top : top + rows] = F.conv2d(features[:, :, top : bottom + spare[0]], kernels)[0].permute(1, 2, 0)
    return responses


def _spread(responses: Tensor, canvas: Canvas, bank: FilterBank) -> tuple[Tensor, Tensor]:
    """Give each level's (H, W, F) part responses their whole padding, and -inf beyond, so that no part can leave it.

    Returns them as channels-last (F, H', W'), with the (L, 2) corners of the levels there, which are even.
    """
    (top, left), (height, width) = bank.padding, bank.parts.shape[2:4]
    spans = [(h + top - height + 1, w + left - width + 1) for _, _, h, w in canvas.slots]  # up to the last position
    tiles = [
        (_even(_even(top) + max(h, 0) + bank.radius), _even(_even(left) + max(w, 0) + bank.radius)) for h, w in spans
    ]
    size, tile_corners = shelve(tiles)
    corners = [(y + _even(top), x + _even(left)) for y, x in tile_corners]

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
    return spread.permute(2, 0, 1), canvas.corners.new_tensor(corners)


def _even(value: int) -> int:
    return value + value % 2


def _allowed_windows(
    pyramid: Pyramid, bank: FilterBank, rule: PlacementRule, boxes: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The (N,) levels and (N, 2) cells where some view may sit, image by image, and the (N, V) views that may."""
    # The root, and every part at its anchor, must lie within the padded level.
    padding = bank.anchors.new_tensor(bank.padding)
    first = -padding.expand(len(bank.labels), 2)  # (V, 2)
    last = pyramid.roots.shapes[:, None] + padding - bank.root_sizes  # (L, V, 2)
    if bank.parts.shape[1]:
        reach = bank.anchors.amax(1) + padding.new_tensor(bank.parts.shape[2:4])
        first = torch.maximum(first, -((padding + bank.anchors.amin(1)) // 2))
        last = torch.minimum(last, (pyramid.parts.shapes[:, None] + padding - reach) // 2)

    origin = first.amin(0)
    extents = (last.amax(1) - origin + 1).clamp(min=0)  # (L, 2)
    counts = extents.prod(1) * (pyramid.octaves >= bank.first_octave)
    levels = torch.repeat_interleave(counts)
    serial = torch.arange(len(levels), device=levels.device) - (counts.cumsum(0) - counts)[levels]
    widths = extents[levels, 1]
    y, x = serial // widths + origin[0], serial % widths + origin[1]
    last = last.index_select(0, levels)
    allowed = (y[:, None] >= first[:, 0]) & (y[:, None] <= last[..., 0])
    allowed &= (x[:, None] >= first[:, 1]) & (x[:, None] <= last[..., 1])
    cells = torch.stack([y, x], 1)
    if rule == PlacementRule():
        return levels, cells, allowed

    sizes, size_of_view = bank.root_sizes.unique(dim=0, return_inverse=True)
    images, strides = pyramid.images[levels, None], pyramid.strides[levels, None]
    windows = cell_boxes(cells[:, None], sizes, strides)
    verdicts = rule.allows(windows, strides, pyramid.image_sizes[images], None if boxes is None else boxes[images])
    allowed &= verdicts[:, size_of_view]
    used = allowed.any(1)
    return levels[used], cells[used], allowed[used]
