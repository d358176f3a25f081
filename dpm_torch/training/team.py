"""The processes of one training, and what they pass to each other."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import distributed

from dpm_torch.progress import progress

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Team:
    """This process's place among `size`. All of them run the same steps, and so make the same calls here."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the process that writes the results."""
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This process's items. Each goes to exactly one."""
        return items[self.rank :: self.size]

    def owner(self, label: int) -> int:
        """The process that keeps a class's examples, and solves it."""
        return label % self.size

    def gather(self, value: T, to: int | None = None) -> list[T]:
        """Every process's value, in order. Given `to`, only that process gets any."""
        if self.size == 1:
            return [value]
        torch.save(value, content := io.BytesIO())
        parcels: list[Any] = [None] * self.size * (to in (None, self.rank))
        with _connected():
            if to is None:
                distributed.all_gather_object(parcels, content.getvalue())
            else:
                distributed.gather_object(content.getvalue(), parcels or None, to)
        return [torch.load(io.BytesIO(own), _on_own_device, weights_only=False) for own in parcels]

    def map(self, work: Callable[[T], R], items: Sequence[T], description: str, unit: str = "photos") -> list[R]:
        """Share out the work on some items. Every process gets all the results, in order."""
        shares = self.gather([work(item) for item in progress(self.share(items), description, unit=unit)])
        return [shares[number % self.size][number // self.size] for number in range(len(items))]


def _on_own_device(storage: Any, location: str) -> Any:
    return storage if location == "cpu" else storage.cuda()


@contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(
            f"another process of this job has ended. The same command resumes it. ({error})"
        ) from error
