"""Feature extractors: the seam between pixels and everything else."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dpm_torch.cache import digest
from dpm_torch.errors import InputError
from dpm_torch.features.layouts import Grid, Size
from dpm_torch.ops.cropping import Region, crop
from dpm_torch.ops.histograms import MIRRORED_CHANNELS, hog_maps, to_pixels
from dpm_torch.ops.resampling import resize


class Extractor(nn.Module):
    """Turns an image into feature maps on given grids.

    It sees all of an image's grids at once, so that it may share work among them.
    """

    outside: Tensor  # (C,): the features of a cell beyond the image
    mirrored_channels: Tensor  # (C,): the channel that each one turns into when the image is flipped

    def __init__(self, outside: Tensor, mirrored_channels: Tensor) -> None:
        super().__init__()
        self.register_buffer("outside", outside, persistent=False)
        self.register_buffer("mirrored_channels", mirrored_channels, persistent=False)

    @property
    def channels(self) -> int:
        return len(self.outside)

    def settings(self) -> dict[str, Any]:
        """A `name` and JSON values that determine the features. They key the cache and go into the model file."""
        raise NotImplementedError

    def identity(self) -> str:
        """Equal for extractors that give equal features: a hash of the settings and of any fitted tensors."""
        return digest(sorted(self.settings().items()), *self.state_dict().values())

    def forward(self, image: Tensor, grids: Sequence[Grid], compiled: bool = False) -> list[Tensor]:
        """A (3, H, W) image, uint8 or float in 0..1 -> an (h, w, C) float32 map for each grid of shape (h, w)."""
        raise NotImplementedError

    def in_region(self, image: Tensor, region: Region, grids: Sequence[Grid], compiled: bool = False) -> list[Tensor]:
        """`forward` of a region of the image."""
        return self(crop(image, region), grids, compiled)

    def mirror(self, maps: Tensor) -> Tensor:
        """Flip (..., h, w, C) features or filters left to right."""
        return maps.flip(-2).gather(-1, self.mirrored_channels.to(maps.device).expand_as(maps))


class HOG(Extractor):
    """HOG's 31 channels and voc-release5's truncation channel, which is 1 beyond the image and 0 within.

    Release 5 treats the outer ring of cells as beyond the image. With `keep_border` that ring has features too.
    """

    def __init__(self, keep_border: bool = False) -> None:
        super().__init__(torch.eye(32)[31].clone(), torch.tensor([*MIRRORED_CHANNELS, 31]))
        self.keep_border = keep_border

    def settings(self) -> dict[str, Any]:
        return {"name": "hog", "keep_border": self.keep_border}

    def forward(self, image: Tensor, grids: Sequence[Grid], compiled: bool = False) -> list[Tensor]:
        resized: dict[tuple[Size, ...], Tensor] = {(): to_pixels(without_repeated_channels(image))[None]}
        maps: dict[Grid, Tensor] = {}
        for sizes in dict.fromkeys(grid.sizes for grid in grids):
            for done, size in enumerate(sizes):
                if sizes[: done + 1] not in resized:
                    resized[sizes[: done + 1]] = resize(resized[sizes[:done]], size)
            alike = [grid for grid in grids if grid.sizes == sizes]
            features = hog_maps(resized[sizes].contiguous(), [grid.cell for grid in alike], self.keep_border, compiled)
            for grid, own in zip(alike, features, strict=True):
                maps[grid] = own[0]
                if own.shape[1:3] != grid.shape:
                    maps[grid] = self.outside.expand(*grid.shape, -1).clone()
                    maps[grid][1:-1, 1:-1] = own[0]
        return [maps[grid] for grid in grids]


def without_repeated_channels(image: Tensor) -> Tensor:
    """One channel of a (C, H, W) image if it is grey, since the others would only repeat the work.

    On a GPU, waiting for the answer would cost more.
    """
    return image[:1] if image.is_cpu and all(torch.equal(image[0], channel) for channel in image[1:]) else image


def make_extractor(name: str, **settings: Any) -> Extractor:
    """The inverse of `Extractor.settings`."""
    from dpm_torch.features.backbones import NETWORKS, Backbone  # which builds on this module

    if name != "hog" and name not in NETWORKS:
        raise InputError(f"the features must be one of hog, {', '.join(NETWORKS)}, not {name}")
    return HOG(**settings) if name == "hog" else Backbone(name, **settings)
