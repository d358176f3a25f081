"""Felzenszwalb's 31-channel HOG, with the numerical conventions of voc-release5."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dpm_torch.ops.resampling import mix_rows, round_half_up
from dpm_torch.ops.tuning import Kernel

Cell = tuple[float, float]  # (height, width) in pixels

BINS = 18
MIRRORED_CHANNELS = (*range(9, -1, -1), *range(17, 9, -1), 18, *range(26, 18, -1), 29, 30, 27, 28)

# A gradient goes to the direction 20k degrees on which it projects most, with cosines and sines rounded to four
# decimals. In the first quadrant, k + 1 beats k where |gy| * (sine's rise) > |gx| * (cosine's fall). These are
# those (rise, fall) pairs times 10,000, so the test is exact in fp32 for 8-bit pixels.
_BIN_EDGES = ((3420, 603), (3008, 1737), (2232, 2660), (1188, 3264))


class _Shares(NamedTuple):
    """How the interior pixels along one axis share their votes among the cells, seen from both sides."""

    pixels: Tensor  # (cells, taps): the pixels that vote in each cell
    of_cell: Tensor  # (cells, taps): their weights
    before: Tensor  # (pixels,): the cell centred at or before each pixel, counting one spare cell in front
    of_pixel: Tensor  # (2, pixels): its weights in that cell and in the next


@functools.lru_cache(maxsize=2048)
def _shares(length: int, cell_size: float, device: torch.device) -> _Shares:
    count = round_half_up(length / cell_size)
    cells = np.arange(count)[:, None]
    positions = np.ceil((cells - 0.5) * cell_size - 0.5).astype(np.int64) + np.arange(math.ceil(2 * cell_size))
    weights = (1 - abs((positions + 0.5) / cell_size - 0.5 - cells)).clip(min=0)
    weights *= (positions >= 1) & (positions <= round(count * cell_size) - 2)
    # Where the grid overhangs the image, the last gradient votes again from each position beyond it.
    pixels = positions.clip(1, length - 2) - 1
    before = np.floor((np.arange(1, length - 1) + 0.5) / cell_size + 0.5).astype(np.int64).clip(max=count)
    of_pixel = np.zeros((2, length - 2), np.float32)
    np.add.at(of_pixel, ((cells + 1 - before[pixels]).clip(0, 1), pixels), weights)
    arrays = pixels, weights.astype(np.float32), before, of_pixel
    return _Shares(*(torch.from_numpy(array).to(device) for array in arrays))


@Kernel
def _votes(pixels: Tensor, columns: list[tuple[Tensor, Tensor, int]]) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Each interior pixel's slot in its row's (bin, cell) table, and its votes for that slot and the next.

    The gradients serve several widths of cell, each with its `_Shares.before` and `of_pixel` and its table's width.
    """
    all_gx = pixels[:, :, 1:-1, 2:] - pixels[:, :, 1:-1, :-2]
    all_gy = pixels[:, :, 2:, 1:-1] - pixels[:, :, :-2, 1:-1]
    all_energy = all_gx * all_gx + all_gy * all_gy
    gx, gy, energy = all_gx[:, 0], all_gy[:, 0], all_energy[:, 0]
    for channel in range(1, pixels.shape[1]):
        stronger = all_energy[:, channel] > energy
        gx = torch.where(stronger, all_gx[:, channel], gx)
        gy = torch.where(stronger, all_gy[:, channel], gy)
        energy = torch.maximum(all_energy[:, channel], energy)

    across, down = gx.abs(), gy.abs()
    steps = functools.reduce(torch.add, ((down * rise > across * fall).float() for rise, fall in _BIN_EDGES))
    up = gy < 0
    left = (gx < 0) | ((gx == 0) & up)  # vertical gradients tie, and take the lower k
    bins = torch.where(left ^ up, -steps, steps) + 9 * left.float()
    bins = bins + BINS * (bins < 0).float()
    magnitude = torch.where(energy > 0, energy, 0).sqrt()  # the `where` stops sqrt's infinite slope at 0
    return [((bins * count + before).long(), magnitude * own[0], magnitude * own[1]) for before, own, count in columns]


