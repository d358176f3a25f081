"""Cutting a box out of an image, and shrinking a box to its edges."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from dpm_torch.ops.resampling import resize

_SIDE = 50  # samples along each side of the box
_FAINT = 0.1  # of the strongest edge


def warp_box(image: Tensor, box: Sequence[float], margins: tuple[float, float], size: tuple[int, int]) -> Tensor:
    """A box of a (C, H, W) image, with (y, x) `margins` as shares of its sides, resized. Edge pixels repeat beyond."""
    for axis, start, end, share in (1, box[1], box[3], margins[0]), (2, box[0], box[2], margins[1]):
        first = round(start - share * (end - start))
        pixels = torch.arange(first, max(round(end + share * (end - start)), first + 1), device=image.device)
        image = image.index_select(axis, pixels.clamp(0, image.shape[axis] - 1))
    return resize(image, size)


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
