"""Latent SVM training on Lightning. An epoch is a round: relabel the positives, mine the negatives, solve."""

import contextlib
import signal
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import lightning
import torch
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch import Tensor

from dpm_torch.features.pyramid import ImageLevels, in_batches
from dpm_torch.models.dpm import DPM
from dpm_torch.training.examples import ClassExamples, Vectors, optimise
from dpm_torch.training.mining import HARD_SCORE, Problem, avoid_objects, hard_negatives, relabel_positives
from dpm_torch.training.settings import SVMSettings
from dpm_torch.training.team import Team

_FIRST_NEGATIVES = 32  # a component takes this many however they score, or it could train on positives alone


class LatentSVM(lightning.LightningModule):
    """Trains all of a DPM's classes in place for some `rounds`, sharing each pass over the images.

    A pass has `solves_per_round` steps. In each, every process mines its share of the images and sends what it finds to
    the classes' owners. They solve those whose cache is full, so the rest of the pass is mined with better weights.
    The steps are the same for any number of processes, and so is the result, but for rounding.

    After each round, `summary` holds its figures, summed over the classes. Training ends early when a round over
    all the negatives changes no class's objective by more than the solver's tolerance.
    """

    def __init__(
        self,
        model: DPM,
        problem: Problem,
        settings: SVMSettings,
        rounds: int,
        seed: int = 0,
        team: Team = Team(),  # noqa: B008 (frozen)
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model, self.problem, self.settings, self.rounds, self.team = model, problem, settings, rounds, team
        self.seed = seed
        self.labels = [component.label for component in model.components]
        self.caches = {
            label: ClassExamples({i: c for i, c in enumerate(model.components) if c.label == label}, settings)
            for label in range(len(model.classes))
        }
        self.own_caches = [cache for label, cache in self.caches.items() if team.owner(label) == team.rank]
        self.mined = torch.zeros(len(self.labels), dtype=torch.long)  # for each component
        self.round, self.finished = 0, not rounds  # the rounds that are done, and whether they are all
        self.summary: dict[str, float] = {}

    def state(self) -> dict[str, Tensor]:
        """Between two rounds, all that `restore` needs. The caches have their own."""
        state = {f"weights.{index}": own.weights().flat().detach() for index, own in enumerate(self.model.components)}
        progress = torch.tensor([self.round, self.finished])
        return state | {"mined": self.mined, "progress": progress}

    def restore(self, state: dict[str, Tensor]) -> None:
        for index, component in enumerate(self.model.components):
            component.set_weights(state[f"weights.{index}"])
        self.mined, self.round, self.finished = state["mined"].clone(), *state["progress"].tolist()

    @property
    def negative_images(self) -> Tensor:
        """The images that this round mines."""
        return self.problem.turns[self.round % len(self.problem.turns)]

    def steps(self) -> Iterator[list[int]]:
        """One pass over the negative images, in a new order each time."""
        generator = torch.Generator().manual_seed(self.seed + 7919 * self.round)
        order = self.negative_images[torch.randperm(len(self.negative_images), generator=generator)]
        return (own.tolist() for own in order.tensor_split(self.settings.solves_per_round) if len(own))

    def configure_optimizers(self) -> None:
        """None: `optimise` solves each round's convex problem outright."""

    @torch.no_grad()
    def on_train_epoch_start(self) -> None:
        self.objectives = [cache.objective for cache in self.own_caches]
        self.mined_before, self.moved = int(self.mined.sum()), 0
        for label, cache in self.caches.items():
            found: dict[int, list[Vectors]] = {}
            for component, vectors in relabel_positives(self.model, self.problem, label, self.team):
                found.setdefault(component, []).append(cache.stored(component, vectors))
            self.moved += cache.add_positives(self.team.gather(found, self.team.owner(label)))
        self._solve(self.own_caches if self.round else [])

    @torch.no_grad()
    def training_step(self, images: list[int], batch_idx: int) -> None:
        pyramids = ((image, self.problem.levels(image)) for image in self.team.share(images))
        counts = torch.zeros_like(self.mined)
        for batch, levels in in_batches(pyramids, self.model.batch_cells):
            for component, vectors in self._mine(batch, levels):
                self.caches[self.labels[component]].add_negatives(component, vectors)
                counts[component] += len(vectors)
        self.mined += sum(self.team.gather(counts))
        for label, cache in self.caches.items():
            cache.take_over(self.team.gather(cache.hand_over(), self.team.owner(label)))
        self._solve([cache for cache in self.own_caches if cache.is_full])

    def on_train_epoch_end(self) -> None:
        self._solve([cache for cache in self.own_caches if cache.mined or not self.round])
        rows = [
            (cache.objective, cache.hinge, cache.count(1), cache.count(-1), cache.support_vectors, before)
            for cache, before in zip(self.own_caches, self.objectives, strict=True)
        ]
        table = torch.tensor([row for own in self.team.gather(rows) for row in own], dtype=torch.double)
        names = "objective", "hinge", "positives", "cached_negatives", "support_vectors"
        self.summary = dict(zip(names, table.sum(0).tolist(), strict=False)) | {
            "relabelled_positives": sum(self.team.gather(self.moved)),
            "mined_negatives": int(self.mined.sum()) - self.mined_before,
        }
        for cache in self.own_caches:
            cache.retire_positives()
        settled = bool(((table[:, 0] - table[:, -1]).abs() <= self.settings.tolerance * table[:, -1]).all())
        settled &= len(self.negative_images) == self.problem.negative_count
        self.round += 1
        self.trainer.should_stop = self.finished = settled or self.round == self.rounds
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, RoundCallback):
                callback.on_round_end(self)

    def _mine(self, images: list[int], levels: list[ImageLevels]) -> Iterator[tuple[int, Vectors]]:
        pyramid, negatives = self.model.pack(levels), self.problem.negatives[images].to(self.model.device)
        thresholds = [
            -torch.inf if count < _FIRST_NEGATIVES else max(HARD_SCORE, self.caches[label].floors.get(i, HARD_SCORE))
            for i, (label, count) in enumerate(zip(self.labels, self.mined.tolist(), strict=True))
        ]
        wanted = pyramid.images.new_tensor(images), negatives, pyramid.strides.new_tensor(thresholds)
        for scored in self.model.sweep(pyramid, self.problem.negative_rule):
            for place, image in enumerate(images):
                if image in self.problem.objects:
                    avoid_objects(scored, place, self.problem.objects[image], self.problem.negative_overlap)
            yield from hard_negatives(scored, *wanted, self.settings.windows_per_image)

    @torch.no_grad()
    def _solve(self, caches: Sequence[ClassExamples]) -> None:
        """Solve some of this process's classes, and take the new weights of everyone's."""
        optimise(caches, self.settings.tolerance)
        solved = {index: own.weights().flat() for cache in caches for index, own in cache.components.items()}
        for share in self.team.gather(solved):
            for index, weights in share.items():
                self.model.components[index].set_weights(weights)


