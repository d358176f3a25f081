"""The text files that list a split's photos."""

from pathlib import Path

from dpm_torch.errors import InputError


def read_lines(path: Path) -> list[str]:
    """Every line, stripped; blank ones too, so that they can be numbered."""
    try:
        return [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read the list {path} as UTF-8 text: {error}") from error
