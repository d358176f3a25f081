"""The hinge-loss optimizer over fixed latent assignments.

For each class, over its components' weights w >= lower bounds, it minimises

    1/2 sum_d regularisation[d] w[d]^2  +  sum_examples cost * max(0, max_vectors 1 - sign * w . x).

An example may hold several vectors, in any of the components. Mining leaves far fewer vectors than weights, so the
solver works on the dual, whose iterations cost a product with each component's Gram matrix and never touch the
features. It is accelerated projected gradient with restarts, and stops on the duality gap. Two devices keep that dual
a box-constrained quadratic:

- A lower bound is one more vector, along its own axis, whose multiplier has no cap.
- An offset has no regulariser, so it is pulled towards its last value instead (a proximal step), which is exact once
  it stops moving. A free offset also lets the features be centred, which removes the Gram matrix's largest eigenvalue.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_CHECK_EVERY = 20


@dataclass(frozen=True)
class Block:
    """One component's share of a class's problem: n vectors over D weights."""

    features: Tensor  # (n, D), any float type
    signs: Tensor  # (n,): +1 or -1
    examples: Tensor  # (n,): vectors of a class with the same number share one hinge
    costs: Tensor  # (n,): the weight of that hinge, the same for all its vectors
    multipliers: Tensor  # (n,): where the dual starts
    weights: Tensor  # (D,): only the offsets are read, as their start
    regularisation: Tensor  # (D,): 0 marks the offsets, whose features must sum to 1 in every vector
    lower_bounds: Tensor  # (D,): -inf where there is none


class Solution(NamedTuple):
    """One class's result. The lists follow its blocks."""

    weights: list[Tensor]
    multipliers: list[Tensor]
    margins: list[Tensor]  # sign * score of each vector
    objective: float
    hinge: float  # the second term alone
    iterations: int


