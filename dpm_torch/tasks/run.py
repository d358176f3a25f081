"""What every task needs besides its data and its settings."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils.tensorboard import SummaryWriter


@dataclass(frozen=True)
class Run:
    """Where a job writes, and how it computes."""

    folder: Path
    cache: Path
    writer: SummaryWriter
    device: torch.device
    compiled: bool
    seed: int
