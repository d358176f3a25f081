"""The types that every reader returns."""

import math
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from dpm_torch.errors import InputError

T = TypeVar("T")
R = TypeVar("R")
Box = tuple[float, float, float, float]

MODEL_LABELLED = "Model-labelled by dpm_torch"  # every annotation file that a job writes says so
POSES = "left", "right", "frontal", "rear", "unspecified"


def split_pose(label: str) -> tuple[str, str | None]:
    """A label's class, and its pose if it names one.

    >>> split_pose("horse-left"), split_pose("go-kart")
    (('horse', 'left'), ('go-kart', None))
    """
    name, _, pose = label.rpartition("-")
    return (name, pose.lower()) if name and pose.lower() in POSES else (label, None)


def composed(name: str) -> str:
    """A name with its accents joined to their letters. macOS stores them apart, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def read_box(corners: Sequence[str]) -> Box:
    """From x1, y1, x2 and y2 that count pixels from 1, and include the last."""
    x1, y1, x2, y2 = values = [float(corner) for corner in corners]
    if not (x1 <= x2 and y1 <= y2 and math.isfinite(sum(values))):
        raise ValueError(f"the box {values} is inverted or not finite")
    return max(x1 - 1, 0), max(y1 - 1, 0), x2, y2


@dataclass(frozen=True)
class Instance:
    """An object in a photo."""

    name: str
    box: Box
    pose: str = "unspecified"
    difficult: bool = False
    truncated: bool = False
    score: float | None = None  # if a model labelled it
    crowd: bool = False  # a region of many objects, which is `difficult` too


@dataclass(frozen=True)
class Sample:
    """A photo and what is known of it."""

    path: Path
    file_name: str  # its path below the data set's root, with forward slashes
    labels: tuple[str, ...]  # what it is an example of
    also_shows: tuple[str, ...] = ()  # further classes, for which it is no negative either
    instances: tuple[Instance, ...] | None = None  # None where the set has no boxes
    # For metrics alone: reads the instances' (n, H, W) true masks. One that has none is blank.
    masks: Callable[[], Tensor] | None = field(default=None, compare=False)
    model_labelled: bool = False  # its annotation can be trained on, but is no ground truth for a figure

    @staticmethod
    def with_boxes(path: Path, file_name: str, instances: Sequence[Instance]) -> "Sample":
        """An example of each class of which it has an instance that is not difficult."""
        labels = {instance.name for instance in instances if not instance.difficult}
        others = {instance.name for instance in instances} - labels
        sample = Sample(path, file_name, tuple(sorted(labels)), tuple(sorted(others)), tuple(instances))
        return replace(sample, model_labelled=any(instance.score is not None for instance in instances))

    @property
    def label(self) -> str:
        """The label of a photo that has just one, as a scene has."""
        [label] = self.labels
        return label

    def lacks(self, label: str) -> bool:
        """Whether the photo is known not to show the label's class, in any pose."""
        return split_pose(label)[0] not in {split_pose(own)[0] for own in self.labels + self.also_shows}


@dataclass(frozen=True)
class Dataset:
    """A named split. `notes` say what a reader of its figures should know."""

    name: str
    train: list[Sample]
    test: list[Sample]
    notes: tuple[str, ...] = ()
    held_out: bool = False  # the test photos were drawn from the training photos
    faults: tuple[str, ...] = ()  # why some photos are not here
    passed_over: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the files that are no fault, by reason
    remarks: tuple[str, ...] = ()  # how the files were understood, where that is not plain
    has_stated_poses: bool = False  # its labels' poses are its annotators', and not read off their names

    @property
    def classes(self) -> list[str]:
        return sorted({label for sample in self.train for label in sample.labels})

    def only(self, classes: Sequence[str]) -> "Dataset":
        """Keep some classes, or some poses of them. The other photos stay, as negatives."""
        known = {composed(name): name for label in self.classes for name in (label, split_pose(label)[0])}
        if unknown := sorted(name for name in classes if composed(name) not in known):
            raise InputError(f"{self.name} has no class {', '.join(unknown)}. It has: {', '.join(self.classes)}")
        classes = [known[composed(name)] for name in classes]

        def narrowed(sample: Sample) -> Sample:
            kept = tuple(label for label in sample.labels if {label, split_pose(label)[0]} & set(classes))
            dropped = tuple(label for label in sample.labels if label not in kept)
            return replace(sample, labels=kept, also_shows=sample.also_shows + dropped)

        return replace(self, train=list(map(narrowed, self.train)), test=list(map(narrowed, self.test)))

    def without_poses(self) -> "Dataset":
        """Label by class alone. A photo of a pose that was left out is an example of its class again."""
        kinds = {split_pose(label)[0] for label in self.classes}

        def merged(sample: Sample) -> Sample:
            posed = [label for label in sample.also_shows if split_pose(label)[1]]
            labels = {split_pose(label)[0] for label in (*sample.labels, *posed)} & kinds
            return replace(sample, labels=tuple(sorted(labels)))

        return replace(self, train=list(map(merged, self.train)), test=list(map(merged, self.test)))

    def above(self, score: float) -> "Dataset":
        """Count the model-labelled boxes with a lower score as difficult."""

        def doubted(sample: Sample) -> Sample:
            if not sample.model_labelled:
                return sample
            instances = [
                replace(instance, difficult=True) if instance.score is not None and instance.score < score else instance
                for instance in sample.instances or ()
            ]
            relabelled = Sample.with_boxes(sample.path, sample.file_name, instances)
            return replace(relabelled, masks=sample.masks, model_labelled=True)

        return replace(self, train=list(map(doubted, self.train)), test=list(map(doubted, self.test)))

    def without(self, faults: Mapping[Path, str]) -> "Dataset":
        """Leave out some photos, for the given reasons."""
        train, test = ([s for s in part if s.path not in faults] for part in (self.train, self.test))
        return replace(self, train=train, test=test, faults=(*self.faults, *faults.values()))

    def labelled(self) -> "Dataset":
        """Without the photos that are only negatives."""
        return replace(self, train=[s for s in self.train if s.labels], test=[s for s in self.test if s.labels])

    def for_scoring(self) -> "Dataset":
        """Without the test photos that a model labelled."""
        test = [sample for sample in self.test if not sample.model_labelled]
        if len(test) == len(self.test):
            return self
        note = f"{len(self.test) - len(test):,} more are model-labelled, and are left out"
        return replace(self, test=test, notes=(*self.notes, note))


def read_each(items: Iterable[T], read: Callable[[T], R], faults: list[str]) -> list[R]:
    """Read all that can be read, and add the rest to `faults`, so that one message can name them all."""
    results = []
    for item in items:
        try:
            results.append(read(item))
        except (ValueError, LookupError, TypeError, OverflowError) as error:
            cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
            faults.append(cause if str(item) in cause else f"{item}: {cause}")
    return results