class _Dual:
    """A block as the dual sees it: its vectors, then one row for each bound."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.free = block.regularisation == 0
        self.scale = torch.where(self.free, 0, block.regularisation.rsqrt())
        self.bounded = block.lower_bounds.isfinite().nonzero()[:, 0]
        self.count = count = len(block.features)

        self.rows = rows = block.weights.new_zeros(count + len(self.bounded), len(block.weights))
        rows[:count] = block.features
        self.indicators = rows[:, self.free]  # (rows, offsets)
        self.mean = rows[:count].mean(0) * ~self.free * self.free.any()
        rows[:count].sub_(self.mean).mul_(self.scale)
        length = rows[:count].norm(dim=1).mean().clamp(min=1)  # bounds as long as the vectors converge with them
        rows[torch.arange(count, len(rows), device=rows.device), self.bounded] = length
        self.signs = torch.cat([block.signs.float(), rows.new_ones(len(self.bounded))])
        self.targets = torch.cat([rows.new_ones(count), (block.lower_bounds / self.scale)[self.bounded] * length])
        reached = (block.multipliers * block.signs) @ rows[:count, self.bounded] * length
        self.start = torch.cat([block.multipliers, (self.targets[count:] - reached).clamp(min=0) / length**2])
        self.offsets = block.weights[self.free] + block.weights @ self.mean

        self.gram = _gram(rows)
        self.indicators *= self.signs[:, None]
        self.gram.mul_(self.signs).mul_(self.signs[:, None])
        # The pull on the offsets is as weak as it can be without shortening the steps.
        self.give = _largest_eigenvalue(self.gram) / count
        self.gram.addmm_(self.indicators * self.give, self.indicators.T)
        self.curvature = _largest_eigenvalue(self.gram)

    def demands(self) -> Tensor:
        """The margin that each row still needs, given the offsets."""
        return self.targets - self.indicators @ self.offsets

    def move_offsets(self, multipliers: Tensor) -> Tensor:
        """Take the proximal step. Returns its first-order effect on the objective."""
        imbalance = multipliers @ self.indicators
        self.offsets = self.offsets + self.give * imbalance
        return imbalance.abs().sum() + self.give * imbalance.square().sum()

    def primal(self, multipliers: Tensor) -> tuple[Tensor, Tensor]:
        """The weights, and the margins of the vectors."""
        scaled = torch.maximum((multipliers * self.signs) @ self.rows, self.block.lower_bounds / self.scale)
        margins = (self.signs * (self.rows @ scaled) + self.indicators @ self.offsets)[: self.count]
        weights = torch.maximum(scaled * self.scale, self.block.lower_bounds)
        weights[self.free] = self.offsets - weights @ self.mean
        return weights, margins


def _gram(rows: Tensor, tile: int = 256) -> Tensor:
    """rows @ rows.T, computing one triangle."""
    gram = rows.new_empty(len(rows), len(rows))
    for start in range(0, len(rows), tile):
        strip = rows[start:] @ rows[start : start + tile].T
        gram[start:, start : start + tile] = strip
        gram[start : start + tile, start:] = strip.T
    return gram


def _largest_eigenvalue(gram: Tensor) -> Tensor:
    """An estimate by power iteration, with room for its error."""
    vector = torch.arange(1, len(gram) + 1, device=gram.device).square().float().sin()
    for _ in range(20):
        vector = gram @ (vector / vector.norm().clamp(min=1e-20))
    return (1.1 * vector.norm()).clamp(min=1)


@torch.no_grad()
def solve(classes: Sequence[Sequence[Block]], tolerance: float = 1e-3, max_iterations: int = 5000) -> list[Solution]:
    """Solve all `classes` in one loop. Each stops, as it would alone, at a relative duality gap of `tolerance`."""
    duals = [[_Dual(block) for block in blocks] for blocks in classes]
    flat = [dual for own in duals for dual in own]
    sizes = [len(dual.signs) for dual in flat]
    device = flat[0].gram.device
    owners = torch.cat([torch.full_like(d.signs, k, dtype=torch.long) for k, own in enumerate(duals) for d in own])
    is_bound = torch.cat([torch.arange(len(dual.signs), device=device) >= dual.count for dual in flat])
    examples = torch.arange(len(owners), device=device)  # each bound is an example of its own
    examples[~is_bound] = torch.cat([dual.block.examples for dual in flat])
    kinds, groups = torch.stack([owners, is_bound.long(), examples], 1).unique(dim=0, return_inverse=True)
    costs = torch.cat([dual.block.costs for dual in flat])
    caps = costs.new_full((len(kinds),), torch.inf).scatter_(0, groups[~is_bound], costs)
    least = costs.min()
    steps = 1 / torch.stack([torch.stack([dual.curvature for dual in own]).max() for own in duals])[owners]

    def times_gram(vector: Tensor) -> Tensor:
        return torch.cat([dual.gram @ part for dual, part in zip(flat, vector.split(sizes), strict=True)])

    def per_class(values: Tensor, index: Tensor = owners) -> Tensor:
        return values.new_zeros(len(classes)).index_add_(0, index, values)

    def per_group(values: Tensor) -> Tensor:
        return torch.zeros_like(caps).index_add_(0, groups, values)

    multipliers = ahead = torch.cat([dual.start for dual in flat])
    levels = torch.zeros_like(caps)
    age = torch.zeros(len(classes), device=device)  # iterations since the class's last restart
    solutions: dict[int, Solution] = {}
    for iteration in range(_CHECK_EVERY, max_iterations + _CHECK_EVERY, _CHECK_EVERY):
        demands = torch.cat([dual.demands() for dual in flat])
        for _ in range(_CHECK_EVERY):
            wanted = torch.addcmul(ahead, steps, demands - times_gram(ahead))
            # Project each example's multipliers onto {>= 0, sum <= cost} by lowering them all by a common level. One
            # Newton step from the last level is exact as soon as the set of positive multipliers stops changing.
            active = (wanted > levels[groups]).float()
            levels = ((per_group(wanted * active) - caps) / per_group(active).clamp_(min=1)).clamp_(min=0)
            latest = (wanted - levels[groups]).clamp_(min=0)
            latest *= (caps / per_group(latest)).clamp_(max=1)[groups]
            move = latest - multipliers
            age = (age + 1) * (per_class((ahead - latest) * move) <= 0)
            multipliers, ahead = latest, torch.addcmul(latest, (age / (age + 3))[owners], move)

        product = times_gram(multipliers)
        slack = demands - product
        worst = torch.zeros_like(caps).scatter_reduce_(0, groups, slack, "amax")
        hinge = per_class(worst * torch.where(caps.isinf(), least + per_group(multipliers), caps), kinds[:, 0])
        gaps = hinge - per_class(multipliers * slack)
        parts = iter(multipliers.split(sizes))
        gaps += torch.stack(
            [sum((dual.move_offsets(next(parts)) for dual in own), gaps.new_zeros(())) for own in duals]
        )
        objectives = hinge + per_class(multipliers * product) / 2
        parts = iter(multipliers.split(sizes))
        for number, settled in enumerate((gaps <= tolerance * objectives.clamp(min=least)).tolist()):
            own_parts = [next(parts) for _ in duals[number]]
            if number not in solutions and (settled or iteration >= max_iterations):
                solutions[number] = _solution(duals[number], own_parts, iteration)
        if len(solutions) == len(classes):
            break
    return [solutions[number] for number in range(len(classes))]


def _solution(duals: list[_Dual], multipliers: list[Tensor], iterations: int) -> Solution:
    weights, margins = zip(*(dual.primal(own) for dual, own in zip(duals, multipliers, strict=True)), strict=True)
    examples, groups = torch.cat([dual.block.examples for dual in duals]).unique(return_inverse=True)
    losses = torch.cat([dual.block.costs for dual in duals]) * (1 - torch.cat(margins))
    hinge = float(losses.new_zeros(len(examples)).scatter_reduce_(0, groups, losses, "amax").sum())
    penalty = sum(float(d.block.regularisation @ w.square()) for d, w in zip(duals, weights, strict=True)) / 2
    kept = [own[: dual.count] for dual, own in zip(duals, multipliers, strict=True)]
    return Solution(list(weights), kept, list(margins), penalty + hinge, hinge, iterations)
