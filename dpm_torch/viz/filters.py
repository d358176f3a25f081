"""Pictures of a component's weights, in the manner of Pandey and Lazebnik's Figure 2."""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional as F

from dpm_torch.features.extractors import HOG
from dpm_torch.models.component import Component
from dpm_torch.models.dpm import DPM

CELL = 12  # pixels of a part cell; a root cell has twice as many
_PART_COLOUR = (1.0, 0.85, 0.0)


@functools.cache
def _strokes(side: int) -> Tensor:
    """(9, side, side): the edge that each unsigned orientation responds to, which lies across its gradient."""
    y, x = torch.meshgrid(*[torch.arange(side) - (side - 1) / 2] * 2, indexing="ij")
    angles = torch.arange(9)[:, None, None] * math.pi / 9
    return (1 - (x * angles.cos() + y * angles.sin()).abs()).clamp(min=0) * (x.hypot(y) < side / 2)


def _edges(weights: Tensor, side: int) -> Tensor:
    """(..., h, w, C) HOG weights -> (..., h * side, w * side) strokes in 0..1, as bright as they are positive."""
    strengths = weights.detach().cpu()[..., :27].clamp(min=0).unflatten(-1, (3, 9)).sum(-2)
    strengths = strengths / strengths.max().clamp(min=1e-12)
    cells = (strengths[..., None, None] * _strokes(side)).amax(-3)  # (..., h, w, side, side)
    return cells.transpose(-3, -2).flatten(-4, -3).flatten(-2)


def _strengths(weights: Tensor, side: int) -> Tensor:
    """`_edges` for features that have no picture: each cell is as bright as its weights are large."""
    lengths = weights.detach().cpu().norm(dim=-1)
    return (lengths / lengths.max().clamp(min=1e-12)).repeat_interleave(side, -2).repeat_interleave(side, -1)


def _at_anchors(component: Component, tiles: Tensor) -> Tensor:
    height, width = tiles.shape[1:]
    picture = torch.zeros(3, *(2 * CELL * side for side in component.root.shape[:2]))
    for (y, x), tile in zip((component.anchors * CELL).tolist(), tiles, strict=True):
        framed = torch.tensor(_PART_COLOUR)[:, None, None].repeat(1, height, width)
        framed[:, 1:-1, 1:-1] = tile[1:-1, 1:-1]
        visible = picture[:, y : y + height, x : x + width]
        visible.copy_(framed[:, : visible.shape[1], : visible.shape[2]])
    return picture


def _costs(component: Component, radius: int) -> Tensor:
    """(P, h, w): the cost of moving each part, out to `radius` cells at the tile's edges. Dark is cheap."""
    dy, dx = (torch.linspace(radius, -radius, CELL * side) for side in component.parts.shape[1:3])
    a, b, c, d = component.deformations.detach().cpu().T[..., None, None]
    costs = (a * dx + b) * dx + (c * dy[:, None] + d) * dy[:, None]
    return (costs - costs.min()) / (costs.max() - costs.min()).clamp(min=1e-12)


def draw_component(component: Component, radius: int, hog: bool = True) -> Tensor:
    """The root, the parts at their anchors, and the parts' deformation costs, side by side."""
    cells = _edges if hog else _strengths
    panels = [cells(component.root, 2 * CELL).expand(3, -1, -1)]
    if len(component.parts):
        panels += [_at_anchors(component, tiles) for tiles in (cells(component.parts, CELL), _costs(component, radius))]
    return (torch.cat([F.pad(panel, (2, 2, 2, 2), value=1) for panel in panels], 2) * 255).byte()


def draw_class(dpm: DPM, label: int) -> Tensor:
    """A row for each of a class's components."""
    rows = [draw_component(c, dpm.radius, isinstance(dpm.extractor, HOG)) for c in dpm.components if c.label == label]
    width = max(row.shape[2] for row in rows)
    return torch.cat([F.pad(row, (0, width - row.shape[2]), value=255) for row in rows], 1)
