"""Feature extractors: the seam between pixels and everything else."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dpm_torch.cache import digest
from dpm_torch.features.layouts import Grid, Size
from dpm_torch.ops.cropping import Region, crop
from dpm_torch.ops.histograms import MIRRORED_CHANNELS, Cell, has_cells, hog_maps, resized_pixels, to_pixels
from dpm_torch.ops.resampling import Job, resize_each

Chain = tuple[Size, ...]  # the sizes that an image is resized to, in turn

_SPARE_PIXELS = {True: 8_000, False: 2_000_000}  # of padding for an image in a batch: on a CPU, and elsewhere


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
        cells: dict[Chain, tuple[Cell, ...]] = {}
        for grid in dict.fromkeys(grids):
            cells[grid.sizes] = (*cells.get(grid.sizes, ()), grid.cell)
        maps: dict[Grid, Tensor] = {}
        image, first_sizes = without_repeated_channels(image), {chain[0] for chain in cells}
        source = resized_pixels(image, *first_sizes) if len(first_sizes) == 1 else to_pixels(image)
        for chains, pixels in _resized(source, cells):
            own, sizes = cells.get(chains[0], ()), [chain[-1] for chain in chains]
            for cell, features in zip(own, hog_maps(pixels, own, self.keep_border, compiled, sizes), strict=True):
                for grid, padded in zip((Grid(chain, cell) for chain in chains), features, strict=True):
                    maps[grid] = padded[: grid.shape[0], : grid.shape[1]]
        return [maps[grid] for grid in grids]


def _resized(image: Tensor, cells: dict[Chain, tuple[Cell, ...]]) -> Iterator[tuple[list[Chain], Tensor]]:
    """A (C, H, W) image after each step of some chains, in batches of like sizes that get the same `cells`.

    Padding an image costs less than the calls for one more batch, up to a point that is far higher on a GPU.
    """
    spare, whole = _SPARE_PIXELS[image.is_cpu], (image.shape[1], image.shape[2])
    places: dict[Chain, tuple[Tensor, int]] = {(): (image[None], 0)}
    for depth in range(1, max(map(len, cells), default=0) + 1):
        batches: list[list[Chain]] = []
        for chain in dict.fromkeys(own[:depth] for own in cells if len(own) >= depth):
            first, own = batches[-1][0] if batches else chain, cells.get(chain, ())
            fits = all(side <= most for side, most in zip(chain[-1], first[-1], strict=True))
            alike = own == cells.get(first, ()) and all(has_cells(chain[-1], cell) for cell in own)
            if batches and fits and alike and math.prod(first[-1]) - math.prod(chain[-1]) <= spare:
                batches[-1].append(chain)
            else:
                batches.append([chain])
        sources, places = places, {}
        for chains in batches:
            pixels = _resized_batch([(*sources[own[:-1]], (whole, *own)[-2], own[-1]) for own in chains])
            places |= {chain: (pixels, number) for number, chain in enumerate(chains)}
            yield chains, pixels


def _resized_batch(steps: Sequence[tuple[Tensor, int, Size, Size]]) -> Tensor:
    """`resize_each` of images that are each given by a batch, a place in it, a size and a new size."""
    pixels, jobs = steps[0][0], [Job(*step[1:]) for step in steps]
    if len(jobs) == len(pixels) == 1 and jobs[0].size == jobs[0].target:
        return pixels
    if any(batch is not pixels for batch, *_ in steps):
        pixels = pixels.new_zeros(len(jobs), pixels.shape[1], *(max(job.size[axis] for job in jobs) for axis in (0, 1)))
        for copy, (batch, place, (height, width), _) in zip(pixels, steps, strict=True):
            copy[:, :height, :width] = batch[place, :, :height, :width]
        jobs = [job._replace(source=number) for number, job in enumerate(jobs)]
    return resize_each(pixels, jobs)


def without_repeated_channels(image: Tensor) -> Tensor:
    """One channel of a (C, H, W) image if it is grey, since the others would only repeat the work.

    On a GPU, waiting for the answer would cost more.
    """
    return image[:1] if image.is_cpu and all(torch.equal(image[0], channel) for channel in image[1:]) else image
