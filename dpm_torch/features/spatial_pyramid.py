"""The spatial pyramid (Lazebnik, Schmid and Ponce 2006): histograms of dense SIFT words on 1, 4 and 16 cells."""

import functools

import torch
from torch import Tensor, nn

from dpm_torch.features.extractors import without_repeated_channels
from dpm_torch.features.gist import to_grey
from dpm_torch.ops.histograms import resized_pixels
from dpm_torch.ops.resampling import round_half_up

MAX_SIDE = 400  # larger photos are shrunk to this
MIN_SIDE = 40  # a row of patches for each of the finest cells
LEVEL_WEIGHTS = (0.25, 0.25, 0.5)


@functools.cache
def _descriptor(device: torch.device) -> nn.Module:
    from kornia.feature import DenseSIFTDescriptor  # kornia takes a second to import, and detectors never need it

    return DenseSIFTDescriptor(spatial_bin_size=4, stride=4, padding=0).to(device)


@torch.no_grad()
def dense_sift(image: Tensor) -> Tensor:
    """(h, w, 128) RootSIFT of 16-pixel patches, 4 pixels apart, of a (3, H, W) image."""
    scale = min(MAX_SIDE / max(image.shape[1:]), 1)
    height, width = (max(round_half_up(side * scale), MIN_SIDE) for side in image.shape[1:])
    grey = to_grey(resized_pixels(without_repeated_channels(image), (height, width))) / 255
    return _descriptor(image.device)(grey[None])[0].permute(1, 2, 0)


def spatial_pyramid(descriptors: Tensor, vocabulary: Tensor) -> Tensor:
    """The (21 * words,) weighted histograms of (h, w, 128) descriptors. They sum to 1.

    The intersection of two of these is the pyramid match kernel.
    """
    words = (descriptors @ vocabulary.T - vocabulary.square().sum(1) / 2).argmax(-1)  # the nearest
    histograms = []
    for level, weight in enumerate(LEVEL_WEIGHTS):
        side = 2**level
        rows, columns = ((2 * torch.arange(n, device=words.device) + 1) * side // (2 * n) for n in words.shape)
        slots = (rows[:, None] * side + columns) * len(vocabulary) + words
        histograms.append(slots.flatten().bincount(minlength=side**2 * len(vocabulary)) * (weight / words.numel()))
    return torch.cat(histograms)
