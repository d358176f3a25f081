"""Features kept in memory, up to a budget."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from dpm_torch.features.pyramid import ImageLevels

T = TypeVar("T")


class Store(Generic[T]):
    """Keeps the first values that it is asked for, and computes the others anew each time.

    Training goes round and round its data, so a cache that evicted old entries would never have a hit.
    """

    def __init__(self, budget: float, size: Callable[[T], int]) -> None:
        self.room, self.size = budget, size
        self.is_full = False
        self.values: dict[Hashable, T] = {}

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key in self.values:
            return self.values[key]
        value = compute()
        self.room -= self.size(value)
        self.is_full = self.room < 0
        if not self.is_full:
            self.values[key] = value
        return value


def in_half_precision(image: ImageLevels) -> ImageLevels:
    """A copy in which the maps that levels share are still shared."""
    maps = {id(own): own for level in image.levels for own in (level.roots, level.parts)}
    halves = {key: own.half() for key, own in maps.items()}
    levels = [level._replace(roots=halves[id(level.roots)], parts=halves[id(level.parts)]) for level in image.levels]
    return ImageLevels(image.size, levels)


def pyramid_bytes(image: ImageLevels) -> int:
    return sum({id(own): own.nbytes for level in image.levels for own in (level.roots, level.parts)}.values())
