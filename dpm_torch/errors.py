"""The one error that is the user's to fix."""


class InputError(ValueError):
    """A file, folder or setting cannot be used. The commands print its message without a traceback."""


def require(condition: object, message: str) -> None:
    """Raise an `InputError` unless `condition` holds."""
    if not condition:
        raise InputError(message)
