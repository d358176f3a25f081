"""Run folders: claiming one, and finding a finished one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from dpm_torch.cli.program import RUNS, as_path
from dpm_torch.data.exports import EXPORTS
from dpm_torch.errors import InputError
from dpm_torch.storage.run_folder import CHECKPOINT, RESUME, RunFolder, locked
from dpm_torch.tasks.output import ANNOTATIONS, METRICS, PREDICTIONS, REPORT

MODEL = "model.safetensors"
CONFIG = "config.yaml"

_RESULTS = MODEL, "split_0", CHECKPOINT, f"{RESUME}/stage_0", METRICS, PREDICTIONS, ANNOTATIONS, REPORT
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


def export_files(exports: Sequence[str], file_names: Sequence[str]) -> list[str]:
    """The files that some exports will write for some photos."""
    return [f"{export}/{name}" for export in exports for name in EXPORTS[export].names(file_names)]


@contextmanager
def claimed(path: Path, config: DictConfig, files: Sequence[str], subfolders: Sequence[str]) -> Iterator[RunFolder]:
    """Lock a job's folder, and record its settings there.

    The job is refused if the folder holds results made with other settings, or if the `files` that it will write, or
    the `subfolders` that it will fill, are anyone else's.
    """
    with locked(path) as folder:
        ours, earlier = resolved(config), _read(path) if folder.ledger.is_unchanged(CONFIG) else {}
        if taken := [name for name in _RESULTS if (path / name).exists()]:
            new = flattened(ours)
            keys = sorted(key for key in {*earlier, "model"} if earlier and _affects_results(key))
            if changed := [key for key in keys if earlier.get(key) != new.get(key)]:
                raise InputError(
                    f"{path} already holds {taken[0]} from a job with other settings ({', '.join(changed[:5])}). "
                    "Choose another output_dir, or remove that one."
                )
            if not (path / CONFIG).exists() and (ours_too := set(taken).intersection(folder.ledger.files())):
                raise InputError(f"{path} holds {min(ours_too)} without its {CONFIG}. Choose another output_dir.")
        folder.reserve([CONFIG, *files], subfolders)
        folder.write(CONFIG, _HEADER + OmegaConf.to_yaml(ours).encode())
        yield folder


def _affects_results(key: str) -> bool:
    return key.split(".")[0] not in _NO_EFFECT_ON_RESULTS and key != "dataset.download"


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
