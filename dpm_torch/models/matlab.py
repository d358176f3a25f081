"""Import of voc-release5's star models. Its indices are 1-based and its arrays column-major."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import torch
from torch import Tensor

from dpm_torch.errors import InputError, require
from dpm_torch.features.extractors import HOG
from dpm_torch.features.layouts import SlidingLayout
from dpm_torch.models.component import Component
from dpm_torch.models.dpm import DPM

_MOST_BYTES = 50_000_000


def import_release5(path: Path) -> DPM:
    """The one-class detector in a release 5 `.mat` file."""
    require(path.stat().st_size <= _MOST_BYTES, f"{path} is no voc-release5 model: it has over {_MOST_BYTES:,} bytes")
    try:
        # mat_dtype: whole numbers are stored as uint8, even among the weights
        model = scipy.io.loadmat(path, squeeze_me=True, struct_as_record=False, mat_dtype=True)["model"]
        if model.type != "M":
            raise InputError("it is a grammar model. Only mixtures of stars can be imported.")
        layout = SlidingLayout(int(model.interval), int(model.sbin))
        return DPM([getattr(model, "class")], _components(model), HOG(), layout, thresholds=[float(model.thresh)])
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except Exception as error:  # SciPy's reader has errors of many kinds, MemoryError among them
        raise InputError(f"{path} is not a voc-release5 model ({type(error).__name__}: {error})") from error


def _item(array: Any, index: float) -> Any:
    return np.atleast_1d(array)[int(index) - 1]


def _block(model: Any, owner: Any) -> Tensor:
    block = _item(model.blocks, owner.blocklabel)
    weights = np.reshape(block.w, np.atleast_1d(block.shape).astype(int), order="F")
    return torch.tensor(np.ascontiguousarray(weights), dtype=torch.float)


def _filter(model: Any, symbol: float) -> tuple[Any, Any]:
    """The filter that a symbol of a star leads to, and the deformation on the way, which a root may lack."""
    deformation = None
    if _item(model.symbols, symbol).type != "T":
        rule = _item(model.rules, symbol)
        symbol, deformation = rule.rhs, getattr(rule, "def")
    return _item(model.filters, _item(model.symbols, symbol).filter), deformation


def _components(model: Any) -> list[Component]:
    # A mirrored twin is a rule of its own in the file, whose root shares the block of the rule before it.
    twins: dict[float, list[int]] = {}
    rules = np.atleast_1d(_item(model.rules, model.start))
    for index, rule in enumerate(rules):
        twins.setdefault(_filter(model, _item(rule.rhs, 1))[0].blocklabel, []).append(index)
    return [_component(model, rules[indices[0]], indices) for indices in twins.values()]


def _component(model: Any, rule: Any, views: list[int]) -> Component:
    (root, _), *parts = (_filter(model, symbol) for symbol in np.atleast_1d(rule.rhs))
    if root.flip or len(views) > 2 or any(part.flip for part, _ in parts):
        raise ValueError("its mirrored filters are not in pairs of whole components")
    # Roots start at the second level of the scale prior: the first octave only serves parts.
    offsets = model.features.bias * _block(model, rule.offset).flatten() + _block(model, rule.loc).flatten()[1:]
    tensors = {}
    if parts:
        anchors = np.stack(rule.anchor[1:])
        if (anchors[:, 2] != 1).any():
            raise ValueError("its parts are not one octave below the root")
        tensors["parts"] = torch.stack([_block(model, part) for part, _ in parts])
        tensors["deformations"] = torch.stack([_block(model, deformation).flatten() for _, deformation in parts])
        tensors["anchors"] = torch.tensor(anchors[:, [1, 0]]).long()
    if hasattr(model, "bboxpred"):
        fits = np.atleast_1d(model.bboxpred)[views]
        tensors["box_coefficients"] = torch.tensor(np.array([[fit.x1, fit.y1, fit.x2, fit.y2] for fit in fits]))
    return Component(
        _block(model, root),
        offsets=offsets,
        **tensors,
        label=0,
        mirrored=len(views) == 2,
        padding=(int(model.maxsize[0]), int(model.maxsize[1])),
        first_octave=-1 if model.features.extra_octave else 0,
    )
