"""The one error that is the user's to fix."""

from collections.abc import Iterable, Sequence
from pathlib import Path

_LISTED = 200


class InputError(ValueError):
    """A file, folder or setting cannot be used. The commands print its message without a traceback."""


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
