"""From `dataset=` to samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from omegaconf import DictConfig

from dpm_torch.cli.program import as_path, as_settings
from dpm_torch.data.box_sets import read_coco, read_voc, read_yolo
from dpm_torch.data.demo import read_demo
from dpm_torch.data.downloads import download
from dpm_torch.data.folders import read_folders
from dpm_torch.data.images import photo_fault
from dpm_torch.data.mit67 import read_mit67
from dpm_torch.data.samples import Dataset, Sample
from dpm_torch.data.shape_sets import read_ethz, read_inria_horses, read_pennfudan
from dpm_torch.data.splits import hold_out
from dpm_torch.data.voc import read_pascal07, read_pascal07_subset
from dpm_torch.errors import InputError, require, require_none
from dpm_torch.training.team import Team


@dataclass
class DatasetSettings:
    """See `conf/dataset/folder.yaml`."""

    name: str
    root: str | None
    annotations: str | None
    min_score: float | None
    skip_bad: bool
    download: bool
    classes: list[str] | None
    hold_out: float | None
    seed: int
    splits: int
    test_every: int


_DEFAULT_HOLD_OUT = 0.2
_BOX_READERS = {"voc": read_voc, "coco": read_coco, "yolo": read_yolo}
_SEEDED_READERS = {"ethz": read_ethz, "inria_horses": read_inria_horses, "pennfudan": read_pennfudan}


def fetch_dataset(config: DictConfig, team: Team) -> None:
    """Download the set, if that is asked for."""
    settings = as_settings(DatasetSettings, config.dataset)
    if settings.download and settings.root is not None and team.leads:
        download(settings.name, as_path(settings.root))
    team.gather(None)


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
    elif settings.name in _BOX_READERS:
        annotations = as_path(settings.annotations) if settings.annotations else None
        dataset = _BOX_READERS[settings.name](as_path(settings.root), annotations)
    elif settings.name in _SEEDED_READERS:
        dataset = _SEEDED_READERS[settings.name](as_path(settings.root), settings.seed)
    else:
        dataset = read_folders(as_path(settings.root), settings.name)
    if not dataset.classes or not set(settings.classes or ()) <= set(dataset.classes):
        _require_sound(dataset, settings.skip_bad)  # its faults may be why
    if settings.min_score is not None:
        dataset = dataset.above(settings.min_score)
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
        missing = {s.path: f"there is no photo {s.path}" for s in dataset.train if not s.path.is_file()}
        return hold_out(dataset.without(missing), share, config.dataset.seed)
    return dataset


def checked(dataset: Dataset, needed: Sequence[Sample], skip_bad: bool, team: Team) -> Dataset:
    """Read the `needed` photos before the long work. One error lists every fault, unless those are to be skipped."""
    paths = list(dict.fromkeys(sample.path for sample in needed))
    faults = zip(paths, team.map(photo_fault, paths, "checking"), strict=True)
    dataset = dataset.without({path: fault for path, fault in faults if fault})
    _require_sound(dataset, skip_bad)
    if dataset.faults:
        print("\n  ".join([f"Skipping {len(dataset.faults):,} file(s):", *dataset.faults]))
        dataset = replace(dataset, notes=(*dataset.notes, f"{len(dataset.faults):,} bad file(s) were skipped"))
    require(dataset.classes, f"{dataset.name} has no class with training photos")
    return dataset


def _require_sound(dataset: Dataset, skip_bad: bool) -> None:
    title = f"{len(dataset.faults):,} file(s) cannot be used. Mend them, or go on without by dataset.skip_bad=true:"
    require_none(() if skip_bad else dataset.faults, title)
