"""The one error that is the user's to fix, and the failures that a job survives."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

_LISTED = 200


class InputError(ValueError):
    """A file, folder or setting cannot be used. The commands print its message without a traceback."""


class Notice(UserWarning):
    """Something that the user should know, and that does not stop the work. The commands print it as one line."""


@contextmanager
def side_product(name: str) -> Iterator[None]:
    """Turn a failure into a `Notice`, for work that the job's result does not depend on."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"could not write {name}, and went on without it: {error!r}", Notice, stacklevel=3)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. On a CPU torch raises a plain `RuntimeError` for that."""
    signs = "out of memory", "can't allocate memory", "not enough memory", "bad_alloc"
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(s in str(error) for s in signs))


def require(condition: object, message: str) -> None:
    """Raise an `InputError` unless `condition` holds."""
    if not condition:
        raise InputError(message)


def require_none(failures: Sequence[str], title: str) -> None:
    """Raise one `InputError` for all of the failures, if there are any."""
    more = [f"and {len(failures) - _LISTED:,} more"] * (len(failures) > _LISTED)
    require(not failures, "\n  ".join([title, *failures[:_LISTED], *more]))


def require_within(what: str, values: Iterable[object], least: float, most: float, whole: bool = True) -> None:
    """Refuse sizes that would exhaust time or memory."""
    for value in values:
        fits = isinstance(value, int if whole else int | float) and least <= value <= most
        require(fits, f"{what} must be from {least} to {most}, not {value}")


def require_folder(folder: Path, what: str = "the data's folder") -> None:
    require(folder.is_dir(), f"there is no folder {folder}. Give {what} as dataset.root=")
