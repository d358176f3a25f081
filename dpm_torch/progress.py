"""Progress bars."""

import sys
from collections.abc import Iterable
from typing import Any

from torch import distributed
from tqdm.auto import tqdm


def progress(items: Iterable[Any] | None, description: str, total: int | None = None, unit: str = "photos") -> tqdm:
    """A bar. In a log file it is redrawn rarely, and of several processes only the first shows its own."""
    pause = 0.1 if sys.stderr.isatty() else 30
    hidden = distributed.is_available() and distributed.is_initialized() and distributed.get_rank() > 0
    return tqdm(items, description, total, unit=f" {unit}", mininterval=pause, maxinterval=10 * pause, disable=hidden)
