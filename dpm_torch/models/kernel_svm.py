"""One-vs-all kernel SVMs over a descriptor of the whole image: the scene baselines."""

import torch
from torch import Tensor, nn


def kernel_matrix(a: Tensor, b: Tensor, gamma: float | None) -> Tensor:
    """(n, D) and (m, D) -> (n, m): exp(-gamma |a - b|^2), or the histogram intersection if `gamma` is None."""
    if gamma is not None:
        return torch.exp(-gamma * torch.cdist(a, b).square())
    # In blocks that stay in a CPU's cache this is three times as fast as `cdist`. Of a square only half is computed.
    rows, columns, matrix = *((8, 12) if a.is_cpu else (64, 512)), a.new_zeros(len(a), len(b))
    for top in range(0, len(a), rows):
        some, first = a[top : top + rows, None], top * (a is b)
        matrix[top : top + rows, first:] = torch.cat([some.minimum(own).sum(2) for own in b[first:].split(columns)], 1)
    return matrix.triu() + matrix.triu(1).T if a is b else matrix


class KernelSVM(nn.Module):
    """K classifiers that share their (S, D) support vectors, with (S, K) coefficients and (K,) offsets.

    Descriptors are multiplied by the (D,) `scales` first; the support vectors already are.
    """

    scales: Tensor
    vectors: Tensor
    coefficients: Tensor
    offsets: Tensor

    def __init__(
        self, scales: Tensor, vectors: Tensor, coefficients: Tensor, offsets: Tensor, gamma: float | None
    ) -> None:
        super().__init__()
        if vectors.ndim != 2 or coefficients.shape != (len(vectors), len(offsets)):
            raise ValueError("a kernel SVM needs one coefficient for each support vector and class")
        self.register_buffer("scales", scales)
        self.register_buffer("vectors", vectors)
        self.register_buffer("coefficients", coefficients)
        self.register_buffer("offsets", offsets)
        self.gamma = gamma

    def forward(self, descriptors: Tensor) -> Tensor:
        """(n, D) -> (n, K) scores."""
        return kernel_matrix(descriptors * self.scales, self.vectors, self.gamma) @ self.coefficients + self.offsets
