"""What happens around the rounds: progress bars, TensorBoard curves and checkpoints."""

from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from dpm_torch.models.saving import save
from dpm_torch.progress import progress
from dpm_torch.training.latent_svm import LatentSVM, RoundCallback


class RoundProgress(RoundCallback):
    """One bar for each round, which ends by showing the objective."""

    def on_train_epoch_start(self, trainer: Any, svm: Any) -> None:
        self.bar = progress(None, f"{svm.stage} {svm.current_epoch + 1}/{trainer.max_epochs}", len(svm.negative_images))

    def on_train_batch_end(self, trainer: Any, svm: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.bar.update(len(batch[0]))

    def on_round_end(self, svm: LatentSVM) -> None:
        self.bar.set_postfix(objective=f"{svm.summary['objective']:.4g}", refresh=False)
        self.bar.close()


class RoundRecorder(RoundCallback):
    """Logs each round's figures, numbering rounds on through the stages, and saves the DPM as it then is."""

    def __init__(self, writer: SummaryWriter, checkpoint: Path) -> None:
        self.writer, self.checkpoint, self.rounds = writer, checkpoint, 0

    def on_round_end(self, svm: LatentSVM) -> None:
        self.rounds += 1
        for name, value in svm.summary.items():
            self.writer.add_scalar(f"rounds/{name}", value, self.rounds)
        self.writer.add_text("rounds/stage", svm.stage, self.rounds)
        self.writer.flush()
        save(svm.model, self.checkpoint)
