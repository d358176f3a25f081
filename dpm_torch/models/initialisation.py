"""Starting points for roots and parts, by voc-release5's heuristics."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from dpm_torch.features.layouts import MAX_FILTER, Size
from dpm_torch.models.component import Component
from dpm_torch.ops.resampling import round_half_up

MAX_ROOT_ASPECT = 16

_ASPECT_BIN = 0.02  # of the log aspect
_START_DEFORMATION = (0.01, 0.0, 0.01, 0.0)
_START_NORM = 0.1
_RESTARTS = 10
_MAX_MOVES = 1000
_CLUSTERING_RESTARTS = 25


def with_parts(component: Component, count: int, size: Size, generator: torch.Generator) -> Component:
    """A copy of a root-only component, with parts cut from its enlarged root where that has most energy."""
    root = component.root.detach().cpu()
    enlarged = F.interpolate(root.permute(2, 0, 1)[None], scale_factor=2, mode="bicubic")[0].permute(1, 2, 0)
    if size[0] > enlarged.shape[0] or size[1] > enlarged.shape[1]:
        raise ValueError(f"parts of {size} cells do not fit in a root of {tuple(root.shape[:2])}")
    anchors = place_parts(enlarged.clamp(min=0).square().sum(2), count, size, generator)
    parts = torch.stack([enlarged[y : y + size[0], x : x + size[1]] for y, x in anchors])
    parts = _START_NORM * F.normalize(parts.flatten(1)).view_as(parts)
    deformations = torch.tensor(_START_DEFORMATION).repeat(count, 1)
    return Component(
        component.root, parts, deformations, component.offsets, torch.tensor(anchors), **component.settings()
    )


def place_parts(energy: Tensor, count: int, size: Size, generator: torch.Generator) -> list[Size]:
    """Anchors (y, x) that cover much of an (H, W) energy map: greedy, then improved by moving one part at a time."""
    columns = energy.shape[1] - size[1] + 1
    cells = torch.arange(energy.numel()).view_as(energy).unfold(0, size[0], 1).unfold(1, size[1], 1)
    cells, energy = cells.flatten(2).flatten(0, 1), energy.flatten()  # (windows, cells of a window)

    def best_window(others: list[int]) -> int:
        return int(energy.index_fill(0, cells[others].flatten(), 0)[cells].sum(1).argmax())

    def settled(windows: list[int]) -> list[int]:
        still: set[int] = set()
        for part in torch.randint(count, (_MAX_MOVES,), generator=generator).tolist():
            if part not in still:
                window = best_window(windows[:part] + windows[part + 1 :])
                still = (still if window == windows[part] else set()) | {part}
                windows[part] = window
            if len(still) == count:
                break
        return windows

    greedy: list[int] = []
    for _ in range(count):
        greedy.append(best_window(greedy))
    layouts = [settled(greedy.copy()) for _ in range(_RESTARTS)]
    best = max(layouts, key=lambda windows: float(energy[cells[windows].unique()].square().sum()))
    return [divmod(window, columns) for window in best]


def root_size(boxes: Tensor, cell_size: int = 8, mean_aspect: bool = False, least: int = 1) -> Size:
    """The root, in cells, for (N, 4) boxes: their commonest (or mean) aspect, at the area of their 20th percentile.

    A root that would be thinner than `least` cells is made larger.
    """
    widths, heights = (boxes[:, 2:] - boxes[:, :2]).float().cpu().unbind(1)
    limit = round(math.log(MAX_ROOT_ASPECT) / _ASPECT_BIN)
    bins = ((heights / widths).log() / _ASPECT_BIN).round().clamp(-limit, limit)
    density = torch.exp(-((torch.arange(-limit, limit + 1)[:, None] - bins) ** 2) / 400).sum(1)
    aspect = (
        1 / float((widths / heights).mean()) if mean_aspect else math.exp((int(density.argmax()) - limit) * _ASPECT_BIN)
    )
    aspect = min(max(aspect, 1 / MAX_ROOT_ASPECT), MAX_ROOT_ASPECT)
    area = float((widths * heights).quantile(0.2, interpolation="lower").clamp(3000, 5000))
    width = math.sqrt(area / aspect) / cell_size
    if round_half_up(min(width * aspect, width)) < least:
        width = least / min(aspect, 1)
    return min(round_half_up(width * aspect), MAX_FILTER), min(round_half_up(width), MAX_FILTER)


def aspect_groups(boxes: Tensor, count: int) -> list[Tensor]:
    """The indices of (N, 4) boxes in `count` equal groups, from the widest to the tallest."""
    sides = boxes[:, 2:] - boxes[:, :2]
    return list((sides[:, 1] / sides[:, 0]).argsort(stable=True).tensor_split(count))


def left_right_clusters(windows: Tensor, mirrored: Tensor, generator: torch.Generator) -> Tensor:
    """Which of (N, ...) windows to swap for their mirror images, so that all face the same way.

    A window and its mirror image lie in opposite clusters. The clusters are tightest where their means are furthest
    apart, so this maximises |sum of sign * (window - mirror image)|, changing the worst sign at each step.
    """
    differences = (windows - mirrored).flatten(1)
    gram = (differences @ differences.T).fill_diagonal_(0)
    signs = (torch.randint(2, (_CLUSTERING_RESTARTS, len(gram)), generator=generator) * 2 - 1).to(gram)
    pulls, restarts = signs @ gram, torch.arange(len(signs), device=gram.device)
    for _ in range(10 * len(gram)):
        agreement, worst = (signs * pulls).min(1)
        if not (agreement < 0).any():
            break
        changes = -2 * signs[restarts, worst] * (agreement < 0)
        signs[restarts, worst] += changes
        pulls += changes[:, None] * gram[worst]
    return signs[(signs * pulls).sum(1).argmax()] < 0
