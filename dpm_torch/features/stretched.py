"""HOG of a photo at every pairing of a height and a width, so that one square filter meets windows of every aspect.

Cells are fractions of the photo's sides, so all photos have the same windows. Pooling is separable, which makes all
the grids one product of three matrices.
"""

import functools
import itertools

import torch
from torch import Tensor
from torch.nn import functional as F

from dpm_torch.ops.histograms import cell_histograms, normalise, resized_pixels

WINDOW = 8  # cells along each side
_GRIDS = 8, 9, 10, 11, 13, 16, 19, 23, 28, 35, 44  # cells along a side of the photo: a window spans all of it to 18%
_RESOLUTION = 500
_FINE_CELL = 3  # pixels: the cells that the grids are pooled from

# Along either axis, each grid has a ring cell at both ends. For each place of a window: its grid's first cell on the
# canvas, its own first cell on that grid, and the grid's length.
_ORIGINS = itertools.accumulate((cells + 2 for cells in _GRIDS), initial=0)
_PLACES = [(at, y, cells) for at, cells in zip(_ORIGINS, _GRIDS, strict=False) for y in range(cells - WINDOW + 1)]
_STARTS = torch.tensor([at + y for at, y, _ in _PLACES])

SPANS = torch.tensor([(y / cells, (y + WINDOW) / cells) for _, y, cells in _PLACES])  # (n, 2), in fractions of a side
# (n * n, 4): the windows as boxes in those fractions, numbered row by row
WINDOWS = torch.stack(torch.broadcast_tensors(SPANS[None], SPANS[:, None]), -1).view(-1, 4)


@functools.lru_cache(maxsize=256)
def _pooling(fine: int, device: torch.device) -> Tensor:
    """The bilinear share of each of `fine` cells in each cell of each grid."""
    centres = (torch.arange(fine, device=device) + 0.5) / fine
    ringed = ((torch.arange(-1, cells + 1, device=device).clamp(0, cells - 1), cells) for cells in _GRIDS)
    return torch.cat([(1 - (centres * cells - 0.5 - own[:, None]).abs()).clamp(min=0) for own, cells in ringed])


def stretched_hog(image: Tensor, compiled: bool = False) -> Tensor:
    """A (3, H, W) image -> the (S, S, 32) canvas of all its grids. The last channel is 0, as it is within any image."""
    scale = min(_RESOLUTION / max(image.shape[1:]), 1)
    height, width = (max(round(side * scale), _FINE_CELL * WINDOW) for side in image.shape[1:])
    rows, columns = height // _FINE_CELL, width // _FINE_CELL
    pixels = resized_pixels(image, (height, width))[None]
    fine = cell_histograms(pixels, (height / rows, width / columns), compiled)
    pooled = _pooling(rows, image.device) @ fine @ _pooling(columns, image.device).T
    inside = torch.ones(pooled.shape[2] - 2, pooled.shape[3] - 2, dtype=torch.uint8, device=image.device)
    return normalise[compiled](pooled[0].transpose(0, 1).contiguous(), inside)


def grids(canvas: Tensor) -> list[Tensor]:
    """The maps on a canvas."""
    spans = sorted({(at, at + cells) for at, _, cells in _PLACES})
    return [canvas[slice(*rows), slice(*columns)] for rows, columns in itertools.product(spans, spans)]


def window_features(canvas: Tensor, windows: Tensor) -> Tensor:
    """The (N, 8, 8, C) features of the windows with (N,) numbers."""
    starts, patches = _STARTS.to(canvas.device), canvas.unfold(0, WINDOW, 1).unfold(1, WINDOW, 1)
    return patches[starts[windows // len(starts)], starts[windows % len(starts)]].permute(0, 2, 3, 1).float()


def window_scores(canvas: Tensor, filters: Tensor) -> Tensor:
    """The (F, n * n) products of (F, 8, 8, C) filters with all windows."""
    # conv2d is slow with few filters, so each row of a filter is one of its own.
    rows = F.conv2d(canvas.float()[None].permute(0, 3, 1, 2), filters.flatten(0, 1)[:, None].permute(0, 3, 1, 2))
    starts = _STARTS.to(canvas.device)
    rows = rows[0].permute(1, 2, 0).index_select(1, starts).unflatten(2, (-1, WINDOW))
    scores = functools.reduce(torch.add, (rows[y : len(rows) - WINDOW + 1 + y, ..., y] for y in range(WINDOW)))
    return scores[starts].flatten(0, 1).T
