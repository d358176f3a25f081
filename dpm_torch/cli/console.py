"""How a command's messages reach the terminal."""

import io
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from PIL import Image

from dpm_torch.errors import Notice


@contextmanager
def friendly_console() -> Iterator[None]:
    """Print each `Notice` once, as a line; and escape what the terminal cannot show, such as a Latin-1 file name."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    show_warning, show_thread_error = warnings.showwarning, threading.excepthook
    shown: set[str] = set()

    def show_notice(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if not issubclass(category, Notice):
            show_warning(message, category, *where, **more)
        elif str(message) not in shown:
            shown.add(str(message))
            start = "\n" if sys.stderr.isatty() else ""  # a progress bar may be on this line
            print(f"{start}Note: {message}", flush=True)

    def skip_log_writers(failure: threading.ExceptHookArgs) -> None:
        """TensorBoard's thread also hands its error to the next write, which reports it."""
        if not type(failure.thread).__module__.startswith("tensorboard"):
            show_thread_error(failure)

    with warnings.catch_warnings():
        warnings.simplefilter("always", Notice)
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # from half of the size that Pillow refuses
        warnings.showwarning = show_notice
        threading.excepthook = skip_log_writers
        try:
            yield
        finally:
            threading.excepthook = show_thread_error
