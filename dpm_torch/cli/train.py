"""`train.py` and `dpm-train`."""

import copy
import json
import logging
import re
import statistics
import tempfile
import time
from pathlib import Path

import torch
from omegaconf import DictConfig
from torch.utils.tensorboard import SummaryWriter

from dpm_torch.cache import digest
from dpm_torch.cli.datasets import checked, fetch_dataset
from dpm_torch.cli.launching import launched
from dpm_torch.cli.program import chosen_exports, open_cache, output_folder, run_program, use_cache, wants_compiling
from dpm_torch.cli.runs import MODEL, RESULTS, claim, flattened, resolved
from dpm_torch.cli.tasks import TASKS
from dpm_torch.data.images import fingerprint, mark
from dpm_torch.data.samples import Dataset
from dpm_torch.data.writers import write_json
from dpm_torch.errors import InputError, require
from dpm_torch.features.choices import make_extractor
from dpm_torch.files import write_atomically
from dpm_torch.models.saving import save
from dpm_torch.tasks.output import Output
from dpm_torch.tasks.run import CHECKPOINT, RESUME, Run
from dpm_torch.training.team import Team
from dpm_torch.viz.tables import percent_table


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
    exports = chosen_exports(config, task.writes_boxes, task.writes_masks)
    task.dataset = dataset = checked(
        task.dataset, task.dataset.train + task.scored_photos, config.dataset.skip_bad, team
    )
    compiled = wants_compiling(config.compile, len(dataset.train), task.photos_to_repay_compiling)
    folder = _claimed(config, team, [*exports, RESUME])
    _hold_to_data(folder, dataset, team)
    where = str(device) if team.size == 1 else f"{team.size} processes"
    print(f"Training on {len(dataset.train):,} photos of {len(dataset.classes)} classes, on {where}, into {folder}")

    use_cache(extractor, cache)
    with (
        tempfile.TemporaryDirectory() as unread,
        SummaryWriter(str(folder / "tensorboard") if team.leads else unread) as writer,
    ):
        started = time.monotonic()
        model = task.train(extractor, Run(folder, cache, writer, device, compiled, config.seed, team))
        team.gather(None)
        if not team.leads:
            return
        save(model, folder / MODEL)
        print(f"Saved {folder / MODEL}, after {time.monotonic() - started:,.0f} s")
        if figures := task.report(model, Output(folder, exports), writer):
            chosen = flattened(resolved(config)).items()
            plain = {key: value if isinstance(value, int | float) else str(value) for key, value in chosen}
            writer.add_hparams(plain, figures, run_name=".")
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as bin_:  # in one step, since a kill must not leave half
        (folder / RESUME).replace(Path(bin_, RESUME))


def _claimed(config: DictConfig, team: Team, subfolders: list[str]) -> Path:
    """The job's folder, which the first process chooses."""
    folder = None
    if team.leads:
        folder = output_folder(config, config.task.name, config.dataset.name)
        claim(folder, config, [CHECKPOINT, f"{RESUME}/stage_0", *RESULTS], subfolders)
    return Path(str(team.gather(folder)[0]))


def _hold_to_data(folder: Path, dataset: Dataset, team: Team) -> None:
    """Refuse to resume a training whose photos or labels have changed."""
    keys = team.map(lambda s: (fingerprint(s.path), s.labels, s.also_shows, s.instances), dataset.train, "hashing")
    path, key = folder / RESUME / "data", digest(keys).encode()
    if team.leads:
        started = any(path.parent.glob("stage_*/state*"))
        advice = f"Choose another output_dir, or remove {path.parent} to start over."
        require(
            not started or path.read_bytes() == key, f"{folder} holds an unfinished training on other data. {advice}"
        )
        mark(path.parent)
        write_atomically(path, key)
    team.gather(None)
    require(path.exists(), f"every node must see the folder {folder}")


def _train_splits(config: DictConfig, team: Team, device: torch.device) -> None:
    """A run for each seed, in subfolders; then each figure's mean, and as `<name>_std` its standard deviation."""
    count = config.dataset.splits
    require(isinstance(count, int) and count > 1, f"dataset.splits must be a whole number from 1 up, not {count}")
    folder, runs = _claimed(config, team, []), []
    for seed in range(config.dataset.seed, config.dataset.seed + count):
        own = copy.deepcopy(config)
        own.dataset.seed, own.dataset.splits, own.output_dir = seed, 1, str(folder / f"split_{seed}")
        # An unfinished job keeps its finished splits. A finished one starts over.
        done = (Path(own.output_dir) / "report.html").exists() and not (Path(own.output_dir) / RESUME).exists()
        if team.gather(not done or (folder / "metrics.json").exists())[0]:
            _train(own, team, device)
        runs += [json.loads(path.read_bytes()) for path in Path(own.output_dir).glob("metrics.json")]
    if not team.leads:
        return
    require(runs, "the splits have no test photos, so there is nothing to average")
    figures = {name: [run[name] for run in runs] for name in runs[0] if all(name in run for run in runs)}
    rows = {name: [statistics.mean(own), statistics.stdev(own)] for name, own in figures.items()}
    spreads = {re.sub("/|$", r"_std\g<0>", name, count=1): spread for name, (_, spread) in rows.items()}
    write_json(folder / "metrics.json", {name: mean for name, (mean, _) in rows.items()} | spreads)
    shown = {name: own for name, own in rows.items() if "/" not in name or "_at_" not in name}
    print(f"\n{percent_table([f'{count} splits, in %', 'mean', 'spread'], shown)}\n\nSaved {folder / 'metrics.json'}")


def main() -> None:
    run_program("train", train)


if __name__ == "__main__":
    main()
