"""Felzenszwalb's 31-channel HOG, with the numerical conventions of voc-release5."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dpm_torch.ops.resampling import Mixing, Size, Taps, resize, round_half_up
from dpm_torch.ops.tuning import Kernel

Cell = tuple[float, float]  # (height, width) in pixels

BINS = 18
MIRRORED_CHANNELS = (*range(9, -1, -1), *range(17, 9, -1), 18, *range(26, 18, -1), 29, 30, 27, 28)

# A gradient goes to the direction 20k degrees on which it projects most, with cosines and sines rounded to four
# decimals. In the first quadrant, k + 1 beats k where |gy| * (sine's rise) > |gx| * (cosine's fall). These are
# those (rise, fall) pairs times 10,000, so the test is exact in fp32 for 8-bit pixels.
_BIN_EDGES = ((3420, 603), (3008, 1737), (2232, 2660), (1188, 3264))
_STRIP = 400_000  # pixels, or values of cells


class _Shares(NamedTuple):
    """How the interior pixels along one axis share their votes among the cells, seen from both sides."""

    taps: Taps  # the pixels that vote in each cell, and their weights. The first and the last cell are repeated.
    before: np.ndarray  # (pixels,): the cell centred at or before each pixel, counting one spare cell in front
    of_pixel: np.ndarray  # (2, pixels): its weights in that cell and in the next


@functools.lru_cache(maxsize=2048)
def _shares(length: int, cell_size: float) -> _Shares:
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
    ringed = np.arange(-1, count + 1).clip(0, count - 1)
    return _Shares((pixels[ringed], weights[ringed]), before, of_pixel)


class _Tables(NamedTuple):
    """The cells of B images of different sizes, which lie at the top left of a batch.

    The kernels see a batch as one tall image, so that its length is no case of their own to compile.
    """

    columns: tuple[Tensor, Tensor, int]  # the images' `_Shares.before` and `of_pixel`, and the cells in a row
    rows: Mixing
    ends: tuple[Tensor, Tensor]  # (B, 1, 1, 2): the spare columns, and the cells that they repeat
    inner: Tensor  # (B * (h + 2) - 2, w): 1 within an image's outer ring of cells, and 0 elsewhere


@functools.lru_cache(maxsize=512)
def _tables(sizes: tuple[Size, ...], cell: Cell, padded: Size, device: torch.device) -> _Tables:
    down, across = ([_shares(size[axis], cell[axis]) for size in sizes] for axis in (0, 1))
    before = np.zeros((len(sizes) + 1, padded[1] - 2), np.int64)
    of_pixel = np.zeros((2, *before.shape), np.float32)
    for image, own in enumerate(across):
        before[image, : len(own.before)], of_pixel[:, image, : len(own.before)] = own.before, own.of_pixel
    heights, widths = (np.array([len(own.taps[0]) - 2 for own in axis]).reshape(-1, 1, 1, 1) for axis in (down, across))
    ys, xs = np.arange(heights.max() + 2)[:, None], np.arange(widths.max())
    ends = widths * [0, 1] + [0, 1], widths * [0, 1] + [1, 0]
    inner = ((ys > 0) & (ys < heights - 1) & (xs > 0) & (xs < widths - 1)).reshape(-1, len(xs))[:-2].astype(np.uint8)
    moved = [torch.from_numpy(own).to(device) for own in (before, of_pixel, *ends, inner)]
    rows = Mixing.of([own.taps for own in down], range(len(sizes)), 1, padded[0], device)
    return _Tables((moved[0], moved[1], len(xs) + 2), rows, (moved[2], moved[3]), moved[4])


@Kernel
def _votes(pixels: Tensor, images: Tensor, columns: list[tuple[Tensor, Tensor, int]]) -> list[tuple[Tensor, ...]]:
    """Each interior pixel's slot in its row's (bin, cell) table, and its votes for that slot and the next.

    The interior rows of the (C, H, W) pixels belong to (H - 2,) `images`. They serve several `_Tables.columns`.
    """
    all_gx = pixels[:, 1:-1, 2:] - pixels[:, 1:-1, :-2]
    all_gy = pixels[:, 2:, 1:-1] - pixels[:, :-2, 1:-1]
    all_energy = all_gx * all_gx + all_gy * all_gy
    gx, gy, energy = all_gx[0], all_gy[0], all_energy[0]
    for channel in range(1, len(pixels)):
        stronger = all_energy[channel] > energy
        gx = torch.where(stronger, all_gx[channel], gx)
        gy = torch.where(stronger, all_gy[channel], gy)
        energy = torch.maximum(all_energy[channel], energy)

    across, down = gx.abs(), gy.abs()
    steps = functools.reduce(torch.add, ((down * rise > across * fall).float() for rise, fall in _BIN_EDGES))
    up = gy < 0
    left = (gx < 0) | ((gx == 0) & up)  # vertical gradients tie, and take the lower k
    bins = torch.where(left ^ up, -steps, steps) + 9 * left.float()
    bins = bins + BINS * (bins < 0).float()
    magnitude = torch.where(energy > 0, energy, 0).sqrt()  # the `where` stops sqrt's infinite slope at 0
    return [
        ((bins * count + F.embedding(images, before)).long(), *(magnitude * F.embedding(images, w) for w in shares))
        for before, shares, count in columns
    ]


@Kernel
def normalise(histograms: Tensor, inside: Tensor) -> Tensor:
    """(h + 2, 18, w + 2) -> (h, w, 32): normalise by each of four blocks, clip, and sum both ways.

    Where the (h, w) uint8 `inside` is 0, a cell has only the last channel: voc-release5's truncation feature.
    """
    unsigned, kept = histograms[:, :9] + histograms[:, 9:], inside[:, None].float()
    energy = unsigned.square().sum(1, keepdim=True)
    blocks = (energy[:-1, :, :-1] + energy[:-1, :, 1:] + energy[1:, :, :-1] + energy[1:, :, 1:] + 1e-4).rsqrt()
    factors = [own * kept for own in (blocks[1:, :, 1:], blocks[:-1, :, 1:], blocks[1:, :, :-1], blocks[:-1, :, :-1])]
    signed_terms = [(histograms[1:-1, :, 1:-1] * factor).clamp(max=0.2) for factor in factors]
    unsigned_terms = [(unsigned[1:-1, :, 1:-1] * factor).clamp(max=0.2) for factor in factors]
    orientations = [0.5 * functools.reduce(torch.add, terms) for terms in (signed_terms, unsigned_terms)]
    textures = [0.2357 * term.sum(1, keepdim=True) for term in signed_terms]
    return torch.cat([*orientations, *textures, 1 - kept], 1).mT.contiguous()


def _strips(rows: Tensor, values: int) -> Iterator[tuple[int, int]]:
    """Even runs of some rows of `values` each. On a CPU they bound the memory of a large photo."""
    count = min(-(-len(rows) * values // _STRIP), max(len(rows) // 8, 1)) if rows.is_cpu else 1
    return itertools.pairwise(len(rows) * number // count for number in range(count + 1))


def to_pixels(images: Tensor) -> Tensor:
    """uint8, or float in 0..1 -> float32 in 0..255."""
    if images.dtype == torch.uint8:
        return images.float()
    if not images.is_floating_point():
        raise ValueError(f"images must be uint8, or float in 0..1, not {images.dtype}")
    return images.float() * 255


def resized_pixels(images: Tensor, size: Size) -> Tensor:
    """`to_pixels`, at another size. A large uint8 image is never held whole as floats."""
    return resize(images if images.dtype == torch.uint8 else to_pixels(images), size)


def hog_of_pixels(pixels: Tensor, cell: Cell, keep_border: bool = False) -> Tensor:
    """`hog` of float32 pixels in 0..255, with cells of any (height, width), even fractional."""
    [maps] = hog_maps(pixels, [cell], keep_border)
    return (maps if keep_border else maps[:, 1:-1, 1:-1]).permute(0, 3, 1, 2)[:, :31].contiguous()


def hog_maps(
    pixels: Tensor, cells: Sequence[Cell], keep_border: bool, compiled: bool = False, sizes: Sequence[Size] = ()
) -> Iterator[Tensor]:
    """For each of `cells`, (B, h, w, 32) features, whose outer ring counts as beyond the image unless `keep_border`.

    With `sizes`, the images and their features fill only the top left. `has_cells` must then hold for all.
    """
    batch, _, height, width = pixels.shape
    usable = [cell for cell in cells if has_cells((height, width), cell) and batch]
    histograms = _histograms(pixels, usable, tuple(sizes) or ((height, width),) * batch, compiled)
    for cell in cells:
        if cell not in usable:
            blank = pixels.new_zeros(batch, round_half_up(height / cell[0]), round_half_up(width / cell[1]), 32)
            yield blank.index_fill_(3, torch.tensor(31, device=pixels.device), float(not keep_border))
            continue
        own, tables = next(histograms)
        inside = tables.inner
        if keep_border:
            spare, repeated = (index.expand(*own.shape[:3], 2) for index in tables.ends)
            own, inside = own.scatter(3, spare, own.gather(3, repeated)), torch.ones_like(inside)
        tall, spans = own.flatten(0, 1), _strips(inside, 32 * own.shape[3])
        strips = [normalise[compiled](tall[top : end + 2], inside[top:end]) for top, end in spans]
        yield (
            (strips[0] if len(strips) == 1 else torch.cat(strips))
            .unfold(0, own.shape[1] - 2, own.shape[1])
            .movedim(3, 1)
        )


def has_cells(size: Size, cell: Cell) -> bool:
    """Whether an image has a gradient, and a cell for it to vote in."""
    return min(size) >= 3 and min(size[0] / cell[0], size[1] / cell[1]) >= 0.5


def cell_histograms(pixels: Tensor, cell: Cell, compiled: bool = False) -> Tensor:
    """The (B, 18, h, w) votes of (B, C, H, W) pixels."""
    sizes = ((pixels.shape[2], pixels.shape[3]),) * len(pixels)
    return next(_histograms(pixels, [cell], sizes, compiled))[0][:, 1:-1, :, 1:-1].transpose(1, 2)


def _histograms(
    pixels: Tensor, cells: Sequence[Cell], sizes: tuple[Size, ...], compiled: bool
) -> Iterator[tuple[Tensor, _Tables]]:
    """The (B, h + 2, 18, w + 2) votes for each of `cells`, with the end rows repeated and two spare columns."""
    batch, _, height, width = pixels.shape
    tall, images = (
        pixels.transpose(0, 1).flatten(1, 2),
        torch.arange(batch * height - 2, device=pixels.device) // height,
    )
    for start in range(0, len(cells), 2):
        tables = [_tables(sizes, cell, (height, width), pixels.device) for cell in cells[start : start + 2]]
        # Bilinear voting is separable: scatter along each pixel row, then mix the rows.
        sums = [pixels.new_zeros(len(images), BINS * own.columns[2]) for own in tables]
        for top, end in _strips(images, width):
            strip = tall[:, top : end + 2].contiguous(), images[top:end], [own.columns for own in tables]
            for rows, (slots, first, second) in zip(sums, _votes[compiled](*strip), strict=True):
                rows[top:end].scatter_add_(1, slots, first)
                rows[top:end, 1:].scatter_add_(1, slots, second)
        for own in tables:
            yield own.rows(sums.pop(0)[None]).unflatten(2, (BINS, -1)), own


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
