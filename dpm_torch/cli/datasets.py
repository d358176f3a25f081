"""From `dataset=` to samples."""

from dataclasses import dataclass

from omegaconf import DictConfig

from dpm_torch.cli.program import as_path, as_settings
from dpm_torch.data.demo import read_demo
from dpm_torch.data.folders import hold_out, read_folders
from dpm_torch.data.mit67 import read_mit67
from dpm_torch.data.samples import Dataset
from dpm_torch.errors import InputError


@dataclass
class DatasetSettings:
    """See `conf/dataset/folder.yaml`."""

    name: str
    root: str | None
    classes: list[str] | None
    hold_out: float | None
    seed: int


_DEFAULT_HOLD_OUT = 0.2


def read_dataset(config: DictConfig) -> Dataset:
    """The chosen classes of the configured data set, with a test set held out if it has none."""
    settings = as_settings(DatasetSettings, config.dataset)
    if settings.name == "demo":
        dataset = read_demo(as_path(config.cache_dir), settings.seed)
    elif settings.root is None:
        raise InputError(f"dataset={settings.name} needs dataset.root=, the folder that holds one folder a class")
    elif settings.name == "mit67":
        dataset = read_mit67(as_path(settings.root))
    else:
        dataset = read_folders(as_path(settings.root), settings.name)
    if settings.classes is not None:
        dataset = dataset.only(settings.classes)
    if settings.hold_out is not None:
        return hold_out(dataset, settings.hold_out, settings.seed)
    return dataset if dataset.test else hold_out(dataset, _DEFAULT_HOLD_OUT, settings.seed)
