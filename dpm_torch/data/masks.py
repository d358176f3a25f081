"""True masks, which are read only when a metric asks for them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy
import torch
from PIL import Image
from torch import Tensor

from dpm_torch.data.images import read_indices
from dpm_torch.data.samples import Box
from dpm_torch.metrics.masks import VOID
from dpm_torch.ops.boxes import iou

_MAX_GAP = 12  # pixels of closing, which is what ETHZ's giraffes need at the legs
_MIN_FILL = 0.15  # of its box: an outline that fills less has not closed


def read_numbered(path: Path, count: int) -> Tensor:
    return numbered_masks(read_indices(path), count)


def numbered_masks(picture: np.ndarray, count: int) -> Tensor:
    """(count, H, W) masks from a picture in which the objects are 1, 2, ... and unlabelled pixels are 255."""
    numbers = torch.from_numpy(picture)
    return (numbers == torch.arange(1, count + 1)[:, None, None]).to(torch.int8).masked_fill(numbers == 255, VOID)


def read_outlines(paths: Sequence[Path], boxes: Sequence[Box]) -> Tensor:
    """Fill the outlines in some pictures, each of which has its own grey level, and give each box the one it holds."""
    pictures = [read_indices(path) for path in paths]
    masks = torch.zeros(len(boxes), *pictures[0].shape, dtype=torch.int8)
    overlaps = torch.full((len(boxes),), 0.5)
    for picture in pictures:
        levels, counts = np.unique(picture, return_counts=True)
        for level in np.delete(levels, counts.argmax()):
            x1, y1, x2, y2 = extent = Image.fromarray(picture == level).getbbox() or (0, 0, 0, 0)
            overlap, row = iou(torch.tensor(boxes), torch.tensor(extent)).max(0)
            if overlap > overlaps[row] and (filled := _filled(picture[y1:y2, x1:x2] == level)).mean() >= _MIN_FILL:
                masks[row], overlaps[row] = 0, overlap
                masks[row, y1:y2, x1:x2] = torch.from_numpy(filled)
    return masks


def _filled(outline: np.ndarray) -> np.ndarray:
    """Thicken an outline, fill it and thin it again, by the least that closes its main gaps."""
    ndimage, margin = scipy.ndimage, _MAX_GAP + 1
    distances = ndimage.distance_transform_edt(~np.pad(outline, margin))
    fills = [
        ndimage.distance_transform_edt(ndimage.binary_fill_holes(distances <= gap)) > gap for gap in range(0, margin, 2)
    ]
    return next(fill for fill in fills if fill.sum() >= 0.7 * fills[-1].sum())[margin:-margin, margin:-margin]
