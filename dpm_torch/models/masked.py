"""Monroy and Ommer's classifier: filters that see only the cells of prototypical shapes (their sections 2 and 4.1).

Their kernel (2) has an explicit feature map. For each of a filter's nu prototypes m_i, take the features of that
prototype's cells, times a(m, m_i) / sqrt(nu). Stacking these for the root and the parts, and then the parts'
displacements, gives kernel (14). So the classifier is linear, and the DPM's solver trains it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dpm_torch.models.component import Component
from dpm_torch.models.windows import Windows

KERNELS = "norm", "squared_norm", "dot_product"

_BAGS_AT_ONCE = 64


class MaskedFilters(nn.Module):
    """The shape classifier of one component, whose M cells are those of its root and then of each part, row by row.

    Args:
        prototypes: (nu, M) bool, each within one filter.
        cell_filters: (M,): each cell's filter.
        weights: For each prototype the C weights of each of its cells; then the component's deformations and offsets.
        kernel: `norm` is equation 3, and `squared_norm` squares its distance. `dot_product` is equation 15, for which
            every cell is a prototype of its own.
    """

    prototypes: Tensor
    cell_filters: Tensor
    weights: Tensor

    def __init__(
        self, prototypes: Tensor, cell_filters: Tensor, weights: Tensor, *, channels: int, kernel: str, beta: float
    ) -> None:
        super().__init__()
        if kernel not in KERNELS or prototypes.shape[1:] != cell_filters.shape:
            raise ValueError(f"the kernel must be one of {KERNELS}, and a prototype needs a value for each cell")
        self.channels, self.kernel, self.beta = channels, kernel, beta
        self.register_buffer("prototypes", prototypes.bool())
        self.register_buffer("cell_filters", cell_filters)
        self.register_buffer("weights", weights.float())

    def settings(self) -> dict[str, Any]:
        """The constructor's keyword-only arguments."""
        return {name: getattr(self, name) for name in ("channels", "kernel", "beta")}

    def coefficients(self, masks: Tensor) -> Tensor:
        """The (..., nu) values of a(m, m_i) / sqrt(nu) for (..., M) masks."""
        prototypes = self.prototypes.float()
        if self.kernel == "dot_product":
            return masks.float() @ prototypes.T
        filters = self.cell_filters[prototypes.argmax(1)]
        own_cells = (filters[:, None] == self.cell_filters).float()
        differing = masks.float() @ (own_cells - 2 * prototypes).T + prototypes.sum(1)
        return similarity(differing, prototypes.sum(1), self.kernel, self.beta) * filters.bincount()[filters].rsqrt()

    def features(self, plain: Tensor, masks: Tensor) -> Tensor:
        """The feature map of n windows, from their DPM's (n, D) features and their (n, M) masks."""
        owners, cells, tail = self._split(plain)
        return torch.cat([(cells * self.coefficients(masks)[:, owners, None]).flatten(1), tail], 1)

    def best_members(self, plain: Tensor, covers: Tensor) -> tuple[Tensor, Tensor]:
        """Equation 10: each of n bags' best score, and the (n, G) groups whose union has it. See `cell_covers`."""
        subsets, best = power_set(covers.shape[1], covers.device), []
        for some, own in zip(plain.split(_BAGS_AT_ONCE), covers.split(_BAGS_AT_ONCE), strict=True):
            owners, cells, tail = self._split(some)
            filters, rest = self.weights.split([len(self.weights) - tail.shape[1], tail.shape[1]])
            responses = (cells * filters.view(-1, self.channels)).sum(2)
            responses = responses.new_zeros(len(some), len(self.prototypes)).index_add_(1, owners, responses)
            scores = (self.coefficients(cell_masks(subsets, own)) * responses[:, None]).sum(2) + (tail @ rest)[:, None]
            best.append(scores.masked_fill(~is_member(subsets, own), -torch.inf).max(1))
        scores, members = map(torch.cat, zip(*best, strict=True))
        return scores, subsets[members]

    def _split(self, plain: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For the s cells of all prototypes: whose each is, and its (n, s, C) features. Then the features' tail."""
        owners, cells = self.prototypes.nonzero().unbind(1)
        end = len(self.cell_filters) * self.channels
        tail = plain[:, end : end + len(self.weights) - len(cells) * self.channels]
        return owners, plain[:, :end].float().unflatten(1, (-1, self.channels)).index_select(1, cells), tail.float()


def similarity(differing: Tensor, sizes: Tensor, kernel: str, beta: float) -> Tensor:
    """Equation 3, from how many cells differ from a prototype and how many it has."""
    return (-beta * (differing.sqrt() if kernel == "norm" else differing) / sizes).exp()


def power_set(count: int, device: torch.device) -> Tensor:
    """The (2^count - 1, count) subsets that are not empty."""
    return torch.arange(1, 2**count, device=device)[:, None] >> torch.arange(count, device=device) & 1 == 1


def cell_masks(subsets: Tensor, covers: Tensor) -> Tensor:
    """The (n, B, M) masks of (B, G) or (n, B, G) subsets of groups: the cells that they cover by half or more."""
    return subsets.float() @ covers >= 0.5


def is_member(subsets: Tensor, covers: Tensor) -> Tensor:
    """Which (n, B) subsets are in each bag (equation 7): those of groups that the window has."""
    return (covers.sum(2) == 0).float() @ subsets.float().T == 0


def cell_filters(component: Component) -> Tensor:
    sizes = [component.root[..., 0].numel(), *(part[..., 0].numel() for part in component.parts)]
    return torch.repeat_interleave(torch.tensor(sizes, device=component.root.device))


def cell_covers(component: Component, windows: Windows, read: Callable[[Tensor, Tensor], Tensor], count: int) -> Tensor:
    """The (n, count, M) share of each cell that each group covers, mirrored for a twin as its features are.

    `read(ys, xs)` gives the group, from 1, at each window's (n, ...) pixel positions. A window without any group has
    one that covers all of it.
    """
    covers, shapes = [], (component.root.shape[:2], component.parts.shape[1:3])
    for boxes, shape in zip(windows.filter_boxes.tensor_split([1], 1), shapes, strict=True):
        numbers = read(*lattice(boxes, windows.twins[:, None], (2 * shape[0], 2 * shape[1])))
        shares = numbers[:, None] == torch.arange(1, count + 1, device=numbers.device)[:, None, None, None]
        covers.append(shares.unflatten(4, (-1, 2)).unflatten(3, (-1, 2)).sum((4, 6)).flatten(2) / 4)
    joined = torch.cat(covers, 2)
    joined[joined.sum((1, 2)) == 0, 0] = 1
    return joined


def lattice(boxes: Tensor, mirrored: Tensor, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The (..., h, w) ys and xs of the centres of a grid on (..., 4) boxes, from the right where `mirrored`."""
    down, across = ((torch.arange(count, device=boxes.device) + 0.5) / count for count in shape)
    ys = torch.lerp(boxes[..., 1:2], boxes[..., 3:], down)
    xs = torch.lerp(boxes[..., :1], boxes[..., 2:3], torch.where(mirrored[..., None], 1 - across, across))
    return ys[..., None].expand(*ys.shape, shape[1]), xs[..., None, :].expand(*ys.shape, shape[1])
