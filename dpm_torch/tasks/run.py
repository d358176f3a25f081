"""What every task needs besides its data and its settings."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn import functional as F
from torch.utils.tensorboard import SummaryWriter

from dpm_torch.models.dpm import DPM
from dpm_torch.training.callbacks import RoundProgress, RoundRecorder
from dpm_torch.training.latent_svm import RoundCallback
from dpm_torch.viz.filters import draw_component

CHECKPOINT = "checkpoint.safetensors"


@dataclass(frozen=True)
class Run:
    """Where a job writes, and how it computes."""

    folder: Path
    cache: Path
    writer: SummaryWriter
    device: torch.device
    compiled: bool
    seed: int

    def callbacks(self) -> list[RoundCallback]:
        """For all the stages of one job."""
        return [RoundProgress(), RoundRecorder(self.writer, self.folder / CHECKPOINT)]

    def log_weights(self, dpm: DPM, step: int = 0) -> None:
        """A picture for each class, with a row for each component."""
        for label, name in enumerate(dpm.classes):
            rows = [draw_component(c, dpm.radius) for c in dpm.components if c.label == label]
            width = max(row.shape[2] for row in rows)
            picture = torch.cat([F.pad(row, (0, width - row.shape[2]), value=255) for row in rows], 1)
            self.writer.add_image(f"weights/{name}", picture, step)
