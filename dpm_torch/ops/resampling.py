"""Resizing by fractional area averaging, as voc-release5 does it."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

Size = tuple[int, int]  # (height, width)
Taps = tuple[np.ndarray, np.ndarray]  # the (h, taps) rows that make up each new row, and their weights

_LARGE, _STRIP = 8_000_000, 2_000_000  # values: the rows of a larger image are shrunk a strip of columns at a time


class Job(NamedTuple):
    """An image to resize: its place in a batch, how much of that it fills, and its new size."""

    source: int
    size: Size
    target: Size


def round_half_up(value: float) -> int:
    """MATLAB's `round`, which sets every size in voc-release5. Python's sends 62.5 to 62."""
    return math.floor(value + 0.5)


class Mixing(NamedTuple):
    """How the rows of some maps are weighted sums of others' rows, as `embedding_bag` takes it."""

    rows: Tensor
    weights: Tensor
    starts: Tensor
    maps: int

    @staticmethod
    def of(taps: Sequence[Taps], sources: Sequence[int], planes: int, height: int, device: torch.device) -> "Mixing":
        """Image i takes `taps[i]` of each of the `planes` maps of image `sources[i]`. Shorter ones end in zeros."""
        shape = len(taps), planes, *(max(rows.shape[axis] for rows, _ in taps) for axis in (0, 1))
        every, weights = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
        for image, (rows, own) in enumerate(taps):
            where = image, slice(None), slice(rows.shape[0]), slice(rows.shape[1])
            every[where], weights[where] = rows, own
        every += (np.array(sources)[:, None] * planes + np.arange(planes))[..., None, None] * height
        arrays = every.ravel(), weights.ravel(), np.arange(0, every.size, shape[3])
        rows_, weights_, starts = (torch.from_numpy(array).to(device) for array in arrays)
        return Mixing(rows_, weights_, starts, len(taps) * planes)

    def __call__(self, maps: Tensor) -> Tensor:
        """(n, H, W) -> (`maps`, h, W)."""
        table = maps.reshape(-1, maps.shape[2])
        mixed = F.embedding_bag(self.rows, table, self.starts, per_sample_weights=self.weights, mode="sum")
        return mixed.view(self.maps, -1, maps.shape[2])


@functools.lru_cache(maxsize=2048)
def _area_taps(source: int, target: int) -> Taps:
    ratio = source / target
    footprint = max(ratio, 1.0)  # averaging over one whole pixel is linear interpolation
    start = (np.arange(target)[:, None] + 0.5) * ratio - footprint / 2
    pixels = np.floor(start) + np.arange(math.ceil(footprint) + (source % target != 0))
    covered = np.minimum(pixels + 1, start + footprint) - np.maximum(pixels, start)
    # When shrinking, voc-release5 drops a barely covered pixel and does not renormalise.
    return pixels.clip(0, source - 1), np.where(covered > (1e-3 if ratio > 1 else 0), covered / footprint, 0)


@functools.lru_cache(maxsize=1024)
def _resizing(
    jobs: tuple[Job, ...], planes: int, height: int, width: int, device: torch.device
) -> tuple[Mixing, Mixing]:
    down, across = ([_area_taps(size[axis], target[axis]) for _, size, target in jobs] for axis in (0, 1))
    return (
        Mixing.of(down, [job.source for job in jobs], planes, height, device),
        Mixing.of(across, range(len(jobs)), planes, width, device),
    )


def _transposed(maps: Tensor) -> Tensor:
    """`maps.mT.contiguous()` of (n, H, W), in a third of its time."""
    count, height, width = maps.shape
    return torch.channel_shuffle(maps.view(count, 1, 1, -1).permute(0, 3, 1, 2), height).reshape(count, width, height)


def resize_each(images: Tensor, jobs: Sequence[Job]) -> Tensor:
    """`resize` several of (S, C, H, W) float images at once. The (B, C, h, w) results lie at the top left."""
    maps = images.flatten(0, 1)
    for mixing in _resizing(tuple(jobs), *images.shape[1:], images.device):
        maps = _transposed(mixing(maps))
    return maps.unflatten(0, (len(jobs), -1))


def interpolation(source: int, start: float, step: float, count: int, device: torch.device) -> Tensor:
    """The (count, source) weights that resample a line at cells of width `step` from `start`. Its ends repeat.

    >>> interpolation(2, 0.0, 0.5, 4, torch.device("cpu"))[:, 1]
    tensor([0.0000, 0.2500, 0.7500, 1.0000])
    """
    centres = ((torch.arange(count, device=device) + 0.5) * step + (start - 0.5)).clamp(0, source - 1)
    weights = (max(step, 1) - (centres[:, None] - torch.arange(source, device=device)).abs()).clamp(min=0)
    return weights / weights.sum(1, keepdim=True)


def resize(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize (..., H, W) to `size` = (h, w), as float32 on the input's own scale of values.

    A shrunk pixel is the mean of the area that it covers. An enlarged axis is interpolated linearly.

    >>> resize(torch.tensor([[0, 3, 6]]), (1, 2))
    tensor([[1., 5.]])
    """
    if images.ndim < 2 or min(size) < 1:
        raise ValueError(f"cannot resize a tensor of shape {tuple(images.shape)} to {size}")
    if images.shape[-2:] == size:
        return images.float()
    if images.numel() > _LARGE and images.shape[-2] > size[0]:  # its floats would take 4 bytes a value
        strips = images.tensor_split(min(images.numel() // _STRIP, images.shape[-1]), dim=-1)
        images = torch.cat([_resize_at_once(strip, (size[0], strip.shape[-1])) for strip in strips], -1)
    return _resize_at_once(images, size)


def _resize_at_once(images: Tensor, size: Size) -> Tensor:
    job = Job(0, (images.shape[-2], images.shape[-1]), (size[0], size[1]))
    return resize_each(images.float().reshape(1, -1, *job.size), [job]).view(*images.shape[:-2], *size)
