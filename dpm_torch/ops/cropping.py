"""Cutting a box out of an image, and shrinking a box to its edges."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from dpm_torch.ops.histograms import to_pixels
from dpm_torch.ops.resampling import resize

Region = tuple[int, int, int, int]  # a box of whole pixels, which may reach beyond its image

_SIDE = 50  # samples along each side of the box
_BLANK_SAMPLES, _BLANK_CELLS = 128, 16  # along a box
_BLANK_BEND, _BLANK_GRAIN = 10, 12  # grey levels: of the cells' second differences, and between neighbouring samples
_FAINT = 0.1  # of the strongest edge


def grown(box: Sequence[float], margins: tuple[float, float]) -> Region:
    """The pixels of a box with (y, x) `margins`, given as shares of its sides. There is at least one."""
    x, y = margins[1] * (box[2] - box[0]), margins[0] * (box[3] - box[1])
    left, top = round(box[0] - x), round(box[1] - y)
    return left, top, max(round(box[2] + x), left + 1), max(round(box[3] + y), top + 1)


def crop(image: Tensor, region: Region) -> Tensor:
    """A region of a (C, H, W) image. Edge pixels repeat beyond it."""
    for axis, (start, end) in (1, region[1::2]), (2, region[::2]):
        if start >= 0 and end <= image.shape[axis]:
            image = image.narrow(axis, start, end - start)
        else:
            image = image.index_select(
                axis, torch.arange(start, end, device=image.device).clamp(0, image.shape[axis] - 1)
            )
    return image


def warp_box(image: Tensor, box: Sequence[float], margins: tuple[float, float], size: tuple[int, int]) -> Tensor:
    """The `grown` box of a (C, H, W) image, resized."""
    return resize(crop(image, grown(box, margins)), size)


def is_blank(image: Tensor, box: Sequence[float] | None = None) -> bool:
    """Whether a (C, H, W) image, or a box in it, holds nothing but an even or evenly shaded tone, and faint noise.

    HOG cannot tell, since it takes contrast away.

    >>> image = torch.linspace(0, 1, 200).expand(1, 100, 200).clone()
    >>> image[:, 40:60, 20:50] = 1
    >>> is_blank(image), is_blank(image, [100, 0, 200, 100])
    (False, True)
    """
    region = image if box is None else crop(image, grown(box, (0, 0)))
    down, across = (-(-side // _BLANK_SAMPLES) for side in region.shape[1:])
    samples = to_pixels(region[:, ::down, ::across])
    cells = F.adaptive_avg_pool2d(samples, _BLANK_CELLS)
    if any(cells.diff(2, axis).abs().max() >= _BLANK_BEND for axis in (1, 2)):
        return False
    return not any(samples.diff(1, axis).abs().mean() >= _BLANK_GRAIN for axis in (1, 2))


def recrop(image: Tensor, box: Tensor, energy: float = 0.999) -> Tensor:
    """Shrink a (4,) box within a (C, H, W) image to the area that holds `energy` of its edge strength.

    This is section 4.1 of Pandey and Lazebnik.
    Edges are measured at low resolution, and faint ones are dropped. Each side gives up at most a quarter of the
    remainder. A box without edges stays as it is.

    >>> image = torch.zeros(1, 100, 100)
    >>> image[:, 40:60, 20:50] = 1
    >>> recrop(image, torch.tensor([0.0, 0, 100, 100]))
    tensor([18., 38., 52., 62.])
    """
    x1, y1, x2, y2 = box.round().long().tolist()
    if min(x2 - x1, y2 - y1) < 3:
        return box
    small = F.pad(resize(image[:, y1:y2, x1:x2], (_SIDE, _SIDE)), (1, 1, 1, 1), mode="replicate")
    edges = (small[:, 1:-1, 2:] - small[:, 1:-1, :-2]).hypot(small[:, 2:, 1:-1] - small[:, :-2, 1:-1]).amax(0)
    edges = edges * (edges >= _FAINT * edges.max())
    profiles, spare = torch.stack([edges.sum(0), edges.sum(1)]), (1 - energy) / 4 * edges.sum()
    before, after = ((own.cumsum(1) < spare).sum(1) for own in (profiles, profiles.flip(1)))
    return box + torch.cat([before, -after]).to(box) * (box[2:] - box[:2]).repeat(2) / _SIDE
