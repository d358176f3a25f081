"""What a training needs in order to go on after its last finished round.

A resumed job runs all of its steps again, and they are deterministic. But each stage of latent SVM training is first
restored as far as it got, so the finished ones cost nothing.
"""

import contextlib
import re
from pathlib import Path

import safetensors.torch
from torch import Tensor

from dpm_torch.errors import InputError
from dpm_torch.files import DRAFT_NAME, write_atomically
from dpm_torch.training.latent_svm import LatentSVM, RoundCallback

_EXAMPLES_NAME = re.compile(r"round_(\d+)_class_\d+\.safetensors")


class Checkpoint(RoundCallback):
    """One stage's, in a folder that all processes see: a file for each class's examples, and one for the rest.

    The latter is written last, and names the round whose examples count. So a kill at any moment leaves a whole round.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.state = folder, folder / "state.safetensors"

    def restore(self, svm: LatentSVM) -> None:
        """Bring a new module to where the stage got, if it had begun."""
        if not self.state.exists():
            return
        try:
            svm.restore(safetensors.torch.load_file(self.state))
            for label, cache in svm.caches.items() if not svm.finished else ():
                if svm.team.owner(label) == svm.team.rank:
                    cache.restore(safetensors.torch.load_file(self._examples(svm, label), str(svm.model.device)))
        except (safetensors.SafetensorError, FileNotFoundError, KeyError, RuntimeError) as error:
            advice = f"Remove {self.folder.parent} to start over."
            raise InputError(f"the checkpoint in {self.folder} is damaged ({error}). {advice}") from error

    def on_round_end(self, svm: LatentSVM) -> None:
        for label, cache in svm.caches.items() if not svm.finished else ():
            if svm.team.owner(label) == svm.team.rank:
                _write(self._examples(svm, label), cache.state())
        svm.team.gather(None)  # wait for all of those
        if svm.team.leads:
            _write(self.state, svm.state())
            for path in self.folder.iterdir():
                if (name := _EXAMPLES_NAME.fullmatch(path.name)) and int(name[1]) < svm.round:
                    path.unlink()

    def _examples(self, svm: LatentSVM, label: int) -> Path:
        return self.folder / f"round_{svm.round}_class_{label}.safetensors"


def remove_checkpoints(folder: Path) -> None:
    """Remove each `stage_<n>` below a folder, but for files that are not a checkpoint's.

    The last stage goes first, so what a kill leaves is an earlier state of the same training.
    """
    stages = [path for path in folder.glob("stage_*") if path.name.removeprefix("stage_").isdigit()]
    for stage in sorted(stages, key=lambda path: -int(path.name.removeprefix("stage_"))):
        Checkpoint(stage).state.unlink(missing_ok=True)
        for path in stage.iterdir():
            if _EXAMPLES_NAME.fullmatch(path.name) or DRAFT_NAME.fullmatch(path.name):
                path.unlink()
        with contextlib.suppress(OSError):
            stage.rmdir()


def _write(path: Path, tensors: dict[str, Tensor]) -> None:
    write_atomically(path, safetensors.torch.save({name: own.cpu().contiguous() for name, own in tensors.items()}))
