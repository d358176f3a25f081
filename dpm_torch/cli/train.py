"""`train.py` and `dpm-train`."""

import contextlib
import copy
import json
import logging
import re
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from omegaconf import DictConfig

from dpm_torch.cache import digest
from dpm_torch.cli.datasets import fetch_dataset
from dpm_torch.cli.launching import launched
from dpm_torch.cli.program import open_cache, output_folder, run_program, use_cache, wants_compiling
from dpm_torch.cli.runs import MODEL, claimed, flattened, resolved
from dpm_torch.cli.tasks import TASKS
from dpm_torch.data.images import fingerprint
from dpm_torch.data.samples import Dataset
from dpm_torch.data.writers import as_json
from dpm_torch.errors import InputError, require
from dpm_torch.features.choices import make_extractor
from dpm_torch.models.saving import model_file
from dpm_torch.storage.run_folder import CHECKPOINT, RESUME, RunFolder
from dpm_torch.tasks.output import METRICS, Output
from dpm_torch.tasks.run import Run
from dpm_torch.training.checkpoints import remove_checkpoints
from dpm_torch.training.latent_svm import Terminated
from dpm_torch.training.team import Team
from dpm_torch.viz.board import Board
from dpm_torch.viz.tables import percent_table

_DATA_KEY = f"{RESUME}/data"


def train(config: DictConfig) -> None:
    """Train, save the model, and score it."""
    for name in "lightning.pytorch", "lightning.fabric":
        logging.getLogger(name).setLevel(logging.WARNING)
    if not isinstance(config.seed, int) or not 0 <= config.seed < 2**32:
        raise InputError(f"seed must be a whole number from 0 to 2^32 - 1, not {config.seed}")
    with launched(config) as (team, device):
        fetch_dataset(config, team)
        (_train if config.dataset.splits == 1 else _train_splits)(config, team, device)


def _train(config: DictConfig, team: Team, device: torch.device) -> None:
    cache, extractor = open_cache(config), make_extractor(**config.features)
    task = TASKS[config.task.name](config)
    exports, result_files = task.check(config, True, team)
    dataset = task.dataset
    compiled = wants_compiling(config.compile, len(dataset.train), task.photos_to_repay_compiling)
    planned = [MODEL, CHECKPOINT, _DATA_KEY, *result_files]
    with (
        _claimed(config, team, planned, [*exports, RESUME]) as (folder, files),
        contextlib.closing(Board(folder / "tensorboard" if files else None)) as board,
    ):
        _hold_to_data(folder, files, dataset, team)
        where = str(device) if team.size == 1 else f"{team.size} processes"
        print(f"Training on {len(dataset.train):,} photos of {len(dataset.classes)} classes, on {where}, into {folder}")
        use_cache(extractor, cache)
        started = time.monotonic()
        model = task.train(extractor, Run(folder, files, cache, board, device, compiled, config.seed, team))
        team.gather(None)
        if files is None:
            return
        print(f"Saved {files.write(MODEL, model_file(model))}, after {time.monotonic() - started:,.0f} s")
        if figures := task.report(model, Output(files, exports), board):
            chosen = flattened(resolved(config)).items()
            plain = {key: value if isinstance(value, int | float) else _as_text(value) for key, value in chosen}
            board.log(lambda writer: writer.add_hparams(plain, figures, run_name="."))
        remove_checkpoints(folder / RESUME)
        files.remove(_DATA_KEY)


def _as_text(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()


@contextlib.contextmanager
def _claimed(
    config: DictConfig, team: Team, files: Sequence[str], subfolders: Sequence[str]
) -> Iterator[tuple[Path, RunFolder | None]]:
    """The job's folder, which the first process chooses, locks and writes."""
    with contextlib.ExitStack() as stack:
        folder = None
        if team.leads:
            path = output_folder(config, config.task.name, config.dataset.name)
            folder = stack.enter_context(claimed(path, config, files, subfolders))
        path = Path(str(team.gather(folder and folder.path)[0]))
        try:
            yield path, folder
        except Terminated:
            if folder and not re.fullmatch(r"split_\d+", path.name):
                print(f"\nStopped. The same command with output_dir={path} resumes the training.", file=sys.stderr)
            raise


def _hold_to_data(folder: Path, files: RunFolder | None, dataset: Dataset, team: Team) -> None:
    """Refuse to resume a training whose photos or labels have changed."""
    keys = team.map(lambda s: (fingerprint(s.path), s.labels, s.also_shows, s.instances), dataset.train, "hashing")
    path, key = folder / _DATA_KEY, digest(keys).encode()
    if files:
        started = any(path.parent.glob("stage_*/state*"))
        advice = f"Choose another output_dir, or remove {path.parent} to start over."
        require(
            not started or path.read_bytes() == key, f"{folder} holds an unfinished training on other data. {advice}"
        )
        files.write(_DATA_KEY, key)
    team.gather(None)
    require(path.exists(), f"every node must see the folder {folder}")


def _train_splits(config: DictConfig, team: Team, device: torch.device) -> None:
    """A run for each seed, in subfolders; then each figure's mean, and as `<name>_std` its standard deviation."""
    count = config.dataset.splits
    require(isinstance(count, int) and count > 1, f"dataset.splits must be a whole number from 1 up, not {count}")
    seeds = range(config.dataset.seed, config.dataset.seed + count)
    with _claimed(config, team, [METRICS], [f"split_{seed}" for seed in seeds]) as (folder, files):
        runs = []
        for seed in seeds:
            split_folder, split_config = folder / f"split_{seed}", copy.deepcopy(config)
            split_config.dataset.seed, split_config.dataset.splits = seed, 1
            split_config.output_dir = str(split_folder)
            # An unfinished job keeps its finished splits. A finished one starts over.
            done = (split_folder / MODEL).exists() and not (split_folder / _DATA_KEY).exists()
            if team.gather(not done or (folder / METRICS).exists())[0]:
                _train(split_config, team, device)
            runs += [json.loads(path.read_bytes()) for path in split_folder.glob(METRICS) if files]
        if files:
            _write_means(runs, files)


def _write_means(runs: Sequence[dict[str, float]], files: RunFolder) -> None:
    require(runs, "the splits have no test photos, so there is nothing to average")
    figures = {name: [run[name] for run in runs] for name in runs[0] if all(name in run for run in runs)}
    rows = {name: [statistics.mean(values), statistics.stdev(values)] for name, values in figures.items()}
    spreads = {re.sub("/|$", r"_std\g<0>", name, count=1): spread for name, (_, spread) in rows.items()}
    path = files.write(METRICS, as_json({name: mean for name, (mean, _) in rows.items()} | spreads))
    shown = {name: row for name, row in rows.items() if "/" not in name or "_at_" not in name}
    print(f"\n{percent_table([f'{len(runs)} splits, in %', 'mean', 'spread'], shown)}\n\nSaved {path}")


def main() -> None:
    run_program("train", train)


if __name__ == "__main__":
    main()
