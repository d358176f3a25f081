"""Progress bars."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


def progress(items: Iterable[Any] | None, description: str, total: int | None = None, unit: str = "photos") -> tqdm:
    """A bar. In a log file it is redrawn rarely."""
    pause = 0.1 if sys.stderr.isatty() else 30
    return tqdm(items, description, total, unit=f" {unit}", mininterval=pause, maxinterval=10 * pause)
