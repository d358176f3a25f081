"""Run folders: claiming one, and finding a finished one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from dpm_torch.cli.program import RUNS, as_path
from dpm_torch.data.images import MARKER, mark
from dpm_torch.errors import InputError, require
from dpm_torch.files import write_atomically

MODEL = "model.safetensors"
CONFIG = "config.yaml"
RESULTS = "metrics.json", "predictions.csv", "annotations.json", "report.html"

_HEADER = b"# The settings of a dpm_torch job.\n"
_NO_EFFECT_ON_RESULTS = "output_dir", "cache_dir", "cache_gb", "device", "compile", "trainer", "export", "draw"


def resolved(config: DictConfig) -> dict[str, Any]:
    """Plain values, with the data's folder absolute."""
    values: Any = OmegaConf.to_container(config, resolve=True)
    if "dataset" in values and values["dataset"]["root"] is not None:
        values["dataset"]["root"] = str(as_path(values["dataset"]["root"]).resolve())
    return values


def flattened(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under the dotted names that the command line uses."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def claim(folder: Path, config: DictConfig, results: Sequence[str], subfolders: Sequence[str]) -> None:
    """Record a job's settings in its folder, unless that would replace `results` made with other settings.

    The `subfolders` that it will fill must not be the user's.
    """
    ours = resolved(config)
    saved = folder / CONFIG
    old = _read(folder)
    require(
        old or not saved.exists(), f"{saved} is not a job's settings, and would be lost. Choose another output_dir."
    )
    for own in (folder / name for name in subfolders):
        is_ours = not own.exists() or (own / MARKER).exists() or (own.is_dir() and not any(own.glob("[!.]*")))
        require(is_ours, f"{own} is not a job's, and could be lost. Choose another output_dir.")
    if taken := [name for name in (MODEL, "split_0", *results) if (folder / name).exists()]:
        new = flattened(ours)
        known = {*old, "model"} if old else new  # an earlier release had fewer settings
        keys = sorted(
            key for key in known if key.split(".")[0] not in _NO_EFFECT_ON_RESULTS and key != "dataset.download"
        )
        if changed := [key for key in keys if old.get(key) != new.get(key)]:
            raise InputError(
                f"{folder} already holds {taken[0]} from a job with other settings ({', '.join(changed[:5])}). "
                "Choose another output_dir, or remove that one."
            )
    if not any(folder.iterdir()):  # a folder that holds the user's files stays theirs
        mark(folder)
    write_atomically(saved, _HEADER + OmegaConf.to_yaml(ours).encode())


def newest_model(config: DictConfig) -> Path | None:
    """The model of the last run below `runs/` that finished this task on this data set, on this split if any did."""

    def subject(flat: dict[str, Any]) -> list[Any]:
        keys = "task.name", "task.ignore_pose", "dataset.name", "dataset.root", "dataset.annotations", "dataset.classes"
        return [flat.get(key) for key in keys]

    wanted = subject(flattened(resolved(config)))
    models = [path for path in RUNS.rglob(MODEL) if subject(_read(path.parent)) == wanted]
    same_split = [path for path in models if _read(path.parent).get("dataset.seed") == config.dataset.seed]
    return max(same_split or models, key=lambda path: path.stat().st_mtime_ns, default=None)


def _read(folder: Path) -> dict[str, Any]:
    """The flattened settings of the job that ran in a folder; empty if none did."""
    if not (folder / CONFIG).is_file() or not (folder / CONFIG).read_bytes().startswith(_HEADER):
        return {}
    values: Any = OmegaConf.to_container(OmegaConf.load(folder / CONFIG))
    return flattened(values)
