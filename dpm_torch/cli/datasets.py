"""From `dataset=` to samples."""

from collections.abc import Sequence
from dataclasses import replace

from omegaconf import DictConfig

from dpm_torch.cli.program import as_path, as_settings
from dpm_torch.data.downloads import download
from dpm_torch.data.images import photo_fault, upright_size
from dpm_torch.data.readers import read_samples, require_sound
from dpm_torch.data.readers.settings import DatasetSettings
from dpm_torch.data.samples import Dataset, Sample
from dpm_torch.data.splits import hold_out
from dpm_torch.errors import InputError, require
from dpm_torch.training.team import Team

_DEFAULT_HOLD_OUT = 0.2


def fetch_dataset(config: DictConfig, team: Team) -> None:
    """Download the set, if that is asked for."""
    settings = as_settings(DatasetSettings, config.dataset)
    if settings.download and settings.root is not None and team.leads:
        download(settings.name, settings.root_path)
    team.gather(None)


def read_dataset(config: DictConfig) -> Dataset:
    """The chosen classes of the configured data set."""
    return read_samples(as_settings(DatasetSettings, config.dataset), as_path(config.cache_dir))


def with_test_set(dataset: Dataset, config: DictConfig, needed: bool = True) -> Dataset:
    """Hold out the share that `dataset.hold_out` asks for, or else the usual one if a needed test set is lacking."""
    share = _DEFAULT_HOLD_OUT if config.dataset.hold_out is None else config.dataset.hold_out
    if config.dataset.hold_out is not None or (needed and not dataset.test):
        return hold_out(dataset, share, config.dataset.seed)
    return dataset


def checked(dataset: Dataset, needed: Sequence[Sample], with_masks: bool, skip_bad: bool, team: Team) -> Dataset:
    """Read the `needed` photos, and perhaps their true masks, before the long work.

    One error lists every fault, unless those are to be skipped.
    """
    samples = {sample.path: sample for sample in needed}

    def fault(sample: Sample) -> str | None:
        return photo_fault(sample.path) or (_mask_fault(sample) if with_masks else None)

    faults = zip(samples, team.map(fault, list(samples.values()), "checking"), strict=True)
    classes = dataset.classes
    dataset = dataset.without({path: fault for path, fault in faults if fault})
    require_sound(dataset, skip_bad)
    if dataset.faults:
        print("\n  ".join([f"Skipping {len(dataset.faults):,} file(s):", *dataset.faults]))
        dataset = replace(dataset, notes=(*dataset.notes, f"{len(dataset.faults):,} bad file(s) were skipped"))
    if lost := sorted(set(classes) - set(dataset.classes)):
        print(f"That leaves no training photo of {', '.join(lost)}")
    require(dataset.classes, f"{dataset.name} has no class with training photos")
    return dataset


def _mask_fault(sample: Sample) -> str | None:
    if sample.masks is None or sample.model_labelled:
        return None
    try:
        has_its_size = sample.masks().shape[1:] == upright_size(sample.path)
    except InputError as error:
        return str(error)
    return None if has_its_size else f"the true masks of {sample.path} do not have its size"
