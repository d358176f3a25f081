"""The two searches of latent SVM training: the best placement in each positive, and hard windows in negatives."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from dpm_torch.features.pyramid import ImageLevels, in_batches
from dpm_torch.models.dpm import DPM
from dpm_torch.models.placements import Placements
from dpm_torch.models.rules import PlacementRule
from dpm_torch.models.scoring import RootScores
from dpm_torch.ops.boxes import overlap_with_truth
from dpm_torch.training.examples import Vectors
from dpm_torch.training.team import Team

HARD_SCORE = -1.002  # just inside the margin, as in voc-release5


class Positive(NamedTuple):
    """An image that holds a class. Everything not given here is latent."""

    image: int
    label: int
    component: int | None = None
    box: tuple[float, float, float, float] | None = None
    twin: bool | None = None  # whether it takes the component's mirrored view
    true_box: tuple[float, float, float, float] | None = None  # to predict, where `box` is a padded one


class Objects(NamedTuple):
    """The n objects in a negative image that does show some classes. Mining avoids them."""

    labels: Tensor  # (n,)
    boxes: Tensor  # (n, 4)
    crowds: Tensor  # (n,) bool


@dataclass(frozen=True)
class Problem:
    """What a task asks of the latent SVM."""

    levels: Callable[[int], ImageLevels]  # the pyramid of each of I images
    positives: Sequence[Positive]
    negatives: Tensor  # (I, K) bool: the classes that each image lacks; or (I, K, 2), for the plain view and the twin
    positive_rule: PlacementRule
    negative_rule: PlacementRule
    turns: Sequence[Tensor]  # sets of images, which the rounds mine in turn
    objects: Mapping[int, Objects] = field(default_factory=dict)
    negative_count: int | None = None  # the images in all turns. Without it, training takes every round.
    negative_overlap: float = 0.3  # the IoU with such an object from which a window is no negative


def place_positives(model: DPM, problem: Problem, label: int, team: Team) -> Iterator[tuple[Tensor, Placements]]:
    """The best allowed placements of this process's share of a class's positives, and their numbers. Some have none."""
    [bank] = model.banks([label])
    numbers = [number for number, positive in enumerate(problem.positives) if positive.label == label]
    pyramids = ((number, problem.levels(problem.positives[number].image)) for number in team.share(numbers))
    for batch, levels in in_batches(pyramids, 4 * model.batch_cells):  # one class's responses are small
        positives = [problem.positives[number] for number in batch]
        boxes = bank.tiles.new_tensor([p.box for p in positives]) if problem.positive_rule.min_box_overlap else None
        scored = model.search(model.pack(levels), bank, problem.positive_rule, boxes)
        given = bank.components.new_tensor([[-1 if v is None else v for v in (p.component, p.twin)] for p in positives])
        given = given[scored.pyramid.images[scored.levels], None]  # (N, 1, 2)
        others = (given >= 0) & (given != torch.stack([bank.components, bank.twins], 1))
        scored.scores.masked_fill_(others.any(2), -torch.inf)
        best = scored.best()
        yield best.images.new_tensor(batch)[best.images], best


def relabel_positives(model: DPM, problem: Problem, label: int, team: Team) -> Iterator[tuple[int, Vectors]]:
    """The vectors of `place_positives`, with their components."""
    for numbers, best in place_positives(model, problem, label, team):
        examples = -1 - numbers
        yield from _vectors(best, examples, _hash(examples, best.views, _windows(best, examples)))


def avoid_objects(scored: RootScores, image: int, objects: Objects, overlap: float = 0.3) -> None:
    """Forbid the windows in one of a pyramid's images that overlap a box of their own class."""
    pyramid, bank = scored.pyramid, scored.bank
    labels, boxes, crowds = (column.to(bank.labels.device) for column in objects)
    own = bank.labels[:, None] == labels  # (V, n)
    if own.any():
        windows, views = ((pyramid.images[scored.levels, None] == image) & own.any(1)).nonzero().unbind(1)
        roots = scored.clipped_roots(windows, views)
        near = torch.zeros_like(windows, dtype=torch.bool)
        for column in own.any(0).nonzero()[:, 0].tolist():
            overlaps = overlap_with_truth(roots, boxes[column, None], crowds[column, None])[:, 0]
            near |= (overlaps >= overlap) & own[views, column]
        scored.scores[windows[near], views[near]] = -torch.inf


def hard_negatives(
    scored: RootScores, images: Tensor, negatives: Tensor, thresholds: Tensor, per_image: int
) -> Iterator[tuple[int, Vectors]]:
    """Each view's `per_image` best windows in each negative image, if they score above its component's threshold.

    Every allowed window is an example with a hinge of its own. Neighbouring windows are so alike that pushing down the
    worst few usually settles the rest; those that it does not are the worst few of a later round.
    """
    bank = scored.bank
    table, firsts = scored.by_image(scored.scores)  # (B, n, V)
    scores, rows = table.topk(min(per_image, table.shape[1]), dim=1)
    by_view = negatives[:, bank.labels] if negatives.ndim == 2 else negatives[:, bank.labels, bank.twins.long()]
    hard = (scores + scored.margins / 2 > thresholds[bank.components]) & by_view[:, None]
    batch, _, views = hard.nonzero().unbind(1)
    placed = scored.place(firsts[batch] + rows[hard], views)
    placed = placed[placed.scores > thresholds[bank.components[views]]]
    windows = _windows(placed, images[placed.images])
    return _vectors(placed, windows, _hash(windows, bank.twins[placed.views], *placed.displacements.flatten(1).T))


def _vectors(placed: Placements, examples: Tensor, keys: Tensor) -> Iterator[tuple[int, Vectors]]:
    for component, rows, features in placed.features():
        yield (
            component,
            Vectors(features, examples[rows], keys[rows], placed.scores[rows], features.new_zeros(len(rows))),
        )


def _windows(placed: Placements, images: Tensor) -> Tensor:
    return _hash(images, placed.pyramid.ranks[placed.levels], *placed.cells.T)


def _hash(*columns: Tensor) -> Tensor:
    """A non-negative 63-bit number for each row of integers."""
    value = torch.zeros_like(columns[0])
    for column in columns:
        value = (value + column) * 6364136223846793005 + 1442695040888963407
    return value & (2**63 - 1)
