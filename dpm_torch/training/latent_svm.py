"""Latent SVM training on Lightning. An epoch is a round: relabel the positives, mine the negatives, solve."""

import itertools
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import lightning
import torch
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from dpm_torch.features.pyramid import ImageLevels, in_batches
from dpm_torch.models.dpm import DPM
from dpm_torch.training.examples import ClassExamples, optimise
from dpm_torch.training.mining import HARD_SCORE, Problem, avoid_objects, hard_negatives, relabel_positives
from dpm_torch.training.settings import SVMSettings

Batch = tuple[list[int], list[ImageLevels]]

_FIRST_NEGATIVES = 32  # a component takes this many however they score, or it could train on positives alone


class LatentSVM(lightning.LightningModule):
    """Trains all of a DPM's classes in place, sharing each pass over the images.

    A class is solved again whenever its cache fills, so the rest of the pass is mined with the better weights. A class
    that fills it more than `solves_per_round` times in a pass waits, and keeps the hardest of what it finds.
    After each round, `summary` holds its figures, summed over the classes. Training ends early when a round over
    all the negatives changes no class's objective by more than the solver's tolerance.
    """

    def __init__(self, model: DPM, problem: Problem, settings: SVMSettings, stage: str, seed: int = 0) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model, self.problem, self.settings, self.stage = model, problem, settings, stage
        self.generator = torch.Generator().manual_seed(seed)
        self.labels = [component.label for component in model.components]
        self.caches = [
            ClassExamples({i: c for i, c in enumerate(model.components) if c.label == label}, settings)
            for label in range(len(model.classes))
        ]
        self.assignments: dict[int, int] = {}
        self.mined: Counter[int] = Counter()
        self.summary: dict[str, float] = {}

    @property
    def negative_images(self) -> torch.Tensor:
        """The images that this round mines."""
        return self.problem.turns[self.current_epoch % len(self.problem.turns)]

    def batches(self) -> Iterator[Batch]:
        """One pass over the negative images, in a new order each time."""
        order = self.negative_images[torch.randperm(len(self.negative_images), generator=self.generator)]
        yield from in_batches(((image, self.problem.levels(image)) for image in order.tolist()), self.model.batch_cells)

    def configure_optimizers(self) -> None:
        """None: `optimise` solves each round's convex problem outright."""

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        """Packing moves the levels."""
        return batch

    @torch.no_grad()
    def on_train_epoch_start(self) -> None:
        before, self.assignments = self.assignments, {}
        for label, cache in enumerate(self.caches):
            positives = relabel_positives(self.model, self.problem, label)
            for vectors in itertools.chain(*positives.values()):
                self.assignments.update(zip(vectors.examples.tolist(), vectors.keys.tolist(), strict=True))
            cache.replace_positives(positives)
        moved = sum(before.get(example, key) != key for example, key in self.assignments.items())
        self.objectives = [cache.objective for cache in self.caches]
        self.summary = {"relabelled_positives": moved, "mined_negatives": 0}
        self.waited = dict.fromkeys(self.caches, 0)  # images since each class's last solution
        self._solve(self.caches if before else [])

    @torch.no_grad()
    def training_step(self, batch: Batch, batch_idx: int) -> None:
        images, levels = batch
        pyramid, negatives = self.model.pack(levels), self.problem.negatives[images].to(self.model.device)
        thresholds = [self._threshold(component) for component in range(len(self.labels))]
        wanted = pyramid.images.new_tensor(images), negatives, pyramid.strides.new_tensor(thresholds)
        for scored in self.model.sweep(pyramid, self.problem.negative_rule):
            for place, image in enumerate(images):
                if image in self.problem.objects:
                    avoid_objects(scored, place, *(t.to(self.model.device) for t in self.problem.objects[image]))
            for component, vectors in hard_negatives(scored, *wanted, self.settings.windows_per_image):
                self.caches[self.labels[component]].add_negatives(component, vectors)
                self.mined[component] += len(vectors)
                self.summary["mined_negatives"] += len(vectors)
        due = []
        for cache in self.caches:
            self.waited[cache] += len(images)
            if cache.is_full and self.waited[cache] * self.settings.solves_per_round >= len(self.negative_images):
                self.waited[cache] = 0
                due.append(cache)
            elif cache.is_full:
                cache.keep_hardest()
        if due:
            self._solve(due)

    def on_train_epoch_end(self) -> None:
        self._solve([cache for cache in self.caches if cache.new_negatives or not self.current_epoch])
        self.summary |= {
            "objective": sum(cache.objective for cache in self.caches),
            "hinge": sum(cache.hinge for cache in self.caches),
            "positives": len(self.assignments),
            "cached_negatives": sum(cache.count(-1) for cache in self.caches),
            "support_vectors": sum(cache.support_vectors for cache in self.caches),
        }
        if len(self.negative_images) == self.problem.negative_count:
            changes = ((abs(c.objective - old), old) for c, old in zip(self.caches, self.objectives, strict=True))
            self.trainer.should_stop = all(change <= self.settings.tolerance * old for change, old in changes)
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, RoundCallback):
                callback.on_round_end(self)

    def _threshold(self, component: int) -> float:
        if self.mined[component] < _FIRST_NEGATIVES:
            return -torch.inf
        return max(HARD_SCORE, self.caches[self.labels[component]].floors.get(component, HARD_SCORE))

    @torch.no_grad()
    def _solve(self, caches: Sequence[ClassExamples]) -> None:
        optimise(caches, self.settings.tolerance)


class RoundCallback(Callback):
    """A callback that hears of a round after it is solved. Lightning calls `on_train_epoch_end` before the module's."""

    def on_round_end(self, svm: LatentSVM) -> None:
        """`svm.model` and `svm.summary` are up to date."""


def fit(svm: LatentSVM, rounds: int, callbacks: Sequence[Callback] = ()) -> None:
    """Run `rounds` rounds on the device that the model is on."""
    device = svm.model.device
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)  # advice on loaders and idle GPUs, which is ours to take
        warnings.filterwarnings("ignore", ".*will run with no optimizer|.*LeafSpec")
        trainer = lightning.Trainer(
            accelerator=device.type,
            devices=1 if device.index is None else [device.index],
            max_epochs=rounds,
            callbacks=list(callbacks),
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(svm, train_dataloaders=_Batches(svm))
    svm.model.to(device)  # Lightning leaves it on the CPU


@dataclass(frozen=True)
class _Batches:
    svm: LatentSVM

    def __iter__(self) -> Iterator[Batch]:
        return self.svm.batches()
