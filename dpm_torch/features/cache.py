"""Pyramids on disk, in half precision, keyed by the image file's content and the feature settings."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from dpm_torch.cache import Cache, digest
from dpm_torch.features.extractors import Extractor
from dpm_torch.features.layouts import Layout
from dpm_torch.features.pyramid import ImageLevels, Level, extract_levels

_FORMAT = 1  # raise it whenever the same settings would give other features


class PyramidCache:
    """`cache[path]` is that image's pyramid, on the CPU. A first visit returns the same rounded values too."""

    def __init__(
        self, cache: Cache, extractor: Extractor, layout: Layout, read: Callable[[Path], Tensor], compiled: bool = False
    ) -> None:
        self.cache, self.extractor, self.layout, self.read, self.compiled = cache, extractor, layout, read, compiled
        self._settings = digest(_FORMAT, extractor.identity(), layout, compiled)
        self._keys: dict[Path, str] = {}

    def __getitem__(self, path: Path) -> ImageLevels:
        if path not in self._keys:
            self._keys[path] = digest(self._settings, path.read_bytes())
        entry = self.cache.get("pyramids", self._keys[path], partial(self._compute, path))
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
