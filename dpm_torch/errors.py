"""The one error that is the user's to fix."""

from collections.abc import Sequence

_LISTED = 10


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
