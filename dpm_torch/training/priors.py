"""What the regulariser believes about a component's weights before it sees any example."""

import functools

import torch
from torch import Tensor

from dpm_torch.models.component import Component, WeightVector

MIN_QUADRATIC_COST = 0.001  # as in voc-release5


class Prior:
    """A regulariser and bounds, in the diagonal form that the solver takes.

    With `smoothing` s, a filter w costs 1/2 w' K^-1 w in each channel, where two cells a distance d apart have the
    covariance K = (1 - s) [d = 0] + s exp(-d^2 / 2). Neighbouring cells then share what few examples teach them. That
    is a plain SVM in v = K^-1/2 w on the features K^1/2 x, and `smooth` both makes those features and turns v into w.
    """

    def __init__(self, component: Component, deformation_regularisation: float, smoothing: float) -> None:
        def filled(*values: float) -> WeightVector:
            blocks = zip(component.weights(), values, strict=True)
            return WeightVector(*(torch.full_like(block, value) for block, value in blocks))

        bounds = filled(*[-torch.inf] * 4)
        bounds.deformations[:, ::2] = MIN_QUADRATIC_COST
        self.lower_bounds = bounds.flat()
        self.regularisation = filled(1, 1, deformation_regularisation, 0).flat()
        self.shapes, self.smoothing = [block.shape for block in bounds], smoothing

    def smooth(self, vectors: Tensor) -> Tensor:
        """Multiply the filters in (n, D) vectors by K^1/2."""
        if not self.smoothing:
            return vectors
        blocks = list(vectors.split([shape.numel() for shape in self.shapes], 1))
        for i, (*_, height, width, channels) in enumerate(self.shapes[:2]):
            root = _covariance_root(height, width, self.smoothing, vectors.device)
            blocks[i] = (root @ blocks[i].reshape(-1, height * width, channels)).view_as(blocks[i])
        return torch.cat(blocks, 1)


@functools.cache
def _covariance_root(height: int, width: int, smoothing: float, device: torch.device) -> Tensor:
    cells = torch.cartesian_prod(torch.arange(height), torch.arange(width)).double()
    covariance = (1 - smoothing) * torch.eye(len(cells)) + smoothing * torch.exp(-(torch.cdist(cells, cells) ** 2) / 2)
    values, vectors = torch.linalg.eigh(covariance)
    return (vectors * values.clamp(min=0).sqrt() @ vectors.T).float().to(device)
