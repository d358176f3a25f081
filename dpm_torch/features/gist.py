"""The GIST descriptor (Oliva and Torralba 2001): Gabor energy at three scales, averaged on a 4 x 4 grid."""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional as F

from dpm_torch.features.extractors import without_repeated_channels
from dpm_torch.ops.histograms import resized_pixels

SIDE = 256
MARGIN = 32  # mirrored pixels around the image, since the FFT wraps
ORIENTATIONS = (8, 8, 4)  # at each scale, finest first
GRID = 4
LENGTH = sum(ORIENTATIONS) * GRID**2  # 320, for each channel

_PADDED = SIDE + 2 * MARGIN
_SUBSAMPLING = (2, 4, 4)  # of each scale's responses, as far as its band allows
_LEAST_CONTRAST = 0.05  # in log intensity; anything fainter is not amplified
_LUMA = (0.299, 0.587, 0.114)


def to_grey(pixels: Tensor) -> Tensor:
    """(1 or 3, H, W) floats -> (1, H, W)."""
    return pixels if len(pixels) == 1 else (pixels * pixels.new_tensor(_LUMA)[:, None, None]).sum(0, keepdim=True)


@functools.cache
def _low_pass(device: torch.device) -> Tensor:
    """Over the half spectrum: a Gaussian that halves a wave of four cycles an image."""
    down, across = torch.fft.fftfreq(_PADDED, device=device), torch.fft.rfftfreq(_PADDED, device=device)
    return 0.5 ** ((down[:, None] ** 2 + across**2) * (SIDE / 4) ** 2)


@functools.cache
def _gabors(scale: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each orientation of a scale, a square of the spectrum around its peak: flat indices, and the gains there.

    Moving that square to the origin leaves the response's magnitude alone, and makes the inverse FFT small.
    """
    count, peak, side = ORIENTATIONS[scale], 0.3 / 1.85**scale, _PADDED // _SUBSAMPLING[scale]
    angles = torch.arange(count, device=device)[:, None, None] * math.pi / count
    offsets = torch.arange(side, device=device) - side // 2
    fy = (angles.sin() * peak * _PADDED).round() + offsets[:, None]
    fx = (angles.cos() * peak * _PADDED).round() + offsets
    turn = (torch.atan2(fy, fx) - angles + math.pi) % (2 * math.pi) - math.pi
    gains = torch.exp(-3.5 * (fy.hypot(fx) / _PADDED / peak - 1) ** 2 - 2 * math.pi * (count / 8 * turn) ** 2)
    return (fy % _PADDED * _PADDED + fx % _PADDED).long(), gains / _SUBSAMPLING[scale] ** 2


def gist(image: Tensor) -> tuple[Tensor, Tensor]:
    """The (320,) grey and (960,) colour descriptors of a (3, H, W) image. The latter is one for each channel."""
    pixels = resized_pixels(without_repeated_channels(image), (SIDE, SIDE))
    channels = pixels if len(pixels) == 1 else torch.cat([to_grey(pixels), pixels])

    def blur(maps: Tensor) -> Tensor:
        return torch.fft.irfft2(torch.fft.rfft2(maps) * _low_pass(image.device))

    # Remove slow changes of the log intensity, then divide by the local contrast.
    maps = F.pad(channels.log1p(), (MARGIN,) * 4, mode="reflect")
    maps = maps - blur(maps)
    maps = maps / (_LEAST_CONTRAST + blur(maps.square()).abs().sqrt())
    spectrum = torch.fft.fft2(maps).flatten(1)
    pooled = []
    for scale, step in enumerate(_SUBSAMPLING):
        frequencies, gains = _gabors(scale, image.device)
        band = spectrum.gather(1, frequencies.flatten().expand(len(maps), -1)).view(-1, *gains.shape) * gains
        inner = slice(MARGIN // step, -MARGIN // step)
        waves = torch.fft.ifft2(band)[..., inner, inner]
        energy = (waves.real.square() + waves.imag.square()).sqrt()
        # Votes are shared between neighbouring cells, so that a small shift makes a small change.
        pooled.append(F.interpolate(energy, (GRID, GRID), mode="bilinear", antialias=True).flatten(1))
    descriptors = torch.cat(pooled, 1).expand(4, -1)
    return descriptors[0], descriptors[1:].flatten()
