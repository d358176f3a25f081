"""Filters from whitened features: linear discriminant analysis (Hariharan et al. 2012; Girshick and Malik 2013).

Against a Gaussian background, the best filter for some windows is covariance^-1 (their mean - the background's). The
background is taken to be stationary, so one estimate serves windows of every size.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from dpm_torch.features.layouts import Size

_SIDE = 32  # cells read from each map
_REACH = 24  # cells further apart than this count as independent


class Background:
    """The mean cell, and the covariance of two cells at each offset, in some (h, w, C) maps."""

    def __init__(self, maps: Sequence[Tensor]) -> None:
        maps = [
            own[max(len(own) - _SIDE, 0) // 2 :, max(own.shape[1] - _SIDE, 0) // 2 :][:_SIDE, :_SIDE] for own in maps
        ]
        self.mean = torch.cat([own.flatten(0, 1) for own in maps]).float().mean(0)
        side = _SIDE + _REACH
        # One more channel, of ones, counts the pairs of cells at each offset.
        centred = [F.pad(own - self.mean, (0, 1), value=1) for own in maps]
        padded = torch.stack([F.pad(own, (0, 0, 0, side - own.shape[1], 0, side - len(own))) for own in centred], 2)
        spectra = torch.fft.rfft2(padded, dim=(0, 1))
        sums = torch.fft.irfft2(spectra.mH @ spectra, (side, side), dim=(0, 1))
        self.covariances = sums[..., :-1, :-1] / sums[..., -1:, -1:].clamp(min=1)  # negative offsets wrap around

    def covariance(self, size: Size) -> Tensor:
        """(D, D), of a window's flattened (h, w, C) features."""
        cells = torch.cartesian_prod(*(torch.arange(side, device=self.mean.device) for side in size))
        offsets = cells - cells[:, None]
        near = (offsets.abs() <= _REACH).all(2)
        blocks = self.covariances[(offsets * near[..., None]).unbind(2)] * near[..., None, None]
        return blocks.transpose(1, 2).flatten(2).flatten(0, 1)


class Whitener:
    """Makes filters for windows of one size. `ridge` is added to each feature's variance."""

    def __init__(self, background: Background, size: Size, ridge: float = 0.01) -> None:
        self.mean = background.mean.expand(*size, -1)
        covariance = background.covariance(size)
        for _ in range(32):  # an estimate from few maps need not be positive definite
            covariance.diagonal().add_(ridge)
            self.factor, failed = torch.linalg.cholesky_ex(covariance)
            if not failed:
                break
            ridge *= 2

    def filters(self, differences: Tensor) -> Tensor:
        """The filters for (n, h, w, C) differences from `mean`, scaled so that the background's scores vary by 1."""
        white = torch.linalg.solve_triangular(self.factor, differences.flatten(1).T, upper=False)
        return torch.linalg.solve_triangular(self.factor.T, F.normalize(white, dim=0), upper=True).T.reshape_as(
            differences
        )

    def detector(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """A filter and its (1,) offset, by which (n, h, w, C) windows score 1 on average, and the background -3."""
        difference = windows.mean(0, keepdim=True) - self.mean
        weights = self.filters(difference)[0]
        weights = weights * 4 / (weights * difference).sum().clamp(min=1)
        return weights, -3 - (weights * self.mean).sum()[None]
