"""The bounded distance transform, and the part positions behind its scores.

Deformation weights are (a, b, c, d), and cost a dx^2 + b dx + c dy^2 + d dy. As in voc-release5, the displacement
is the anchor minus the placed position.
"""

import functools

import torch
from torch import Tensor
from torch.nn import functional as F

from dpm_torch.ops.tuning import Kernel

_STRIP = 100_000  # values


def axis_costs(deformations: Tensor, displacements: Tensor) -> Tensor:
    """(..., 4) weights and (..., 2, T) displacements along (y, x) -> their (..., 2, T) costs."""
    weights = deformations.unflatten(-1, (2, 2)).flip(-2)
    return (weights[..., :1] * displacements + weights[..., 1:]) * displacements


@Kernel
def _max_plus(maps: Tensor, costs: Tensor, taps: int, stride: int) -> Tensor:
    """Two unrolled 1-D passes over (B, H, W, F) responses, with (2, taps, F) costs. No tap leaves the maps."""
    rows, columns = ((side - taps) // stride * stride + 1 for side in maps.shape[1:3])
    down = (maps[:, t : t + rows : stride] - costs[0, t] for t in range(taps))
    maps = functools.reduce(torch.maximum, down).to(costs.dtype)
    return functools.reduce(torch.maximum, (maps[:, :, t : t + columns : stride] - costs[1, t] for t in range(taps)))


def inner_distance_transform(
    responses: Tensor, deformations: Tensor, radius: int, stride: int, phases: Tensor | None, compiled: bool
) -> Tensor:
    """`distance_transform` of (B, H, W, F) responses, in their own type, at anchors from `radius` cells within them.

    Padding would make the compiled loops three times as slow, and the scorer's maps have their own.
    """
    # All maps read the same taps; a map's phase only shifts its costs along them.
    displacements = radius - torch.arange(2 * radius + stride, device=responses.device)
    if phases is not None:
        displacements = displacements + phases[..., None]
    costs = axis_costs(deformations.float(), displacements).masked_fill(displacements.abs() > radius, torch.inf)
    costs = costs.permute(1, 2, 0).contiguous().to(responses.dtype)
    taps, height = 2 * radius + stride, responses.shape[1]
    # Eager ops each pass over all of their input, so on a CPU they take strips that stay in its cache.
    rows = max(_STRIP // max(responses[:, :1].numel(), 1), 4) * stride if responses.is_cpu and not compiled else height
    strips = [responses[:, top : top + rows + taps - stride] for top in range(0, max(height - taps + 1, 1), rows)]
    moved = [_max_plus[compiled](strip, costs, taps, stride) for strip in strips]
    return moved[0] if len(moved) == 1 else torch.cat(moved, 1)


def distance_transform(
    responses: Tensor,
    deformations: Tensor,
    radius: int = 4,
    *,
    stride: int = 1,
    phases: Tensor | None = None,
    compiled: bool = False,
) -> Tensor:
    """For each anchor, the best response within `radius` cells along each axis, less the cost of moving there.

    `responses` is (B, F, H, W), fastest when channels-last, and `deformations` is (F, 4). Positions off the map are
    not candidates. Output cell (i, j) of map f is anchored at (i, j) * stride + phases[f], where `phases` is (F, 2)
    in 0..stride-1 and zero by default. The result is (B, F, ceil(H / stride), ceil(W / stride)) float32, and is
    differentiable in both inputs.

    >>> responses = torch.tensor([[[[0.0, 5.0, 0.0, 0.0]]]])
    >>> distance_transform(responses, torch.tensor([[1.0, 0.0, 1.0, 0.0]]))
    tensor([[[[4., 5., 4., 1.]]]])
    """
    if responses.ndim != 4 or deformations.shape != (responses.shape[1], 4):
        raise ValueError(
            "expected responses of shape (B, F, H, W) and deformations of shape (F, 4), "
            f"not {tuple(responses.shape)} and {tuple(deformations.shape)}"
        )
    if radius < 0 or stride < 1:
        raise ValueError(f"radius must be at least 0 and stride at least 1, not {radius} and {stride}")
    margins = (0, 0, *(radius, radius + stride - 1) * 2)
    padded = F.pad(responses.permute(0, 2, 3, 1).float(), margins, value=-torch.inf)
    return inner_distance_transform(padded, deformations, radius, stride, phases, compiled).permute(0, 3, 1, 2)


def best_displacements(
    responses: Tensor, deformations: Tensor, maps: Tensor, anchors: Tensor, radius: int = 4
) -> Tensor:
    """The (..., 2) displacements (dy, dx) behind `distance_transform`'s scores, at a few anchors only.

    `responses` is (F, H, W) and `deformations` (F, 4). `maps` (...) says which map each of the (..., 2) `anchors`
    (y, x) lies on. Of equally good positions the first in reading order wins.
    """
    _, height, width = responses.shape
    moves = torch.arange(-radius, radius + 1, device=responses.device)
    positions = anchors[..., None] + moves  # (..., 2, T)
    ys, xs = positions[..., 0, :].clamp(0, height - 1), positions[..., 1, :].clamp(0, width - 1)
    off_map = torch.stack([ys, xs], -2) != positions
    costs = axis_costs(deformations[maps], -moves).masked_fill(off_map, torch.inf)
    window = responses[maps[..., None, None], ys[..., :, None], xs[..., None, :]]
    best = (window - costs[..., 0, :, None] - costs[..., 1, None, :]).flatten(-2).argmax(-1)
    return radius - torch.stack([best // len(moves), best % len(moves)], -1)


def deformation_features(displacements: Tensor) -> Tensor:
    """(..., 2) displacements (dy, dx) -> (..., 4) features, whose product with the weights is minus the cost."""
    dy, dx = displacements.float().unbind(-1)
    return -torch.stack([dx * dx, dx, dy * dy, dy], -1)
