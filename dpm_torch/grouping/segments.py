"""Figure-ground segments by constrained parametric min-cuts (CPMC; Carreira and Sminchisescu 2010), on superpixels."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dpm_torch.cache import Cache, Entry, digest
from dpm_torch.grouping.cuts import connected_pieces, parametric_cuts
from dpm_torch.grouping.superpixels import Superpixels, superpixels

COUNT = 200

_FORMAT = 1  # raise it whenever the same photo would give other segments
_LOCAL_SEEDS = (6, 0.3), (10, 0.15)  # further grids, each with the distance at which its seeds' background begins
_LAMBDAS = torch.linspace(-0.12, 0.16, 7)
_COLOUR_WEIGHT, _SHARPNESS = 0.08, 3.0
_MIN_AREA = 0.001  # of the photo
_RANKED = 1000  # the segments with the best cut ratios
_SAME = 0.95  # IoU


class Segments(NamedTuple):
    """A photo's T segments, best first, as sets of its S superpixels."""

    labels: Tensor  # (h, w): the superpixels, over the whole photo at a low resolution
    pairs: Tensor  # (2, E): those that touch
    members: Tensor  # (T, S) bool

    def boxes(self, size: tuple[int, int]) -> Tensor:
        """The (T, 4) tight boxes, in a photo of `size`."""
        sides = []
        for lines, length in (self.labels.T, size[1]), (self.labels, size[0]):
            crossed = torch.zeros(len(lines), self.members.shape[1]).scatter_(1, lines, 1)
            hits = (self.members.float() @ crossed.T > 0).byte()
            sides.append(torch.stack([hits.argmax(1), len(lines) - hits.flip(1).argmax(1)], 1) * length / len(lines))
        return torch.stack(sides, 2).flatten(1)


@torch.no_grad()
def segment(image: Tensor) -> Segments:
    """Up to 200 segments of a (3, H, W) photo. Nothing here is learned."""
    graph = superpixels(image)
    weights = graph.lengths * ((-_SHARPNESS * graph.contrasts).exp() + 0.005)
    weights, sizes = weights / weights.mean(), graph.areas / graph.areas.mean()
    firsts = parametric_cuts(graph.pairs, weights, sizes * _seeded_gains(graph), sizes, _LAMBDAS)
    foregrounds = _distinct((firsts[:, None] <= torch.arange(len(_LAMBDAS))[:, None]).flatten(0, 1))
    pieces = connected_pieces(graph.pairs, foregrounds)
    members = torch.zeros(int(pieces.max()) + 1, len(sizes), dtype=torch.bool).scatter_(0, pieces, True)[1:]
    members = _distinct(members[members.float() @ graph.areas >= _MIN_AREA * graph.areas.sum()])
    return Segments(graph.labels, graph.pairs, members[_diverse_ranking(members, graph, weights)])


def _seeded_gains(graph: Superpixels) -> Tensor:
    """The (P, S) colour terms of all problems, which are infinite at the seeds."""

    def grid(count: int, inset: float) -> Tensor:
        steps = (torch.arange(count) + inset) / (count + 2 * inset - 1)
        rows, columns = ((steps * side).long() for side in graph.labels.shape)
        return graph.labels[rows][:, columns].flatten()

    labels = graph.labels
    top, bottom, left, right = (
        line.bincount(minlength=len(graph.areas)) > 0 for line in (labels[0], labels[-1], labels[:, 0], labels[:, -1])
    )
    frames = torch.stack([top | bottom | left | right, top | left | right, left | right, top | bottom])
    distances = torch.cdist(graph.centres, graph.centres)
    distances.fill_diagonal_(0)
    # Each seed of the main grid meets two of the four frames.
    away = distances[grid(5, 1).repeat_interleave(2)]
    framed = frames[torch.arange(len(away)) % 4]
    tiers = [(away / 0.6, framed, framed)]
    for count, reach in _LOCAL_SEEDS:
        away = distances[grid(count, 0.5)] / reach
        tiers.append((away, away > 1, (away > 1) & (away < 1.3)))
    away, background, surround = map(torch.cat, zip(*tiers, strict=True))
    seeds = away <= torch.where(torch.arange(len(away)) % 3 == 0, 0.25, 0)[:, None]  # every third is a disc

    figure, ground = (F.normalize(own.float() @ graph.histograms, p=1) + 0.003 for own in (seeds, surround))
    gains = _COLOUR_WEIGHT * ((figure @ graph.histograms.T) / (ground @ graph.histograms.T)).log()
    return gains.masked_fill(background, -torch.inf).masked_fill(seeds, torch.inf)


def _distinct(rows: Tensor) -> Tensor:
    keys = {key.tobytes(): index for index, key in enumerate(np.packbits(rows.numpy(), axis=1))}
    return rows[list(keys.values())]


def _diverse_ranking(members: Tensor, graph: Superpixels, weights: Tensor) -> list[int]:
    """Prefer large segments with strong outlines, and mark each down by its overlap with those ranked before it."""
    outlines = (members[:, graph.pairs[0]] != members[:, graph.pairs[1]]).float()
    ratios = (outlines @ weights + 1e-6) / (outlines @ graph.lengths + 1e-6)
    best = ratios.argsort(stable=True)[:_RANKED]
    chosen = members[best].float()
    areas, shared = chosen @ graph.areas, chosen * graph.areas @ chosen.T
    overlaps = shared / (areas[:, None] + areas - shared)
    penalties = (4 * overlaps.square()).masked_fill(overlaps > _SAME, torch.inf).numpy()
    qualities, marks = (0.3 * areas.log() - ratios[best].log()).numpy(), np.zeros(len(best))
    order: list[int] = []
    while len(order) < COUNT and np.isfinite(marks).any():
        order.append(int((qualities - marks).argmax()))
        marks = np.maximum(marks, penalties[order[-1]])
    return best[order].tolist()


def cached_segment(cache: Cache, image: Tensor) -> Segments:
    """`segment`, remembered on disk by the photo's pixels. An entry takes about 25 kB."""

    def compute() -> Entry:
        labels, pairs, members = segment(image)
        return {"labels": labels.short(), "pairs": pairs.short(), "members": members}

    entry = cache.get("segments", digest(_FORMAT, image), compute)
    return Segments(entry["labels"].long(), entry["pairs"].long(), entry["members"])
