"""The model file: tensors in safetensors, with everything else as JSON in its header. Nothing is unpickled."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from dpm_torch.errors import InputError, require
from dpm_torch.features.choices import make_extractor
from dpm_torch.features.layouts import FittedLayout, Layout, SlidingLayout
from dpm_torch.files import write_atomically
from dpm_torch.grouping.groups import Grouping
from dpm_torch.models.class_maps import ClassMaps
from dpm_torch.models.component import Component
from dpm_torch.models.dpm import DPM
from dpm_torch.models.kernel_svm import KernelSVM
from dpm_torch.models.localizer import Localizer
from dpm_torch.models.masked import MaskedFilters
from dpm_torch.models.rules import PlacementRule
from dpm_torch.models.scene import SceneClassifier, linear_probe
from dpm_torch.models.shape import Rescoring, ShapeModel
from dpm_torch.models.silhouettes import ShapePrior

FORMAT_VERSION = 4
BUNDLED = Path(__file__).parents[1] / "bundled"

Model = DPM | Localizer | SceneClassifier | ShapeModel
Source = str | PathLike[str]

_MOST_EMPTY = 4096
_LAYOUTS = {"sliding": SlidingLayout, "fitted": FittedLayout}


def detector_of(model: Model) -> DPM:
    """Any model's DPM."""
    return model if isinstance(model, DPM) else model.dpm


def save(model: Model, path: Source, half: bool = False) -> None:
    """Write a model that `load` reads back whole; with `half`, its filters rounded to half precision."""
    write_atomically(Path(path), model_file(model, half))


def model_file(model: Model, half: bool = False) -> bytes:
    """What `save` writes."""
    header, tensors = _described(detector_of(model))
    header = {"format_version": FORMAT_VERSION, "kind": "dpm"} | header
    if isinstance(model, SceneClassifier):
        kernels = {name: {"gamma": own.gamma} if name != "probe" else {} for name, own in model.baselines.items()}
        header |= {"kind": "scene", "baselines": kernels}
        tensors |= {"vocabulary": model.vocabulary, "trained_on": model.trained_on}
        tensors |= model.baselines.state_dict(prefix="baselines.")
    elif isinstance(model, Localizer):
        earlier = [_described(stage, f"stages.{index}.") for index, stage in enumerate(model.stages[:-1])]
        header |= {"kind": "localizer", "edge_energy": model.edge_energy, "stages": [own for own, _ in earlier]}
        tensors |= {name: tensor for _, own in earlier for name, tensor in own.items()}
        tensors |= {} if model.maps is None else model.maps.state_dict(prefix="maps.")
    elif isinstance(model, ShapeModel):
        header |= {
            "kind": "shape",
            "grouping": asdict(model.grouping),
            "filters": [f.settings() for f in model.filters],
        }
        header |= {"rescoring": asdict(model.rescoring), "priors": len(model.priors)}
        tensors |= model._filters.state_dict(prefix="filters.") | model._priors.state_dict(prefix="priors.")
    tensors = {
        name: t.half() if half and name.endswith((".root", ".parts", ".weights")) else t for name, t in tensors.items()
    }
    tensors = {
        name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, tensor in tensors.items()
    }
    return safetensors.torch.save(tensors, {"dpm_torch": json.dumps(header)})


def _described(dpm: DPM, prefix: str = "") -> tuple[dict[str, Any], dict[str, Tensor]]:
    layout = next(name for name, kind in _LAYOUTS.items() if isinstance(dpm.layout, kind))
    header = {
        "classes": dpm.classes,
        "features": dpm.extractor.settings(),
        "layout": {"name": layout, **asdict(dpm.layout)},
        "rule": asdict(dpm.rule),
        "radius": dpm.radius,
        "components": [component.settings() for component in dpm.components],
    }
    tensors = {f"{prefix}thresholds": dpm.thresholds, f"{prefix}trained_on": dpm.trained_on}
    tensors |= dpm.extractor.state_dict(prefix=f"{prefix}features.")
    for index, component in enumerate(dpm.components):
        tensors |= component.state_dict(prefix=f"{prefix}components.{index}.")
    return header, tensors


def load(source: Source | Sequence[Source]) -> Model:
    """Open a `.safetensors` file, a voc-release5 `.mat` or a bundled model's name, on the CPU.

    A list of detectors becomes one model, which has masks if all of them do.
    """
    if not isinstance(source, str | PathLike):
        models = [load(one) for one in source]
        return models[0] if len(models) == 1 else _merged(models).eval()
    path = Path(source).expanduser()
    if not path.is_file():
        if str(source) not in (names := bundled_models()):
            raise InputError(f"there is no model file {path}. The bundled models are: {', '.join(names)}")
        path = names[str(source)]
    if path.suffix.lower() == ".mat":
        from dpm_torch.models.matlab import import_release5  # SciPy is slow to import

        return import_release5(path).eval()
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["dpm_torch"])
            if header["format_version"] > FORMAT_VERSION:
                raise InputError(f"it has format version {header['format_version']}. Upgrade dpm_torch to open it.")
            return _built(header, {name: file.get_tensor(name) for name in file.keys()}).eval()  # noqa: SIM118 (no dict)
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        if isinstance(error, InputError):
            raise InputError(f"{path}: {error}") from error
        raise InputError(f"{path} is damaged, or is not a dpm_torch model ({type(error).__name__}: {error})") from error


