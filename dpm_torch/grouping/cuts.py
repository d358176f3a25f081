"""Many parametric minimum cuts, and many searches for connected pieces, on one graph at once."""

import numpy as np
import scipy  # which loads its subpackages when they are first used
import torch
from torch import Tensor

_UNITS = 1000  # capacities are whole numbers of thousandths


def parametric_cuts(pairs: Tensor, weights: Tensor, gains: Tensor, slopes: Tensor, lambdas: Tensor) -> Tensor:
    """For P problems on S nodes, the index of the first of the rising `lambdas` at which each node is foreground.

    A foreground maximises the sum of its nodes' `gains + lambda * slopes`, less the (E,) `weights` of the (2, E)
    `pairs` that it cuts; of equal ones it is the smallest. `gains` (P, S) are infinite for seeds. `slopes` (S,) are
    positive, so the foregrounds nest, and each cut halves every node's range. There must be 2^n - 1 lambdas. A
    foreground seed gets -1, and a node that never joins gets their number.
    """
    shape, free = gains.shape, gains.isfinite()
    firsts = torch.where(free, 0, torch.where(gains > 0, -1, len(lambdas))).flatten()
    problems, edges = free[:, pairs].any(1).nonzero().unbind(1)
    ends, weights = pairs[:, edges] + problems * len(slopes), weights[edges]
    slopes, free, gains = slopes.expand_as(free)[free], free.flatten(), gains.flatten().clone()
    numbers = free.cumsum(0) - 1
    step = (len(lambdas) + 1) // 2
    while step:
        # A neighbour in another range is settled as far as this node is concerned, and only pulls it to its side.
        pulls = (firsts[ends[0]] - firsts[ends[1]]).sign()
        gains.index_add_(0, ends.flatten(), torch.cat([pulls * weights, -pulls * weights]))
        ends, weights = ends[:, pulls == 0], weights[pulls == 0]
        inner = free[ends[0]]
        wanted = gains[free] + slopes * lambdas[firsts[free] + step - 1]
        firsts[free] += step * ~_foreground(numbers[ends[:, inner]], weights[inner], wanted)
        step //= 2
    return firsts.view(shape)


def _foreground(ends: Tensor, weights: Tensor, gains: Tensor) -> Tensor:
    count = len(gains)
    nodes, source, sink = torch.arange(count), count, count + 1
    tails = torch.cat([*ends, torch.where(gains > 0, source, nodes)]).int().numpy()
    heads = torch.cat([*ends.flip(0), torch.where(gains > 0, nodes, sink)]).int().numpy()
    capacities = (torch.cat([weights, weights, gains.abs()]) * _UNITS).round().int().numpy()
    graph = scipy.sparse.csr_array((capacities, (tails, heads)), (count + 2, count + 2))
    spare = (graph - scipy.sparse.csgraph.maximum_flow(graph, source, sink).flow) > 0
    reached = scipy.sparse.csgraph.breadth_first_order(spare, source, return_predecessors=False)
    return torch.zeros(count + 2, dtype=torch.bool).index_fill_(0, torch.from_numpy(reached).long(), True)[:count]


def connected_pieces(pairs: Tensor, kinds: Tensor) -> Tensor:
    """Number the connected pieces of one kind in each row of (N, S) `kinds`, across all rows. Kind 0 stays 0."""
    rows, edges = ((kinds[:, pairs[0]] == kinds[:, pairs[1]]) & (kinds[:, pairs[0]] != 0)).nonzero().unbind(1)
    counted = (kinds != 0).flatten()
    numbers, count = counted.cumsum(0) - 1, int(counted.sum())
    ends = numbers[pairs[:, edges] + rows * kinds.shape[1]].numpy()
    graph = scipy.sparse.coo_array((np.ones(len(edges), bool), (ends[0], ends[1])), (count, count))
    pieces = torch.from_numpy(scipy.sparse.csgraph.connected_components(graph, directed=False)[1]).long() + 1
    return torch.zeros_like(numbers).masked_scatter_(counted, pieces).view_as(kinds)
