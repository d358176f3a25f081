"""Training a class's masked filters on bags of cell masks: the MI-SVM of Monroy and Ommer's equations 8 and 9."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from dpm_torch.errors import require
from dpm_torch.metrics.detection import Ranking
from dpm_torch.models.component import Component
from dpm_torch.models.masked import KERNELS, MaskedFilters, cell_filters, cell_masks, is_member, power_set
from dpm_torch.rows import Rows
from dpm_torch.training.priors import Prior
from dpm_torch.training.prototypes import learn_prototypes
from dpm_torch.training.settings import SVMSettings
from dpm_torch.training.solver import Block, solve

_FOLDS = 3
_SAMPLED_MEMBERS = 32  # of each bag, for clustering


@dataclass
class KernelSettings:
    """`conf/task/shape.yaml` says what each one does."""

    kernel: str
    prototypes: list[int]
    part_prototypes: int
    beta: list[float]
    start: str
    cost: float
    rounds: int

    def __post_init__(self) -> None:
        require(self.kernel in KERNELS, f"matching.kernel must be one of {', '.join(KERNELS)}, not {self.kernel}")
        require(self.start in ("masks", "random"), f"matching.start must be masks or random, not {self.start}")
        for name in "prototypes", "part_prototypes", "beta", "cost", "rounds":
            values = torch.tensor(getattr(self, name))
            require(
                values.numel() and (values > 0).all() and values.isfinite().all(), f"matching.{name} must be above 0"
            )


@dataclass(frozen=True)
class Bags(Rows):
    """n windows of one component."""

    features: Tensor  # (n, D): the DPM's
    covers: Tensor  # (n, G, M): see `cell_covers`
    guesses: Tensor  # (n, M) bool: a positive's cell mask, from the mask that was estimated for its box
    signs: Tensor  # (n,)
    photos: Tensor  # (n,)


@dataclass(frozen=True)
class MultipleInstanceSVM:
    """Trains the masked filters of one class, whose components and bags have the same keys."""

    components: Mapping[int, Component]
    settings: KernelSettings
    svm: SVMSettings
    generator: torch.Generator

    def choose(self, bags: Mapping[int, Bags]) -> tuple[int, float]:
        """The number of root prototypes and the beta that rank held-out photos' bags best."""

        def held_out_precision(choice: tuple[int, float]) -> float:
            scores, signs = [], []
            for fold in range(_FOLDS):
                filters = self.fit({i: own[own.photos % _FOLDS != fold] for i, own in bags.items()}, *choice)
                for index, own in bags.items():
                    held = own[own.photos % _FOLDS == fold]
                    scores.append(filters[index].best_members(held.features, held.covers)[0])
                    signs.append(held.signs)
            hits = (torch.cat(signs) > 0).long()
            return Ranking.of(torch.cat(scores), hits, int(hits.sum())).average_precision()

        choices = list(itertools.product(self.settings.prototypes, self.settings.beta))
        return choices[0] if len(choices) == 1 else max(choices, key=held_out_precision)

    def fit(self, bags: Mapping[int, Bags], prototypes: int, beta: float) -> dict[int, MaskedFilters]:
        """Each round fixes the best member of each positive bag, adds the best of each negative one, and solves."""
        filters = {index: self._blank(index, own, prototypes, beta) for index, own in bags.items()}
        bags = {index: own for index, own in bags.items() if len(own.signs)}
        kept: dict[int, tuple[Tensor, Tensor, Tensor]] = {}  # the support vectors' bags, masks and multipliers
        for _ in range(self.settings.rounds if bags else 0):
            blocks, members = [], []
            for index, own in bags.items():
                rows = torch.arange(len(own.signs), device=own.signs.device)
                if index in kept:
                    subsets = filters[index].best_members(own.features, own.covers)[1]
                    rows, masks, multipliers = _renewed(
                        own, cell_masks(subsets[:, None], own.covers)[:, 0], *kept[index]
                    )
                else:
                    masks, multipliers = self._first_members(own), own.covers.new_zeros(len(rows))
                members.append((rows, masks))
                blocks.append(self._block(index, filters[index], own, rows, masks, multipliers))
            [solution] = solve([blocks], self.svm.tolerance)
            for index, (rows, masks), weights, multipliers in zip(bags, members, *solution[:2], strict=True):
                filters[index].weights.copy_(weights)
                kept[index] = rows[multipliers > 0], masks[multipliers > 0], multipliers[multipliers > 0]
        return filters

    def _blank(self, index: int, bags: Bags, count: int, beta: float) -> MaskedFilters:
        """Prototypes from the positives, and weights that score every window as the margin's negative side."""
        component, positives, kernel = self.components[index], bags[bags.signs > 0], self.settings.kernel
        masks = positives.guesses if self.settings.start == "masks" else self._drawn(positives, _SAMPLED_MEMBERS)
        cells, channels = cell_filters(component), component.root.shape[-1]
        counts = count, self.settings.part_prototypes
        prototypes = learn_prototypes(masks, cells, counts, kernel, beta, self.generator)
        weights = component.root.new_zeros(int(prototypes.sum()) * channels + component.deformations.numel())
        weights = torch.cat([weights, -torch.ones_like(component.offsets)])
        return MaskedFilters(prototypes, cells, weights, channels=channels, kernel=kernel, beta=beta)

    def _drawn(self, bags: Bags, count: int) -> Tensor:
        """The masks of `count` random members of each bag."""
        subsets = power_set(bags.covers.shape[1], bags.covers.device)
        draws = torch.multinomial(is_member(subsets, bags.covers).float().cpu(), count, True, generator=self.generator)
        return cell_masks(subsets[draws], bags.covers).flatten(0, 1)

    def _first_members(self, bags: Bags) -> Tensor:
        """A random member of each bag; or for a positive the groups that lie mostly within its guess."""
        masks = self._drawn(bags, 1)
        if self.settings.start == "masks":
            within = (bags.covers * bags.guesses[:, None]).sum(2) > bags.covers.sum(2) / 2
            masks = torch.where(within.any(1)[:, None], cell_masks(within[:, None], bags.covers)[:, 0], masks)
        return masks

    def _block(
        self, index: int, filters: MaskedFilters, bags: Bags, rows: Tensor, masks: Tensor, multipliers: Tensor
    ) -> Block:
        component, signs = self.components[index], bags.signs[rows]
        pieces = zip(rows.split(128), masks.split(128), strict=True)
        features = torch.cat([filters.features(bags.features[some], own).half() for some, own in pieces])
        prior, tail = Prior(component, self.svm.deformation_regularisation, 0), component.deformations.numel()
        tail += len(component.offsets)
        ones = torch.ones_like(filters.weights[:-tail])
        regularisation = torch.cat([ones, prior.regularisation[-tail:]])
        bounds = torch.cat([-torch.inf * ones, prior.lower_bounds[-tail:]])
        costs = self.settings.cost * torch.where(signs > 0, self.svm.positive_weight, 1.0)
        return Block(features, signs, rows + (index << 32), costs, multipliers, filters.weights, regularisation, bounds)


def _renewed(
    bags: Bags, best: Tensor, rows: Tensor, masks: Tensor, multipliers: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Every bag's `best` mask, and the negatives' other support vectors: their bags, masks and starting multipliers."""
    others = (bags.signs[rows] < 0) & (masks != best[rows]).any(1)
    inherited = multipliers.new_zeros(len(best)).index_add_(0, rows[~others], multipliers[~others])
    every = torch.arange(len(best), device=best.device)
    return (
        torch.cat([every, rows[others]]),
        torch.cat([best, masks[others]]),
        torch.cat([inherited, multipliers[others]]),
    )