def bundled_models() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUNDLED.glob("*.safetensors"))}


def _built(header: dict[str, Any], tensors: dict[str, Tensor]) -> Model:
    for name, tensor in tensors.items():  # an empty tensor's shape costs the file nothing
        require(tensor.numel() or max(tensor.shape) <= _MOST_EMPTY, f"{name} claims the shape {tuple(tensor.shape)}")

    def under(prefix: str) -> dict[str, Any]:
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

    def built(header: dict[str, Any], prefix: str = "") -> DPM:
        layout, extractor = dict(header["layout"]), make_extractor(**header["features"])
        extractor.load_state_dict(under(f"{prefix}features."))
        return DPM(
            header["classes"],
            [Component(**under(f"{prefix}components.{i}."), **own) for i, own in enumerate(header["components"])],
            extractor,
            _LAYOUTS[layout.pop("name")](**layout),
            PlacementRule(**header["rule"]),
            header["radius"],
            tensors[f"{prefix}thresholds"].tolist(),
            tensors.get(f"{prefix}trained_on"),  # detectors of version 1 have none
        )

    dpm = built(header)
    if header["kind"] == "dpm":
        return dpm
    if header["kind"] == "localizer":
        earlier = [built(own, f"stages.{index}.") for index, own in enumerate(header["stages"])]
        return Localizer(
            [*earlier, dpm], header["edge_energy"], ClassMaps(**under("maps.")) if under("maps.") else None
        )
    if header["kind"] == "shape":
        filters = [MaskedFilters(**under(f"filters.{index}."), **own) for index, own in enumerate(header["filters"])]
        priors = [ShapePrior(**under(f"priors.{index}.")) for index in range(header["priors"])]
        model = ShapeModel(dpm, priors, Grouping(**header["grouping"]), Rescoring(**header["rescoring"]))
        model.set_filters(filters)
        return model
    baselines = {
        name: (linear_probe if name == "probe" else KernelSVM)(**under(f"baselines.{name}."), **own)
        for name, own in header["baselines"].items()
    }
    return SceneClassifier(dpm, baselines, tensors["vocabulary"], tensors["trained_on"])


def _widened(layouts: Sequence[Layout]) -> Sequence[Layout]:
    """Sliding layouts that each reach the finest and the coarsest level of any of them."""
    sliding = [layout for layout in layouts if isinstance(layout, SlidingLayout)]
    if len(sliding) < len(layouts):
        return layouts
    finest = max(sliding, key=lambda layout: layout.longest_side((3, 4)))
    enlargement = max(layout.enlargement for layout in sliding)
    min_cells = min(layout.min_cells for layout in sliding)
    return [
        replace(layout, resolution=finest.resolution, enlargement=enlargement, min_cells=min_cells)
        for layout in sliding
    ]


def _merged(models: Sequence[Model]) -> DPM | ShapeModel:
    dpms = [detector_of(model) for model in models]
    if not dpms or any(isinstance(model, SceneClassifier) for model in models):
        raise InputError("a list of models must hold one or more detectors, and no scene model")
    layouts = _widened([dpm.layout for dpm in dpms])
    if len({(dpm.extractor.identity(), dpm.rule, dpm.radius) for dpm in dpms}) > 1 or len(set(layouts)) > 1:
        raise InputError("these models cannot share a pyramid: their features, levels, rules or radii differ")
    classes: list[str] = []
    components = []
    for dpm in dpms:
        for component in dpm.components:
            component.label += len(classes)
            components.append(component)
        classes += dpm.classes
    thresholds = [threshold for dpm in dpms for threshold in dpm.thresholds.tolist()]
    first, trained_on = dpms[0], torch.cat([dpm.trained_on for dpm in dpms]).unique()
    dpm = DPM(classes, components, first.extractor, layouts[0], first.rule, first.radius, thresholds, trained_on)
    shapes = [model for model in models if isinstance(model, ShapeModel)]
    if len(shapes) < len(models):
        return dpm
    if (
        len({repr((own.grouping, own.rescoring, bool(own.priors), len(own.dpm.components[0].parts))) for own in shapes})
        > 1
    ):
        raise InputError("these shape models cannot be joined: their grouping, rescoring, priors or parts differ")
    model = ShapeModel(dpm, [prior for own in shapes for prior in own.priors], shapes[0].grouping, shapes[0].rescoring)
    model.set_filters([filters for own in shapes for filters in own.filters])
    return model
