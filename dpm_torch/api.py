"""The functions that `import dpm_torch` offers besides the models."""

import os
import warnings
from dataclasses import fields
from pathlib import Path
from typing import Any

from dpm_torch.data.downloads import download
from dpm_torch.data.readers import read_samples, require_sound
from dpm_torch.data.readers.settings import DatasetSettings
from dpm_torch.data.samples import Dataset
from dpm_torch.data.splits import hold_out
from dpm_torch.errors import Notice, require

_PUBLIC_FOLDERS = {  # below $DPM_DATA
    "scene15": "scene15",
    "mit67": "mit67",
    "pascal07": "VOCdevkit/VOC2007",
    "pascal07_6x2": "VOCdevkit/VOC2007",
    "pascal07_all": "VOCdevkit/VOC2007",
    "ethz": "ethz_shape",
    "inria_horses": "inria_horses",
    "pennfudan": "PennFudanPed",
}


def read_dataset(name: str, root: str | os.PathLike[str] | None = None, **settings: Any) -> Dataset:
    """Read a data set as the commands do.

    Args:
        name: Any `dataset=` choice, such as "folder", "voc", "coco", "yolo" or "pascal07".
        root: Its folder. That of a public set is below `$DPM_DATA` by default.
        settings: Any of `dataset.*`, such as `classes=["horse"]` or `hold_out=0.2`.

    Returns:
        Its `classes`, its `train` and `test` samples, and the files that were `passed_over`. Nothing is held out
        unless that is asked for.
    """
    known = [field.name for field in fields(DatasetSettings) if field.name not in ("name", "root", "splits")]
    for key in settings:
        require(key in known, f"there is no setting {key}. read_dataset takes: {', '.join(known)}")
    require(not isinstance(settings.get("classes"), str), "classes must be a list of names")
    if root is None and name in _PUBLIC_FOLDERS:
        root = Path(os.environ.get("DPM_DATA", "data"), _PUBLIC_FOLDERS[name])
    chosen = DatasetSettings(name, None if root is None else os.fspath(root), **settings)
    if chosen.download and chosen.root is not None:
        download(name, chosen.root_path)
    cache_folder = os.environ.get("DPM_CACHE") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "dpm_torch")
    dataset = read_samples(chosen, Path(cache_folder).expanduser())
    require_sound(dataset, chosen.skip_bad)
    if dataset.faults:
        warnings.warn(f"{len(dataset.faults):,} file(s) were skipped. `faults` says why.", Notice, stacklevel=2)
    return dataset if chosen.hold_out is None else hold_out(dataset, chosen.hold_out, chosen.seed)
