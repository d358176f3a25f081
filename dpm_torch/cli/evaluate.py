"""`evaluate.py` and `dpm-evaluate`."""

import shlex
import sys
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from torch.utils.tensorboard import SummaryWriter

from dpm_torch.cli.datasets import read_dataset
from dpm_torch.cli.program import RUNS, as_path, choose_device, output_folder, run_program, wants_compiling
from dpm_torch.cli.runs import claim, newest_model
from dpm_torch.data.images import check_photos
from dpm_torch.errors import InputError
from dpm_torch.models.saving import load
from dpm_torch.models.scene import SceneClassifier
from dpm_torch.tasks.scene_evaluation import evaluate_scenes, write_results

_PHOTOS_TO_REPAY_COMPILING = 2500


def evaluate(config: DictConfig) -> None:
    """Score a model on a data set's test photos, and print the paper's tables."""
    path = newest_model(config) if config.model is None else as_path(config.model)
    if path is None:
        program = "python train.py" if Path(sys.argv[0]).suffix == ".py" else "dpm-train"
        same = [override for override in HydraConfig.get().overrides.task if override.startswith("dataset.")]
        command = shlex.join([f"task={config.task.name}", f"dataset={config.dataset.name}", *same])
        raise InputError(
            f"{RUNS}/ has no model for this task and data set. Give model=FILE, or run:\n  {program} {command}"
        )
    model = load(path)
    if not isinstance(model, SceneClassifier):
        raise InputError(f"{path} is a detector, not a scene model")
    print(f"Evaluating {path}" + (", the newest run of this task and data set" if config.model is None else ""))
    model.to(choose_device(config.device))
    dataset = read_dataset(config)
    check_photos([sample.path for sample in dataset.test])
    if wants_compiling(config.compile, len(dataset.test), _PHOTOS_TO_REPAY_COMPILING):
        model.compile()

    config.model = str(path.resolve())
    folder = output_folder(config, "evaluate", dataset.name)
    claim(folder, config, ["metrics.json", "predictions.csv"])
    results = evaluate_scenes(model, dataset)
    with SummaryWriter(str(folder / "tensorboard")) as writer:
        write_results(results, folder, writer)
    print(f"\n{results.tables()}\n\nSaved {folder / 'metrics.json'}")


def main() -> None:
    run_program("evaluate", evaluate)
