"""Superpixels, and the graph of their borders. Everything here is on the CPU."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from dpm_torch.ops.histograms import resized_pixels

_PIXELS, _COUNT = 320 * 240, 700  # every photo is cut up at this area, into about this many pieces
_SIDES = 32, 2400
_COLOURS, _COLOUR_SPREAD = 48, 8.0


@dataclass(frozen=True)
class Superpixels:
    """S regions, and the E pairs that touch."""

    labels: Tensor  # (h, w), over the whole photo at a low resolution
    areas: Tensor  # (S,)
    centres: Tensor  # (S, 2): (y, x), in units of the root of the photo's area
    histograms: Tensor  # (S, colours), each summing to 1
    pairs: Tensor  # (2, E)
    lengths: Tensor  # (E,)
    contrasts: Tensor  # (E,): how strong an edge each border is; 1 on average


def colour_space(pixels: Tensor) -> Tensor:
    """(B, 1 or 3, H, W) in 0..255 -> CIELAB with doubled chroma, since lightness also changes within an object."""
    from kornia.color import rgb_to_lab  # slow to import

    return rgb_to_lab(pixels.expand(-1, 3, -1, -1) / 255) * pixels.new_tensor([1, 2, 2])[:, None, None]


def soft_colours(colours: Tensor) -> Tensor:
    """Share each of (B, n, 3) colours among a palette fitted to its own n by k-means: (B, n, palette)."""
    few = colours[:, torch.randperm(colours.shape[1], generator=torch.Generator().manual_seed(0))[:2048]]
    palette, scale = few[:, :_COLOURS], _COLOUR_SPREAD**-2

    def closeness(points: Tensor) -> Tensor:
        return torch.baddbmm(-palette.square().sum(2)[:, None] / 2, points, palette.mT, beta=scale, alpha=scale)

    for _ in range(3):
        members = F.one_hot(closeness(few).argmax(2), palette.shape[1]).float()
        palette = (members.mT @ few + 1e-3 * palette) / (members.sum(1)[..., None] + 1e-3)
    return closeness(colours).softmax(2).clamp_(min=1e-9)  # subnormal numbers are slow


def superpixels(image: Tensor) -> Superpixels:
    """A compact watershed of a (3, H, W) photo's gradient."""
    from kornia.filters import gaussian_blur2d, sobel  # slow to import
    from skimage.segmentation import watershed

    scale = (_PIXELS / image[0].numel()) ** 0.5
    height, width = (min(max(round(side * scale), _SIDES[0]), _SIDES[1]) for side in image.shape[1:])
    lab = colour_space(resized_pixels(image.cpu(), (height, width))[None])
    fine, coarse = (sobel(own).square().sum(1).sqrt()[0] for own in (lab, gaussian_blur2d(lab, 9, (2.0, 2.0))))
    labels = torch.from_numpy(watershed(fine.numpy(), _COUNT, compactness=0.3)).long() - 1
    areas = labels.flatten().bincount().float()

    def means(values: Tensor) -> Tensor:
        return torch.zeros(len(areas), values.shape[1]).index_add_(0, labels.flatten(), values) / areas[:, None]

    def neighbours(pixels: Tensor) -> Tensor:
        ends = (pixels[:-1], pixels[:, :-1]), (pixels[1:], pixels[:, 1:])
        return torch.stack([torch.cat([own.flatten() for own in end]) for end in ends])

    sides = neighbours(labels)
    crossing = sides[0] != sides[1]
    sides = sides[:, crossing]
    keys, borders, lengths = (sides.amin(0) * len(areas) + sides.amax(0)).unique(True, True, True)
    first, second = pairs = torch.stack([keys // len(areas), keys % len(areas)])
    colours = lab[0].flatten(1).T.contiguous()
    histograms = means(soft_colours(colours[None])[0])
    cues = [torch.zeros(len(keys)).index_add_(0, borders, neighbours(coarse)[:, crossing].amax(0)) / lengths]
    cues += [(own[first] - own[second]).norm(dim=1) for own in (means(colours), histograms.sqrt())]
    contrasts = torch.stack([cue / cue.mean().clamp(min=1e-2) for cue in cues]).mean(0)
    positions = torch.cartesian_prod(torch.arange(height), torch.arange(width)) / (height * width) ** 0.5
    return Superpixels(labels, areas, means(positions), histograms, pairs, lengths.float(), contrasts)
