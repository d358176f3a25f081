"""`train.py` and `dpm-train`."""

import logging

from omegaconf import DictConfig
from torch.utils.tensorboard import SummaryWriter

from dpm_torch.cli.datasets import read_dataset
from dpm_torch.cli.program import as_path, as_settings, choose_device, output_folder, run_program, wants_compiling
from dpm_torch.cli.runs import MODEL, claim, flattened, resolved
from dpm_torch.data.images import check_photos
from dpm_torch.errors import InputError
from dpm_torch.features.extractors import make_extractor
from dpm_torch.models.saving import save
from dpm_torch.tasks.run import Run
from dpm_torch.tasks.scene import CHECKPOINT, SceneSettings, train_scenes
from dpm_torch.tasks.scene_evaluation import evaluate_scenes, write_results

_PHOTOS_TO_REPAY_COMPILING = 1000


def train(config: DictConfig) -> None:
    """Train, save the model, and score it on the test photos."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    if (config.trainer.devices, config.trainer.num_nodes) != (1, 1):
        raise InputError("training runs in one process: trainer.devices and trainer.num_nodes must be 1")
    if not isinstance(config.seed, int) or not 0 <= config.seed < 2**32:
        raise InputError(f"seed must be a whole number from 0 to 2^32 - 1, not {config.seed}")
    settings, device = as_settings(SceneSettings, config.task), choose_device(config.device)
    dataset = read_dataset(config)
    check_photos([sample.path for sample in dataset.train + dataset.test])
    compiled = wants_compiling(config.compile, len(dataset.train), _PHOTOS_TO_REPAY_COMPILING)
    folder = output_folder(config, settings.name, dataset.name)
    claim(folder, config, [CHECKPOINT, "metrics.json", "predictions.csv"])
    print(f"Training on {len(dataset.train):,} photos of {len(dataset.classes)} classes, on {device}, into {folder}")

    with SummaryWriter(str(folder / "tensorboard")) as writer:
        run = Run(folder, as_path(config.cache_dir), writer, device, compiled, config.seed)
        model = train_scenes(dataset.train, settings, make_extractor(**config.features), run)
        save(model, folder / MODEL)
        if dataset.test:
            results = evaluate_scenes(model, dataset)
            write_results(results, folder, writer)
            chosen = flattened(resolved(config)).items()
            plain = {key: value if isinstance(value, int | float) else str(value) for key, value in chosen}
            writer.add_hparams(plain, results.headline(), run_name=".")
            print(f"\n{results.tables()}\n")
    print(f"Saved {folder / MODEL}")


def main() -> None:
    run_program("train", train)


if __name__ == "__main__":
    main()
