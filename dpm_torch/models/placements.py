"""Placements: where a root and its parts lie, and the boxes and feature vectors that follow from that."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dpm_torch.features.pyramid import Canvas, Pyramid
from dpm_torch.models.bank import FilterBank
from dpm_torch.ops.boxes import clip_boxes, predict_boxes
from dpm_torch.ops.deformation import deformation_features


def cell_boxes(corners: Tensor, sizes: Tensor, strides: Tensor) -> Tensor:
    """Rectangles of cells, given as (..., 2) values of (y, x), as (..., 4) boxes in pixels."""
    corners, sizes = torch.broadcast_tensors(corners, sizes)
    return torch.cat([(corners * strides).flip(-1), ((corners + sizes) * strides).flip(-1)], -1)


def octave_offsets(pyramid: Pyramid, bank: FilterBank) -> Tensor:
    """(L,): which of a component's offsets each level takes."""
    return (pyramid.octaves - bank.first_octave).clamp(0, bank.offsets.shape[1] - 1)


@dataclass(frozen=True)
class Placements:
    """N placements of a bank's views on a pyramid."""

    pyramid: Pyramid
    bank: FilterBank
    levels: Tensor  # (N,)
    cells: Tensor  # (N, 2): the root's top-left (y, x); negative beyond the image
    views: Tensor  # (N,)
    displacements: Tensor  # (N, P, 2): each part's anchor minus its position
    scores: Tensor  # (N,)

    def __len__(self) -> int:
        return len(self.levels)

    def __getitem__(self, rows: Tensor) -> "Placements":
        names = "levels", "cells", "views", "displacements", "scores"
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    @property
    def images(self) -> Tensor:
        return self.pyramid.images[self.levels]

    @property
    def labels(self) -> Tensor:
        return self.bank.labels[self.views]

    def root_boxes(self) -> Tensor:
        """(N, 4), unclipped."""
        return cell_boxes(self.cells, self.bank.root_sizes[self.views], self.pyramid.strides[self.levels])

    def part_boxes(self) -> Tensor:
        """(N, P, 4), unclipped."""
        size = self.cells.new_tensor(self.bank.parts.shape[2:4])
        return cell_boxes(self._part_cells(), size, self.pyramid.strides[self.levels, None] / 2)

    def windows(self) -> Tensor:
        """(N, 4): the root boxes, clipped to their images."""
        return clip_boxes(self.root_boxes(), self.pyramid.image_sizes[self.images])

    def filter_boxes(self) -> Tensor:
        """(N, 1 + P, 4), unclipped: the root, and then the parts."""
        return torch.cat([self.root_boxes()[:, None], self.part_boxes()], 1)

    def predicted_boxes(self) -> Tensor:
        """(N, 4): clipped, predicted from the parts and clipped again, as in release 5."""
        boxes = predict_boxes(self.windows(), self.filter_boxes(), self.bank.box_coefficients[self.views])
        return clip_boxes(boxes, self.pyramid.image_sizes[self.images])

    def features(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """For each component that occurs: its index, its rows here, and their (n, D) feature vectors.

        A vector is laid out like `Component.weights().flat()`, and its product with that is the placement's score.
        A twin's features are mirrored back, since it shares its component's weights.
        """
        pyramid, bank = self.pyramid, self.bank
        twins = bank.twins[self.views]
        parts = self.levels[:, None], self._part_cells(), bank.parts.shape[2:4], twins[:, None]
        part_cells = _window_cells(pyramid.parts, *parts).flatten(1)
        displacements = self.displacements.clone()
        displacements[..., 1] *= 1 - 2 * twins[:, None].long()
        offsets = torch.eye(bank.offsets.shape[1], device=twins.device)[octave_offsets(pyramid, bank)[self.levels]]
        tail = torch.cat([deformation_features(displacements).flatten(1), offsets], 1)

        components = bank.components[self.views]
        sizes = dict(zip(bank.components.tolist(), bank.root_sizes.tolist(), strict=True))
        any_twins = bool(twins.any())
        for component in components.unique().tolist():
            rows = (components == component).nonzero()[:, 0]
            root_cells = _window_cells(
                pyramid.roots, self.levels[rows], self.cells[rows], sizes[component], twins[rows]
            )
            cells = torch.cat([_read(pyramid.roots, root_cells), _read(pyramid.parts, part_cells[rows])], 1)
            if any_twins:
                cells = torch.where(twins[rows, None, None], cells[..., bank.mirrored_channels], cells)
            yield component, rows, torch.cat([cells.flatten(1), tail[rows]], 1)

    def _part_cells(self) -> Tensor:
        return 2 * self.cells[:, None] + self.bank.anchors[self.views] - self.displacements


def _window_cells(canvas: Canvas, levels: Tensor, corners: Tensor, size: Sequence[int], backwards: Tensor) -> Tensor:
    """The (..., h * w) flat indices of windows at (..., 2) corners, each row from the right where `backwards`."""
    ys, xs = (torch.arange(side, device=corners.device) for side in size)
    ys = canvas.lines(0, levels[..., None], ys + corners[..., :1], 1)
    xs = canvas.lines(1, levels[..., None], torch.where(backwards[..., None], xs.flip(0), xs) + corners[..., 1:], 1)
    return (ys[..., :, None] * canvas.features.shape[1] + xs[..., None, :]).flatten(-2)


def _read(canvas: Canvas, cells: Tensor) -> Tensor:
    table = canvas.features.flatten(0, 1)
    return table.index_select(0, cells.flatten()).view(*cells.shape, table.shape[1])
