"""How much each window looks like a whole object, of any class. Nothing here is learned."""

import itertools

import torch
from kornia.color import rgb_to_lab
from kornia.filters import sobel
from torch import Tensor
from torch.nn import functional as F

THUMBNAIL = 96, 96

_EDGE_WEIGHT = 0.4  # against the barrier distance
_RING = 0.2  # of a window's side: the width of its surround


def barrier_distance(maps: Tensor, sweeps: int = 2) -> Tensor:
    """For each pixel of (..., H, W) maps, the least range of values on a path from the border (Zhang et al. 2015).

    It is low on the background, which mostly reaches the border through even colour. Each sweep extends the paths in
    all four directions, so the result is an upper bound.
    """
    state = torch.stack([torch.zeros_like(maps), maps, maps])  # each pixel's best path: its range, least and greatest
    state[0, ..., 1:-1, 1:-1] = torch.inf
    for _, (paths, values), step in itertools.product(range(sweeps), ((state, maps), (state.mT, maps.mT)), (1, -1)):
        for y in range(1, values.shape[-2] - 1)[::step]:
            least = torch.minimum(paths[1, ..., y - step, :], values[..., y, :])
            greatest = torch.maximum(paths[2, ..., y - step, :], values[..., y, :])
            longer = torch.stack([greatest - least, least, greatest])
            paths[..., y, :] = torch.where(longer[0] < paths[0, ..., y, :], longer, paths[..., y, :])
    return state[0]


def objectness(thumbnails: Tensor, spans: Tensor) -> Tensor:
    """A log prior (B, n * n) for the windows that pair (n, 2) spans, given in fractions, in (B, 3, 96, 96) RGB in 0..1.

    A window scores for holding much of the barrier distance and of the edges in little area, and for standing out from
    its surround.
    """
    lab = rgb_to_lab(thumbnails)
    barrier = _scaled(barrier_distance(F.avg_pool2d(lab, 2)).sum(1))
    edges = _scaled(F.avg_pool2d(sobel(lab).square().sum(1, keepdim=True).sqrt(), 2)[:, 0])

    def mass(maps: Tensor, spans: Tensor) -> Tensor:
        """The maps' sums over the windows, in units of the whole area."""
        cuts = torch.linspace(0, 1, maps.shape[-1] + 1, device=maps.device)
        shares = (torch.minimum(spans[:, 1:], cuts[1:]) - torch.maximum(spans[:, :1], cuts[:-1])).clamp(min=0)
        return (shares @ maps @ shares.T).flatten(1)

    def compactness(maps: Tensor, exponent: float) -> Tensor:
        return (mass(maps, spans) / maps.mean((1, 2))[:, None]).clamp(min=1e-6).log() - exponent * areas.log()

    grown = (spans + spans.diff() * spans.new_tensor([-_RING, _RING])).clamp(0, 1)
    areas, grown_areas = (mass(torch.ones_like(barrier[:1]), own) for own in (spans, grown))
    inside, unseen = mass(barrier, spans), 0.05 * areas  # some surround is taken to be average, lest there be none
    around = mass(barrier, grown) - inside + unseen * barrier.mean((1, 2))[:, None]
    contrast = inside / areas - around / (grown_areas - areas + unseen)
    return (1 - _EDGE_WEIGHT) * compactness(barrier**2, 0.5) + _EDGE_WEIGHT * compactness(edges**2, 0.6) + contrast


def _scaled(maps: Tensor) -> Tensor:
    """To 0..1, with the top 5% saturated. A blank map becomes uniform."""
    maps = maps + 1e-3
    return (maps / maps.flatten(1).quantile(0.95, dim=1)[:, None, None]).clamp(max=1)
