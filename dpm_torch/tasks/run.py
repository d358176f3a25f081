"""What every task needs besides its data and its settings."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.utils.tensorboard import SummaryWriter

from dpm_torch.cache import Cache
from dpm_torch.models.dpm import DPM
from dpm_torch.storage.run_folder import RESUME, RunFolder
from dpm_torch.training.callbacks import RoundProgress, RoundRecorder
from dpm_torch.training.checkpoints import Checkpoint
from dpm_torch.training.latent_svm import LatentSVM, fit
from dpm_torch.training.mining import Problem
from dpm_torch.training.settings import SVMSettings
from dpm_torch.training.team import Team
from dpm_torch.viz.board import Board
from dpm_torch.viz.filters import draw_class


@dataclass(frozen=True)
class Run:
    """Where a job writes, and how it computes."""

    folder: Path
    files: RunFolder | None  # the same folder, for the process that writes the results
    cache: Cache
    board: Board
    device: torch.device
    compiled: bool
    seed: int
    team: Team
    rounds: list[int] = field(default_factory=list)  # of each stage so far

    def prepare(self, dpm: DPM) -> DPM:
        """Put a DPM on this job's device and path."""
        if self.compiled:
            dpm.compile()
        return dpm.to(self.device)

    def fit(self, dpm: DPM, problem: Problem, settings: SVMSettings, stage: str, rounds: int) -> None:
        """One stage of latent SVM training, from wherever an earlier attempt left it. Every task trains by this."""
        svm = LatentSVM(dpm, problem, settings, rounds, self.seed, self.team)
        checkpoint = Checkpoint(self.folder / RESUME / f"stage_{len(self.rounds)}")
        checkpoint.restore(svm)
        if svm.round:
            print(f"{stage}: resumed after round {svm.round}", flush=True)
        recorders = [RoundRecorder(stage, sum(self.rounds), self.board, self.files)] if self.files else []
        fit(svm, [RoundProgress(stage), *recorders, checkpoint])
        self.rounds.append(svm.round)

    def log_weights(self, dpm: DPM, step: int = 0) -> None:
        """A picture for each class."""

        def log(writer: SummaryWriter) -> None:
            for label, name in enumerate(dpm.classes):
                writer.add_image(f"weights/{name}", draw_class(dpm, label), step)

        self.board.log(log)
