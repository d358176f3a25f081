"""The types that every reader returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dpm_torch.errors import InputError


@dataclass(frozen=True)
class Sample:
    """A photo and its class."""

    path: Path
    file_name: str  # its path below the data set's root, with forward slashes
    label: str


@dataclass(frozen=True)
class Dataset:
    """A named split. `notes` say what a reader of its figures should know."""

    name: str
    train: list[Sample]
    test: list[Sample]
    notes: tuple[str, ...] = ()
    held_out: bool = False  # the test photos were drawn from the training photos

    @property
    def classes(self) -> list[str]:
        return sorted({sample.label for sample in self.train})

    def only(self, classes: Sequence[str]) -> "Dataset":
        """The samples of some classes."""
        if unknown := sorted(set(classes) - set(self.classes)):
            raise InputError(f"{self.name} has no class {', '.join(unknown)}. It has: {', '.join(self.classes)}")
        train, test = ([sample for sample in part if sample.label in classes] for part in (self.train, self.test))
        return replace(self, train=train, test=test)
