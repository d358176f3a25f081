"""Resizing by fractional area averaging, as voc-release5 does it."""

import functools
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F


def round_half_up(value: float) -> int:
    """MATLAB's `round`, which sets every size in voc-release5. Python's sends 62.5 to 62."""
    return math.floor(value + 0.5)


def mix_rows(maps: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """(B, H, W) -> (B, h, W), where output row i is the sum over t of `weights[i, t]` times input row `rows[i, t]`."""
    batch, height, width = maps.shape
    rows, weights, starts = _bags(rows, weights, batch, height)
    mixed = F.embedding_bag(rows, maps.reshape(-1, width), starts, per_sample_weights=weights, mode="sum")
    return mixed.view(batch, -1, width)


@functools.lru_cache(maxsize=4096)  # by the tensors' identity, which their own caches keep
def _bags(rows: Tensor, weights: Tensor, batch: int, height: int) -> tuple[Tensor, Tensor, Tensor]:
    every = (rows + torch.arange(0, batch * height, height, device=rows.device)[:, None, None]).flatten()
    return every, weights.flatten().repeat(batch), torch.arange(0, len(every), rows.shape[1], device=rows.device)


@functools.lru_cache(maxsize=2048)
def _area_taps(source: int, target: int, device: torch.device) -> tuple[Tensor, Tensor]:
    ratio = source / target
    footprint = max(ratio, 1.0)  # averaging over one whole pixel is linear interpolation
    start = (np.arange(target)[:, None] + 0.5) * ratio - footprint / 2
    pixels = np.floor(start) + np.arange(math.ceil(footprint) + (source % target != 0))
    covered = np.minimum(pixels + 1, start + footprint) - np.maximum(pixels, start)
    # When shrinking, voc-release5 drops a barely covered pixel and does not renormalise.
    weights = np.where(covered > (1e-3 if ratio > 1 else 0), covered / footprint, 0)
    rows = pixels.clip(0, source - 1)
    return torch.tensor(rows, dtype=torch.long, device=device), torch.tensor(weights, dtype=torch.float, device=device)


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
    maps = images.float().reshape(-1, *images.shape[-2:])
    for target in size:
        maps = mix_rows(maps, *_area_taps(maps.shape[1], target, maps.device)).mT.contiguous()
    return maps.view(*images.shape[:-2], *size)
