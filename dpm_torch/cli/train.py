"""`train.py` and `dpm-train`."""

import copy
import json
import logging
import re
import statistics
import time
from pathlib import Path

from omegaconf import DictConfig
from torch.utils.tensorboard import SummaryWriter

from dpm_torch.cli.program import as_path, choose_device, output_folder, run_program, wants_compiling
from dpm_torch.cli.runs import MODEL, RESULTS, claim, flattened, resolved
from dpm_torch.cli.tasks import TASKS
from dpm_torch.data.images import check_photos
from dpm_torch.data.writers import write_json
from dpm_torch.errors import InputError, require
from dpm_torch.features.extractors import make_extractor
from dpm_torch.models.saving import save
from dpm_torch.tasks.run import CHECKPOINT, Run
from dpm_torch.viz.tables import percent_table


def train(config: DictConfig) -> None:
    """Train, save the model, and score it."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    if (config.trainer.devices, config.trainer.num_nodes) != (1, 1):
        raise InputError("training runs in one process: trainer.devices and trainer.num_nodes must be 1")
    if not isinstance(config.seed, int) or not 0 <= config.seed < 2**32:
        raise InputError(f"seed must be a whole number from 0 to 2^32 - 1, not {config.seed}")
    if config.dataset.splits != 1:
        return _train_splits(config)
    task, device = TASKS[config.task.name](config), choose_device(config.device)
    dataset = task.dataset
    check_photos([sample.path for sample in dict.fromkeys(dataset.train + task.scored_photos)])
    compiled = wants_compiling(config.compile, len(dataset.train), task.photos_to_repay_compiling)
    folder = output_folder(config, config.task.name, dataset.name)
    claim(folder, config, [CHECKPOINT, *RESULTS])
    print(f"Training on {len(dataset.train):,} photos of {len(dataset.classes)} classes, on {device}, into {folder}")

    with SummaryWriter(str(folder / "tensorboard")) as writer:
        started = time.monotonic()
        run = Run(folder, as_path(config.cache_dir), writer, device, compiled, config.seed)
        model = task.train(make_extractor(**config.features), run)
        save(model, folder / MODEL)
        print(f"Saved {folder / MODEL}, after {time.monotonic() - started:,.0f} s")
        if figures := task.evaluate(model, folder, writer):
            chosen = flattened(resolved(config)).items()
            plain = {key: value if isinstance(value, int | float) else str(value) for key, value in chosen}
            writer.add_hparams(plain, figures, run_name=".")


def _train_splits(config: DictConfig) -> None:
    """A run for each seed, in subfolders; then each figure's mean, and as `<name>_std` its standard deviation."""
    count = config.dataset.splits
    require(isinstance(count, int) and count > 1, f"dataset.splits must be a whole number from 1 up, not {count}")
    folder, runs = output_folder(config, config.task.name, config.dataset.name), []
    claim(folder, config, RESULTS)
    for seed in range(config.dataset.seed, config.dataset.seed + count):
        own = copy.deepcopy(config)
        own.dataset.seed, own.dataset.splits, own.output_dir = seed, 1, str(folder / f"split_{seed}")
        train(own)
        runs += [json.loads(path.read_bytes()) for path in Path(own.output_dir).glob("metrics.json")]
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