@Kernel
def normalise(histograms: Tensor) -> Tensor:
    """(B, 18, h, w) -> (B, h - 2, w - 2, 32): normalise by each of four blocks, clip, and sum both ways.

    The last channel is 0, as voc-release5's truncation feature is within an image.
    """
    unsigned = histograms[:, :9] + histograms[:, 9:]
    energy = unsigned.square().sum(1, keepdim=True)
    blocks = (energy[..., :-1, :-1] + energy[..., :-1, 1:] + energy[..., 1:, :-1] + energy[..., 1:, 1:] + 1e-4).rsqrt()
    factors = blocks[..., 1:, 1:], blocks[..., :-1, 1:], blocks[..., 1:, :-1], blocks[..., :-1, :-1]
    signed_terms = [(histograms[..., 1:-1, 1:-1] * factor).clamp(max=0.2) for factor in factors]
    unsigned_terms = [(unsigned[..., 1:-1, 1:-1] * factor).clamp(max=0.2) for factor in factors]
    orientations = [0.5 * functools.reduce(torch.add, terms) for terms in (signed_terms, unsigned_terms)]
    textures = [0.2357 * term.sum(1, keepdim=True) for term in signed_terms]
    features = torch.cat([*orientations, *textures, torch.zeros_like(textures[0])], 1)
    return features.permute(0, 2, 3, 1).contiguous()


def to_pixels(images: Tensor) -> Tensor:
    """uint8, or float in 0..1 -> float32 in 0..255."""
    if images.dtype == torch.uint8:
        return images.float()
    if not images.is_floating_point():
        raise ValueError(f"images must be uint8, or float in 0..1, not {images.dtype}")
    return images.float() * 255


def hog_of_pixels(pixels: Tensor, cell: Cell, keep_border: bool = False) -> Tensor:
    """`hog` of float32 pixels in 0..255, with cells of any (height, width), even fractional."""
    return hog_maps(pixels, [cell], keep_border)[0].permute(0, 3, 1, 2)[:, :31].contiguous()


def hog_maps(pixels: Tensor, cells: Sequence[Cell], keep_border: bool = False, compiled: bool = False) -> list[Tensor]:
    """`hog_of_pixels` for each of several `cells`, laid out as `normalise` gives it."""
    (batch, _, height, width), ring = pixels.shape, 0 if keep_border else 2
    shapes = {cell: (round_half_up(height / cell[0]) - ring, round_half_up(width / cell[1]) - ring) for cell in cells}
    usable = [cell for cell, shape in shapes.items() if min(shape) > 0 and min(height, width) >= 3]
    maps = {
        cell: pixels.new_zeros(batch, max(h, 0), max(w, 0), 32) for cell, (h, w) in shapes.items() if cell not in usable
    }
    for cell, own in zip(usable, cell_histograms(pixels, usable, compiled), strict=False):
        maps[cell] = normalise[compiled](F.pad(own, (1, 1, 1, 1), mode="replicate") if keep_border else own)
    return [maps[cell] for cell in cells]


def cell_histograms(pixels: Tensor, cells: Sequence[Cell], compiled: bool = False) -> Iterator[Tensor]:
    """For each of `cells`, the (B, 18, h, w) votes of (B, C, H, W) pixels, at least three each way."""
    batch, _, height, width = pixels.shape
    for start in range(0, len(cells), 2):
        axes = [
            (_shares(height, y, pixels.device), _shares(width, x, pixels.device)) for y, x in cells[start : start + 2]
        ]
        columns = [(across.before, across.of_pixel, len(across.pixels) + 2) for _, across in axes]
        # Bilinear voting is separable: scatter along each pixel row, then mix the rows.
        for (down, across), (slots, first, second) in zip(axes, _votes[compiled](pixels, columns), strict=True):
            rows = pixels.new_zeros(batch, height - 2, BINS * (len(across.pixels) + 2))
            rows.scatter_add_(2, slots, first)
            rows[..., 1:].scatter_add_(2, slots, second)
            yield mix_rows(rows, down.pixels, down.of_cell).unflatten(2, (BINS, -1)).transpose(1, 2)[..., 1:-1]


def hog(images: Tensor, cell_size: int = 8, *, keep_border: bool = False) -> Tensor:
    """HOG of (B, C, H, W) images, uint8 or float in 0..1, as (B, 31, h, w) float32.

    The grid has H / cell_size rows, halves rounded up, and likewise columns. Its outer ring lacks neighbours to be
    normalised by, and is dropped unless `keep_border`. Channels 0-17 are signed orientations, 18-26 unsigned ones,
    and 27-30 the gradient's strength against each surrounding block. A pixel votes with its strongest colour
    channel, the first on a tie.

    >>> hog(torch.zeros(2, 3, 64, 84, dtype=torch.uint8)).shape
    torch.Size([2, 31, 6, 9])
    """
    if images.ndim != 4:
        raise ValueError(f"images must have shape (B, C, H, W), not {tuple(images.shape)}")
    if cell_size < 2:
        raise ValueError(f"cell_size must be at least 2, not {cell_size}")
    return hog_of_pixels(to_pixels(images), (cell_size, cell_size), keep_border)


def mirror_hog(features: Tensor) -> Tensor:
    """The (..., 31, h, w) features, or filter, of the image flipped left to right."""
    return features[..., MIRRORED_CHANNELS, :, :].flip(-1)
