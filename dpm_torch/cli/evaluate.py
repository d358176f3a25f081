"""`evaluate.py` and `dpm-evaluate`."""

import contextlib
import shlex
import sys
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from dpm_torch.cli.datasets import fetch_dataset
from dpm_torch.cli.program import (
    RUNS,
    as_paths,
    choose_device,
    open_cache,
    output_folder,
    run_program,
    set_resolution,
    tune,
    use_cache,
)
from dpm_torch.cli.runs import claimed, newest_model
from dpm_torch.cli.tasks import TASKS
from dpm_torch.errors import InputError, require
from dpm_torch.models.saving import bundled_models, load
from dpm_torch.tasks.output import Output
from dpm_torch.training.team import Team
from dpm_torch.viz.board import Board


def evaluate(config: DictConfig) -> None:
    """Score a model on a data set, and print the paper's tables."""
    require(config.dataset.splits == 1, "a model belongs to one split: give dataset.seed=, and not dataset.splits=")
    paths, origin = _choose_model(config)
    model, names = load(paths), ", ".join(map(str, paths))
    kind = TASKS[config.task.name]
    require(isinstance(model, kind.models), f"{names} is not a model for task={config.task.name}")
    print(f"Evaluating {names}{origin}")
    model.to(choose_device(config.device))
    set_resolution(model, config.resolution)
    use_cache(model, open_cache(config))
    fetch_dataset(config, Team())
    task = kind(config)
    exports, result_files = task.check(config, False, Team())
    require(task.scored_photos, f"{task.dataset.name} has no test photos with true labels")
    tune(model, config, len(task.scored_photos), task.scores_to_repay_compiling)

    sources = [str(path.resolve() if path.exists() else path) for path in paths]
    config.model = sources if len(sources) > 1 else sources[0]
    path = output_folder(config, "evaluate", task.dataset.name)
    with (
        claimed(path, config, result_files, exports) as folder,
        contextlib.closing(Board(path / "tensorboard")) as board,
    ):
        task.report(model, Output(folder, exports), board)


def _choose_model(config: DictConfig) -> tuple[list[Path], str]:
    """The model's files, and why those."""
    if config.model is not None:
        return as_paths(config.model), ""
    if path := newest_model(config):
        return [path], ", the newest run of this task and data set"
    if config.task.name == "localize" and not config.task.ignore_pose and config.dataset.name in bundled_models():
        return [Path(config.dataset.name)], ", the bundled model"
    detectors = [name for name in bundled_models() if not name.startswith("pascal07")]
    names = list(config.dataset.classes or detectors)
    if config.task.name in ("detect", "shape") and config.dataset.name == "pascal07" and set(names) <= set(detectors):
        return list(map(Path, names)), ", the bundled models"
    program = "python train.py" if Path(sys.argv[0]).suffix == ".py" else "dpm-train"
    overrides = HydraConfig.get().overrides.task
    same = [override for override in overrides if override.startswith(("dataset.", "ablation=", "task.ignore"))]
    command = shlex.join([f"task={config.task.name}", f"dataset={config.dataset.name}", *same])
    raise InputError(
        f"{RUNS}/ has no model for this task and data set. Give model=FILE, or run:\n  {program} {command}"
    )


def main() -> None:
    run_program("evaluate", evaluate)