class Terminated(SystemExit):
    """SIGTERM stopped the rounds. The exit status is the shell's for that signal."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


class RoundCallback(Callback):
    """A callback that hears of a round after it is solved. Lightning calls `on_train_epoch_end` before the module's."""

    def on_round_end(self, svm: LatentSVM) -> None:
        """`svm.model` and `svm.summary` are up to date."""


def fit(svm: LatentSVM, callbacks: Sequence[Callback] = ()) -> None:
    """Run the remaining rounds on the device that the model is on."""
    if svm.finished:
        return
    device = svm.model.device
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)  # advice on loaders and idle GPUs, which is ours to take
        warnings.filterwarnings("ignore", ".*will run with no optimizer|.*LeafSpec")
        trainer = lightning.Trainer(
            accelerator=device.type,
            devices=1 if device.index is None else [device.index],
            plugins=[LightningEnvironment()],  # this loop is one process's; the team joins them
            max_epochs=svm.rounds - svm.round,
            callbacks=list(callbacks),
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        with contextlib.suppress(SIGTERMException):  # whose exit status is 0
            trainer.fit(svm, train_dataloaders=_Steps(svm))
    if trainer.received_sigterm:
        raise Terminated
    svm.model.to(device)  # Lightning leaves it on the CPU


@dataclass(frozen=True)
class _Steps:
    svm: LatentSVM

    def __iter__(self) -> Iterator[list[int]]:
        return self.svm.steps()
