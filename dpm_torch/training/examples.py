"""The example cache: the feature vectors that each component is currently trained on, in half precision."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from dpm_torch.models.component import Component
from dpm_torch.rows import Rows
from dpm_torch.training.priors import Prior
from dpm_torch.training.settings import SVMSettings
from dpm_torch.training.solver import Block, Solution, solve

_FEW = 500  # negatives. However large its capacity, a cache grows from this many, in step with its support vectors.


@dataclass(frozen=True)
class Vectors(Rows):
    """n placements of one component."""

    features: Tensor  # (n, D)
    examples: Tensor  # (n,): -1 - its number for a positive, and the window's number for a negative
    keys: Tensor  # (n,): equal for equal placements
    scores: Tensor  # (n,): when they were found
    multipliers: Tensor  # (n,): from the last solution


class ClassExamples:
    """One class's cache, by component. It keeps `cache_size` negatives at most, and takes up to as many new ones."""

    def __init__(self, components: dict[int, Component], settings: SVMSettings) -> None:
        self.components, self.capacity = components, settings.cache_size
        self.costs = settings.cost * settings.positive_weight, settings.cost
        self.priors = {
            i: Prior(c, settings.deformation_regularisation, settings.smoothing) for i, c in components.items()
        }
        self.solved = {i: component.weights().flat().detach() for i, component in components.items()}
        self.room = max(self.capacity // (2 * len(components)), 1)  # for a component's new negatives
        self.pieces: dict[int, list[Vectors]] = {}
        self.mined: dict[int, list[Vectors]] = {}  # since the last solution
        self.floors: dict[int, float] = {}  # what a negative must score to be worth adding to those
        self.retired: dict[int, tuple[int, float]] = {}  # the key and the multiplier of last round's positives
        self.support_vectors = 0
        self.objective = self.hinge = 0.0

    @property
    def is_full(self) -> bool:
        counts = [sum(map(len, pieces)) for pieces in self.mined.values()]
        return max(counts, default=0) >= self.room or sum(counts) >= max(self.support_vectors, _FEW)

    def count(self, sign: int) -> int:
        """How many positive (+1) or negative (-1) vectors there are."""
        return sum(int((_signs(piece) == sign).sum()) for pieces in self.pieces.values() for piece in pieces)

    def add_negatives(self, component: int, vectors: Vectors) -> None:
        """Past a component's room, only the hardest stay, and the bar rises for more."""
        pieces = self.mined.setdefault(component, [])
        pieces.append(self.stored(component, vectors))
        if sum(map(len, pieces)) > 1.3 * self.room:
            pieces[:] = [self._hardest(pieces)]
            self.floors[component] = float(pieces[0].scores.min()) - 1e-6

    def hand_over(self) -> dict[int, list[Vectors]]:
        """Give up the new negatives, for `take_over`."""
        mined, self.mined, self.floors = self.mined, {}, {}
        return mined

    def take_over(self, shares: Sequence[dict[int, list[Vectors]]]) -> None:
        """Keep the hardest of all processes' new negatives. The result does not depend on which of them found what."""
        for component in self.components:
            if pieces := [piece for share in shares for piece in share.get(component, ())]:
                self.mined[component] = [self._hardest(pieces)]

    def _hardest(self, pieces: Sequence[Vectors]) -> Vectors:
        vectors = Vectors.joined(pieces)
        order = vectors.keys.argsort()  # which settles ties
        best = vectors.scores[order].argsort(descending=True, stable=True)[: self.room]
        return vectors[order[best.sort().values]]

    def add_positives(self, shares: Sequence[dict[int, list[Vectors]]]) -> int:
        """Add `stored` vectors, which inherit last round's multipliers as a warm start. Returns how many moved."""
        moved = 0
        for component in self.components:
            if pieces := [piece for share in shares for piece in share.get(component, ())]:
                new = Vectors.joined(pieces)
                new = new[new.examples.argsort(descending=True)]
                keys = new.keys.tolist()
                old = [self.retired.get(own, (key, 0.0)) for own, key in zip(new.examples.tolist(), keys, strict=True)]
                new.multipliers.copy_(torch.tensor([multiplier for _, multiplier in old]))
                moved += sum(key != before for key, (before, _) in zip(keys, old, strict=True))
                self.pieces.setdefault(component, []).append(new)
        return moved

    def retire_positives(self) -> None:
        """End a round. The next one relabels them, so their features can go."""
        self.retired = {}
        for pieces in self.pieces.values():
            for i, piece in enumerate(pieces):
                old = piece.examples < 0
                examples, *rest = (own[old].tolist() for own in (piece.examples, piece.keys, piece.multipliers))
                self.retired |= dict(zip(examples, zip(*rest, strict=True), strict=True))
                pieces[i] = piece[~old]

    def state(self) -> dict[str, Tensor]:
        """All that `restore` needs, between two rounds."""
        state = {f"solved.{index}": weights for index, weights in self.solved.items()}
        for index, pieces in self.pieces.items():
            state |= {f"{name}.{index}": column for name, column in vars(Vectors.joined(pieces)).items()}
        return state | {
            "retired": torch.tensor([(example, key) for example, (key, _) in self.retired.items()], dtype=torch.long),
            "inherited": torch.tensor([multiplier for _, multiplier in self.retired.values()]),
            "figures": torch.tensor([self.support_vectors, self.objective, self.hinge], dtype=torch.double),
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        for index in self.components:
            self.solved[index] = state[f"solved.{index}"].clone()
            if f"features.{index}" in state:
                self.pieces[index] = [Vectors(*(state[f"{own.name}.{index}"].clone() for own in fields(Vectors)))]
        rows = zip(state["retired"].tolist(), state["inherited"].tolist(), strict=True)
        self.retired = {example: (key, multiplier) for (example, key), multiplier in rows}
        count, self.objective, self.hinge = state["figures"].tolist()
        self.support_vectors = int(count)

    def stored(self, component: int, vectors: Vectors) -> Vectors:
        """Vectors in the form that the cache holds."""
        return replace(vectors, features=self.priors[component].smooth(vectors.features).half())

    def blocks(self) -> dict[int, Block]:
        """The solver's view of each component that has vectors, without repeats."""
        for index, pieces in self.hand_over().items():
            self.pieces.setdefault(index, []).extend(pieces)
        blocks = {}
        for index, pieces in sorted(self.pieces.items()):
            # Duplicates go before the features are joined, so that those are copied only once.
            keys = torch.cat([piece.keys for piece in pieces])
            ordered, order = keys.sort(stable=True)
            fresh = torch.ones_like(keys, dtype=torch.bool)
            fresh[order[1:]] = ordered[1:] != ordered[:-1]
            masks = fresh.split([len(piece) for piece in pieces])
            vectors = Vectors.joined([p if mask.all() else p[mask] for p, mask in zip(pieces, masks, strict=True)])
            pieces[:] = [vectors]
            if len(vectors):
                costs, prior = torch.where(vectors.examples < 0, *self.costs), self.priors[index]
                known = vectors.features, _signs(vectors), vectors.examples, costs, vectors.multipliers
                blocks[index] = Block(*known, self.solved[index], prior.regularisation, prior.lower_bounds)
        return blocks

    def accept(self, solved: Sequence[int], solution: Solution) -> None:
        """Take the new weights. Keep the positives, the support vectors, and the next hardest up to half the room."""
        hardness = []
        for index, weights, multipliers, margins in zip(solved, *solution[:3], strict=True):
            self.solved[index] = weights
            self.components[index].set_weights(self.priors[index].smooth(weights[None])[0])
            [vectors] = self.pieces[index]
            vectors.multipliers.copy_(multipliers)
            rank = torch.where(multipliers > 0, multipliers, -margins.clamp(min=0))
            hardness.append(rank.masked_fill(vectors.examples < 0, torch.inf))
        ranks = torch.cat(hardness)
        positives = int(ranks.isinf().sum())
        self.support_vectors = int((ranks > 0).sum()) - positives
        spare = min(self.capacity // 2, self.support_vectors * 5 // 4 + _FEW)
        room = positives + min(max(self.support_vectors, spare), self.capacity)
        keep = torch.zeros_like(ranks, dtype=torch.bool)
        keep[ranks.argsort(descending=True, stable=True)[:room]] = True
        for index, mask in zip(solved, keep.split([len(rank) for rank in hardness]), strict=True):
            self.pieces[index] = [self.pieces[index][0][mask]]
        self.objective, self.hinge = solution.objective, solution.hinge


def optimise(caches: Sequence[ClassExamples], tolerance: float) -> None:
    """Minimise each class's objective on its cache, as many classes at a time as suits the device."""
    waiting: list[tuple[ClassExamples, dict[int, Block]]] = []
    for cache in caches:
        blocks = cache.blocks()
        if cache.count(-1):  # positives alone would wipe out the filters
            waiting.append((cache, blocks))
        features = [block.features for _, own in waiting for block in own.values()]
        # Gram matrices should fit in a CPU's last cache, but a GPU needs many to be kept busy.
        budget = 2e6 if features and features[0].is_cpu else 1e8
        if waiting and (cache is caches[-1] or sum(len(matrix) ** 2 for matrix in features) >= budget):
            solutions = solve([list(own.values()) for _, own in waiting], tolerance)
            for (solved, own), solution in zip(waiting, solutions, strict=True):
                solved.accept(list(own), solution)
            waiting = []


def _signs(vectors: Vectors) -> Tensor:
    return torch.where(vectors.examples < 0, 1, -1)
