"""Import of voc-release5's star models. Its indices are 1-based and its arrays column-major."""

import itertools
import math
import struct
import zlib
from collections.abc import Iterator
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

_MOST_BYTES = 50_000_000  # of the file, and of what it inflates to
_MOST_ELEMENTS = 500_000
_MATRIX, _COMPRESSED = 14, 15  # the types of a MAT-file's elements
_CONTAINERS = 1, 2, 3  # the classes of cell arrays, structures and objects


def import_release5(path: Path) -> DPM:
    """The one-class detector in a release 5 `.mat` file."""
    require(path.stat().st_size <= _MOST_BYTES, f"{path} is no voc-release5 model: it has over {_MOST_BYTES:,} bytes")
    try:
        _require_small(path.read_bytes())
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


def _require_small(content: bytes) -> None:
    """Walk a level 5 MAT-file's elements, and refuse one for which SciPy would allocate far more than a model needs."""
    order = {b"IM": "<", b"MI": ">"}.get(content[126:128])
    if order is None or content[124:126] not in (b"\0\1", b"\1\0") or 0 in content[:4]:
        raise ValueError("it is no MAT-file of MATLAB 5 to 7")
    pending, inflated_bytes, count = [memoryview(content)[128:]], 0, 0
    while pending:
        for kind, data in _elements(pending.pop(), order):
            count += 1
            if kind == _COMPRESSED:
                data = memoryview(zlib.decompressobj().decompress(data, _MOST_BYTES - inflated_bytes + 1))
                inflated_bytes += len(data)
                require(inflated_bytes <= _MOST_BYTES, f"it inflates to over {_MOST_BYTES:,} bytes")
            elif kind == _MATRIX and data:
                (_, flags), (_, sides), *_ = itertools.islice(_elements(data, order), 2)
                values = math.prod(struct.unpack(f"{order}{len(sides) // 4}I", sides))
                require(values <= max(len(data), 1024), f"an array claims {values:,} values in {len(data):,} bytes")
                count += values * (struct.unpack_from(f"{order}I", flags)[0] % 256 in _CONTAINERS)
            require(count <= _MOST_ELEMENTS, f"it has over {_MOST_ELEMENTS:,} elements")
            if kind in (_MATRIX, _COMPRESSED):
                pending.append(data)


def _elements(data: memoryview, order: str) -> Iterator[tuple[int, memoryview]]:
    """The type and content of each element in a run of them."""
    while len(data) >= 8:
        kind, size = struct.unpack_from(f"{order}II", data)
        if kind >> 16:  # a small one, which has its size in the same word, and its content in the next
            yield kind % 65536, data[4 : 4 + (kind >> 16)]
            data = data[8:]
        else:
            require(size <= len(data) - 8, "it is cut short")
            yield kind, data[8 : 8 + size]
            data = data[8 + size + (0 if kind == _COMPRESSED else -size % 8) :]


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
