"""What the commands share: starting Hydra, and reading the settings that all of them take."""

import itertools
import os
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import hydra
import torch
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from torch import nn

from dpm_torch.cache import Cache
from dpm_torch.cli.console import friendly_console
from dpm_torch.cli.mistakes import explain
from dpm_torch.data.exports import EXPORTS
from dpm_torch.errors import InputError, is_out_of_memory, require, require_within
from dpm_torch.features.backbones import Backbone
from dpm_torch.grouping.segments import cached_segment
from dpm_torch.models.dpm import DPM
from dpm_torch.models.saving import Model
from dpm_torch.models.scene import SceneClassifier
from dpm_torch.models.shape import ShapeModel

T = TypeVar("T")

# A wheel carries the configs inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
RUNS = Path("runs")

_PATH_KEYS = "images", "model", "output_dir", "cache_dir", "dataset.root", "dataset.annotations", "task.detector"
_LIST_ITEM = re.compile(r"""\s*('(?:[^'\\]|\\.)*'(?=\s*(?:,|$))|"(?:[^"\\]|\\.)*"(?=\s*(?:,|$))|[^,\s][^,]*)""")


def run_program(name: str, job: Callable[[DictConfig], None]) -> None:
    """Run `job` on `conf/<name>.yaml` and the command line. What is the user's to fix ends without a traceback."""

    def guarded(config: DictConfig) -> None:
        try:
            job(config)
        except (InputError, OSError) as error:
            sys.exit(f"error: {error}")
        except OmegaConfBaseException as error:
            sys.exit(f"error: {error.full_key}: {str(error).splitlines()[0]}")
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            sys.exit("error: out of memory. What was saved is kept, and a training resumes from its last round.")

    is_sweep = bool({"-m", "--multirun"} & set(sys.argv))  # then commas separate values
    sys.argv[1:] = (_with_quoted_names(argument, is_sweep) for argument in sys.argv[1:])
    if not is_sweep:
        sys.argv[1:] = map(_with_quoted_path, sys.argv[1:])
    os.environ["HYDRA_FULL_ERROR"] = "1"  # which lets its own errors through
    try:
        with friendly_console():
            hydra.main(str(CONF), name, version_base="1.3")(guarded)()
    except HydraException as error:
        sys.exit(f"error: {explain(error, CONF, name)}")


def _with_quoted_path(argument: str) -> str:
    """Hydra's grammar rejects accents, apostrophes and brackets in bare values, and file names have all of them."""
    key, _, value = argument.partition("=")
    if key not in _PATH_KEYS or value in ("", "null") or value[0] + value[-1] in ("''", '""', "[]"):
        return argument
    return f"{key}={_quoted(value)}"


def _with_quoted_names(argument: str, is_sweep: bool) -> str:
    """The same for the items of a list of classes or models, which may be in any script, and are always text."""
    key, _, value = argument.partition("=")
    is_list = value[:1] + value[-1:] == "[]"
    if not ((key == "dataset.classes" and value != "null") or (key == "model" and is_list)) or "${" in value:
        return argument
    if not is_list:
        return argument if is_sweep else f"{key}={_quoted_list(value)}"
    lists = value[1:-1].split("],[") if is_sweep else [value[1:-1]]
    return f"{key}={','.join(map(_quoted_list, lists))}"


def _quoted_list(items: str) -> str:
    names = (item.strip() for item in _LIST_ITEM.findall(items))
    quoted = (name if name[1:] and name[0] + name[-1] in ("''", '""') else _quoted(name) for name in names)
    return f"[{','.join(quoted)}]"


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.double).with_quotes()


def as_settings(kind: type[T], node: DictConfig) -> T:
    """A config node as a dataclass, with its types checked."""
    return cast(T, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(kind), node)))


def as_path(value: Any) -> Path:
    return Path(str(value)).expanduser()


def as_paths(value: Any) -> list[Path]:
    """One path, or a [list,of,them]."""
    return [as_path(own) for own in (value if isinstance(value, ListConfig) else [value])]


def choose_device(name: str | None) -> torch.device:
    """The named device, or else the GPU if there is one."""
    try:
        return torch.zeros(1, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"device={name} cannot be used: {str(error).splitlines()[0]}") from error


def wants_compiling(choice: Any, photos: int, enough: int) -> bool:
    """The `compile` setting, where `auto` means yes from `enough` photos up."""
    if choice not in ("auto", True, False):
        raise InputError(f"compile must be auto, true or false, not {choice}")
    return photos >= enough if choice == "auto" else bool(choice)


def tune(model: Model, config: DictConfig, photos: int, enough: int) -> None:
    """Apply the `compile` and `exhaustive` settings, for a job of so many photos."""
    if not isinstance(config.exhaustive, bool):
        raise InputError(f"exhaustive must be true or false, not {config.exhaustive}")
    for own in model.modules():
        if isinstance(own, DPM):
            own.exhaustive = config.exhaustive
    if wants_compiling(config.compile, photos, enough):
        model.compile()


def set_resolution(model: Model, resolution: Any) -> None:
    """Apply the `resolution` setting."""
    if resolution is None:
        return
    require(not isinstance(model, SceneClassifier), "resolution= is for detectors. A scene model has its own.")
    require_within("resolution", [resolution], 1, 10**6)
    for module in model.modules():
        if isinstance(module, DPM):
            module.resolution = resolution


def open_cache(config: DictConfig) -> Cache:
    """The configured cache. Within the data's folder it may only lie where no reader looks."""
    require_within("cache_gb", [config.cache_gb], 0, 10**9, whole=False)
    folder = as_path(config.cache_dir).resolve()
    if config.dataset.root is not None and folder.is_relative_to(root := as_path(config.dataset.root).resolve()):
        hidden = any(name.startswith(".") for name in folder.relative_to(root).parts)
        require(hidden, f"cache_dir={folder} lies in the data's folder, which is never written to. Choose another.")
    return Cache(folder, config.cache_gb * 1e9)


def use_cache(module: nn.Module, cache: Cache) -> None:
    """Let a model or an extractor keep its tokens and segments on disk."""
    for own in module.modules():
        if isinstance(own, Backbone):
            own.cache = cache
        elif isinstance(own, ShapeModel):
            own.segmenter = partial(cached_segment, cache)


def chosen_exports(config: DictConfig, boxes: bool, masks: bool) -> list[str]:
    """The `export` setting, for a job that gives `boxes`, and perhaps `masks`."""
    names = list(config.export) if isinstance(config.export, ListConfig) else [config.export]
    for name in map(str, names):
        require(name in EXPORTS, f"export takes any of {', '.join(EXPORTS)}, not {name}. COCO is always written.")
        what = (
            "masks, as task=shape does" if name == "png" else "boxes, as localize, shape and detectors' predictions do"
        )
        require(masks if name == "png" else boxes, f"export={name} needs a job that writes {what}")
    return names


def output_folder(config: DictConfig, *default: str) -> Path:
    """Make `output_dir`, or else a new folder below `runs/<default>`."""
    if config.output_dir is not None:
        as_path(config.output_dir).mkdir(parents=True, exist_ok=True)
        return as_path(config.output_dir)
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in itertools.count(1):
        folder = RUNS.joinpath(*default, stamp if attempt == 1 else f"{stamp}_{attempt}")
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return folder
