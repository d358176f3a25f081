"""Pyramids on disk, in half precision, keyed by the image file's content and the feature settings."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from dpm_torch.features.extractors import Extractor
from dpm_torch.features.layouts import Layout
from dpm_torch.features.pyramid import ImageLevels, Level, extract_levels
from dpm_torch.files import write_atomically

_FORMAT = 1  # raise it whenever the same settings would give other features


class PyramidCache:
    """`cache[path]` is that image's pyramid, on the CPU. A first visit returns the same rounded values too."""

    def __init__(
        self, folder: Path, extractor: Extractor, layout: Layout, read: Callable[[Path], Tensor], compiled: bool = False
    ) -> None:
        settings = json.dumps([_FORMAT, extractor.settings(), repr(layout)], sort_keys=True)
        self.folder = folder / "pyramids" / _digest(settings.encode())
        self.folder.mkdir(parents=True, exist_ok=True)
        self.extractor, self.layout, self.read, self.compiled = extractor, layout, read, compiled
        self._entries: dict[Path, Path] = {}

    def __getitem__(self, path: Path) -> ImageLevels:
        if path not in self._entries:
            self._entries[path] = self.folder / f"{_digest(path.read_bytes())}.safetensors"
        try:
            entry = safetensors.torch.load(self._entries[path].read_bytes())
        except (FileNotFoundError, safetensors.SafetensorError):
            entry = self._compute(path)
            write_atomically(self._entries[path], safetensors.torch.save(entry))
        height, width = entry["size"].tolist()
        plans = self.layout.plan((height, width))
        shapes = [grid.shape for plan in plans for grid in (plan.roots, plan.parts)]
        cells = entry["cells"].split([h * w for h, w in shapes])
        maps = (flat.unflatten(0, shape) for flat, shape in zip(cells, shapes, strict=True))
        return ImageLevels((height, width), [Level(next(maps), next(maps), plan.stride, plan.octave) for plan in plans])

    @torch.no_grad()
    def _compute(self, path: Path) -> dict[str, Tensor]:
        image = self.read(path).to(self.extractor.outside.device)
        size, levels = extract_levels(image, self.extractor, self.layout, compiled=self.compiled)
        cells = torch.cat([m.flatten(0, 1) for level in levels for m in (level.roots, level.parts)])
        return {"size": torch.tensor(size), "cells": cells.half().cpu()}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
