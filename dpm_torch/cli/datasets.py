"""From `dataset=` to samples."""

from dataclasses import dataclass, replace

from omegaconf import DictConfig

from dpm_torch.cli.program import as_path, as_settings
from dpm_torch.data.box_sets import read_coco, read_voc, read_yolo
from dpm_torch.data.demo import read_demo
from dpm_torch.data.folders import read_folders
from dpm_torch.data.mit67 import read_mit67
from dpm_torch.data.samples import Dataset
from dpm_torch.data.shape_sets import read_ethz, read_inria_horses, read_pennfudan
from dpm_torch.data.splits import hold_out
from dpm_torch.data.voc import read_pascal07, read_pascal07_subset
from dpm_torch.errors import InputError, require


@dataclass
class DatasetSettings:
    """See `conf/dataset/folder.yaml`."""

    name: str
    root: str | None
    annotations: str | None
    classes: list[str] | None
    hold_out: float | None
    seed: int
    splits: int
    test_every: int


_DEFAULT_HOLD_OUT = 0.2
_SEEDED_READERS = {"ethz": read_ethz, "inria_horses": read_inria_horses, "pennfudan": read_pennfudan}


def read_dataset(config: DictConfig) -> Dataset:
    """The chosen classes of the configured data set."""
    settings = as_settings(DatasetSettings, config.dataset)
    if settings.name == "demo":
        dataset = read_demo(as_path(config.cache_dir), settings.seed)
    elif settings.root is None:
        raise InputError(f"dataset={settings.name} needs dataset.root=, the folder of its photos")
    elif settings.name == "mit67":
        dataset = read_mit67(as_path(settings.root))
    elif settings.name == "pascal07":
        dataset = read_pascal07(as_path(settings.root))
    elif settings.name in ("pascal07_6x2", "pascal07_all"):
        dataset = read_pascal07_subset(as_path(settings.root), settings.name)
    elif settings.name == "coco":
        dataset = read_coco(as_path(settings.root), as_path(settings.annotations) if settings.annotations else None)
    elif settings.name in ("voc", "yolo"):
        dataset = (read_voc if settings.name == "voc" else read_yolo)(as_path(settings.root))
    elif settings.name in _SEEDED_READERS:
        dataset = _SEEDED_READERS[settings.name](as_path(settings.root), settings.seed)
    else:
        dataset = read_folders(as_path(settings.root), settings.name)
    if settings.classes is not None:
        dataset = dataset.only(settings.classes)
    require(dataset.classes, f"{dataset.name} has no class with training photos")
    require(settings.test_every >= 1, f"dataset.test_every must be at least 1, not {settings.test_every}")
    if settings.test_every > 1:
        notes = *dataset.notes, f"one test photo in {settings.test_every}"
        dataset = replace(dataset, test=dataset.test[:: settings.test_every], notes=notes)
    return dataset


def with_test_set(dataset: Dataset, config: DictConfig, needed: bool = True) -> Dataset:
    """Hold out the share that `dataset.hold_out` asks for, or else the usual one if a needed test set is lacking."""
    share = _DEFAULT_HOLD_OUT if config.dataset.hold_out is None else config.dataset.hold_out
    if config.dataset.hold_out is not None or (needed and not dataset.test):
        return hold_out(dataset, share, config.dataset.seed)
    return dataset
