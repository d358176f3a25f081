"""TensorBoard's logs, which a job can do without."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from dpm_torch.errors import side_product

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class Board:
    """Writes into `folder`, or nowhere. What cannot be drawn is left out, and a failed write ends the logs."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.writer: SummaryWriter | None = None

    def log(self, write: "Callable[[SummaryWriter], object]") -> None:
        """Call `write` with TensorBoard's writer, and flush that."""
        if self.folder is None:
            return
        from torch.utils.tensorboard import SummaryWriter  # slow to import, and predicting has no logs

        with side_product("TensorBoard's logs"):
            try:
                self.writer = self.writer or SummaryWriter(str(self.folder))
                write(self.writer)
                self.writer.flush()
            except OSError:
                self.folder = None
                raise

    def close(self) -> None:
        self.log(lambda writer: writer.close())
