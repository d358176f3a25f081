"""What people see of the rounds: progress bars, TensorBoard curves, and the model so far."""

from dataclasses import dataclass
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from dpm_torch.models.saving import model_file
from dpm_torch.progress import progress
from dpm_torch.storage.run_folder import CHECKPOINT, RunFolder
from dpm_torch.training.latent_svm import LatentSVM, RoundCallback
from dpm_torch.viz.board import Board


@dataclass(eq=False)
class RoundProgress(RoundCallback):
    """One bar for each round, which ends by showing the objective."""

    stage: str

    def on_train_epoch_start(self, trainer: Any, svm: Any) -> None:
        self.bar = progress(None, f"{self.stage} {svm.round + 1}/{svm.rounds}", len(svm.negative_images))

    def on_train_batch_end(self, trainer: Any, svm: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.bar.update(len(batch))

    def on_round_end(self, svm: LatentSVM) -> None:
        self.bar.set_postfix(objective=f"{svm.summary['objective']:.4g}", refresh=False)
        self.bar.close()


@dataclass(eq=False)
class RoundRecorder(RoundCallback):
    """Logs each round's figures, numbered on from the `earlier` stages' rounds, and saves the DPM as it then is."""

    stage: str
    earlier: int
    board: Board
    folder: RunFolder

    def on_round_end(self, svm: LatentSVM) -> None:
        def log(writer: SummaryWriter) -> None:
            for name, value in svm.summary.items():
                writer.add_scalar(f"rounds/{name}", value, self.earlier + svm.round)
            writer.add_text("rounds/stage", self.stage, self.earlier + svm.round)

        self.board.log(log)
        self.folder.write(CHECKPOINT, model_file(svm.model))
