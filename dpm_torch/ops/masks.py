"""Masks that are kept at the size of their boxes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dpm_torch.ops.resampling import Size


class CroppedMasks(NamedTuple):
    """N masks in an image of `size`. Each is empty outside its crop."""

    size: Size
    corners: Sequence[tuple[int, int]]  # each crop's top row and left column
    crops: Sequence[Tensor]  # (h, w) bool

    def only(self, row: int) -> "CroppedMasks":
        return CroppedMasks(self.size, [self.corners[row]], [self.crops[row]])

    def enlarged(self, size: Size) -> "CroppedMasks":
        """The same masks in a larger copy of the image, by repeating their pixels."""
        if size == self.size:
            return self
        # The row or column here that each one there shows.
        rows, columns = (torch.arange(side) * small // side for side, small in zip(size, self.size, strict=True))
        corners, crops = [], []
        for (top, left), crop in zip(self.corners, self.crops, strict=True):
            first_row, end_row = torch.searchsorted(rows, torch.tensor([top, top + crop.shape[0]])).tolist()
            first_column, end_column = torch.searchsorted(columns, torch.tensor([left, left + crop.shape[1]])).tolist()
            corners.append((first_row, first_column))
            wide = crop.cpu().index_select(1, columns[first_column:end_column] - left)
            crops.append(wide.index_select(0, rows[first_row:end_row] - top))
        return CroppedMasks(size, corners, crops)

    def whole(self, device: torch.device | None = None) -> Tensor:
        """The (N, H, W) bool masks.

        >>> CroppedMasks((2, 3), [(1, 1)], [torch.ones(1, 2, dtype=torch.bool)]).whole().int()
        tensor([[[0, 0, 0],
                 [0, 1, 1]]], dtype=torch.int32)
        """
        masks = torch.zeros(len(self.crops), *self.size, dtype=torch.bool, device=device)
        for mask, (top, left), crop in zip(masks, self.corners, self.crops, strict=True):
            mask[top : top + crop.shape[0], left : left + crop.shape[1]] = crop
        return masks
