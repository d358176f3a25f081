"""The windows that a bank searches on a pyramid, and how their scores are read off the filters' responses.

A level's windows are all pairs of its rows and its columns. So whatever depends on position is worked out once for each
row and each column, and a window only adds the two.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dpm_torch.features.pyramid import Canvas, Pyramid
from dpm_torch.models.bank import FilterBank
from dpm_torch.models.placements import cell_boxes, octave_offsets
from dpm_torch.models.rules import PlacementRule
from dpm_torch.ops.deformation import inner_distance_transform
from dpm_torch.ops.tuning import Kernel, Tuning

_READS_AT_ONCE = 1_000_000


class _Lines(NamedTuple):
    """The rows, or the columns, of all levels."""

    levels: Tensor  # (R,)
    positions: Tensor  # (R,)
    of_windows: Tensor  # (N,): each window's line


@Kernel
def _read(values: Tensor, down: Tensor, across: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """(N, n): flat `values` at `down[rows] + across[columns]`, from (lines, n) tables."""
    reads = down.index_select(0, rows).add_(across.index_select(0, columns))
    return values.index_select(0, reads.flatten()).view_as(reads).float()


@dataclass(frozen=True)
class Lattice:
    """N windows, image by image, where some of a bank's V views may sit."""

    pyramid: Pyramid
    bank: FilterBank
    lines: tuple[_Lines, _Lines]
    levels: Tensor  # (N,)
    cells: Tensor  # (N, 2)
    offsets: Tensor  # (N, V): each view's, and -inf where it is not allowed

    @staticmethod
    def of(pyramid: Pyramid, bank: FilterBank, rule: PlacementRule, boxes: Tensor | None = None) -> "Lattice":
        """Under the default rule, this never waits for the device."""
        device, firsts = bank.labels.device, bank.bounds[:, 0]
        roots, parts = (torch.tensor(canvas.slots)[:, None, 2:] for canvas in (pyramid.roots, pyramid.parts))
        lasts = torch.minimum(roots + bank.bounds[:, 1], (parts + bank.bounds[:, 2]) // 2)  # (L, V, 2)
        origin = firsts.amin(0)
        extents = (lasts.amax(1) - origin + 1).clamp(min=0)
        extents *= (extents > 0).all(1, keepdim=True) & (torch.tensor(pyramid.host_octaves) >= bank.first_octave)[
            :, None
        ]

        def numbered(counts: Tensor) -> tuple[Tensor, Tensor]:
            """Each item's level, and its number within that."""
            total, starts = int(counts.sum()), (counts.cumsum(0) - counts).to(device)
            levels = torch.repeat_interleave(counts.to(device), output_size=total)
            return levels, torch.arange(total, device=device) - starts.index_select(0, levels)

        levels, serials = numbered(extents.prod(1))
        widths, lines, offsets = extents[:, 1].to(device).index_select(0, levels), [], []
        steps = serials // widths
        for axis, own_steps in enumerate((steps, serials - steps * widths)):
            own, positions = numbered(extents[:, axis])
            starts = (extents[:, axis].cumsum(0) - extents[:, axis]).to(device)
            lines.append(_Lines(own, positions + int(origin[axis]), starts.index_select(0, levels) + own_steps))
            here = lines[-1].positions[:, None]
            allowed = (here >= firsts[:, axis].to(device)) & (here <= lasts[..., axis].to(device)[own])
            values = 0.0 if axis else bank.offsets.T[octave_offsets(pyramid, bank)][own]
            offsets.append(torch.where(allowed, values, -torch.inf).index_select(0, lines[-1].of_windows))
        cells = torch.stack([own.positions.index_select(0, own.of_windows) for own in lines], 1)
        lattice = Lattice(pyramid, bank, (lines[0], lines[1]), levels, cells, offsets[0] + offsets[1])
        return lattice if rule == PlacementRule() else lattice._ruled(rule, boxes)

    def _ruled(self, rule: PlacementRule, boxes: Tensor | None) -> "Lattice":
        pyramid, levels = self.pyramid, self.levels
        sizes, size_of_view = self.bank.root_sizes.unique(dim=0, return_inverse=True)
        images, strides = pyramid.images[levels, None], pyramid.strides[levels, None]
        windows = cell_boxes(self.cells[:, None], sizes, strides)
        verdicts = rule.allows(windows, strides, pyramid.image_sizes[images], None if boxes is None else boxes[images])
        offsets = self.offsets.masked_fill(~verdicts[:, size_of_view], -torch.inf)
        used = (offsets > -torch.inf).any(1).nonzero()[:, 0]
        rows, columns = (own._replace(of_windows=own.of_windows[used]) for own in self.lines)
        return Lattice(pyramid, self.bank, (rows, columns), levels[used], self.cells[used], offsets[used])

    def root_scores(self, responses: Tensor, tuning: Tuning) -> Tensor:
        """(N, V): the offsets, plus the (H, W, V * T) responses of the roots' tiles."""
        canvas, anchors = self.pyramid.roots, self.bank.tile_anchors.transpose(0, 1)
        lines = [
            canvas.lines(axis, own.levels[:, None, None], own.positions[:, None, None] + anchors[..., axis], reach)
            for axis, (own, reach) in enumerate(zip(self.lines, canvas.margin, strict=True))
        ]
        return self.offsets + self._sums(responses, lines, tuning)

    def part_scores(self, responses: Tensor, corners: Tensor, tuning: Tuning, held: Canvas | None = None) -> Tensor:
        """(N, V): the parts at their best positions, from (V * P, H, W) responses with levels at (L, 2) even corners.

        Every level must have the radius around it. If they lie on a canvas,
        anchors further out than its margin are `held` within it.
        """
        bank, anchors = self.bank, self.bank.anchors.transpose(0, 1)
        # Roots read every second part cell, starting from an even one or an odd one as the part's anchor says.
        phases, deformations = bank.anchors.flatten(0, 1) % 2, bank.deformations.flatten(0, 1)
        skipped = bank.radius % 2  # so that the first anchor is even
        maps = responses.permute(1, 2, 0)[None, skipped:, skipped:]
        moved = inner_distance_transform(maps, deformations, bank.radius, 2, phases, tuning.compiled)
        lines = []
        for axis, own in enumerate(self.lines):
            halves = own.positions[:, None, None] + anchors[..., axis] // 2
            if held is not None:
                ends = (held.shapes[own.levels, axis, None, None] + 1 - anchors[..., axis] % 2) // 2
                halves = halves.clamp(min=-held.margin[axis] // 2).minimum(ends)
            lines.append(halves + corners[own.levels, axis, None, None] // 2 - (bank.radius + skipped) // 2)
        return self._sums(moved[0], lines, tuning)

    def _sums(self, maps: Tensor, lines: list[Tensor], tuning: Tuning) -> Tensor:
        """Add up each view's n of the (H, W, V * n) maps, at (lines, n, V) rows and columns."""
        (height, width, count), views = maps.shape, len(self.bank.labels)
        kind = torch.int32 if maps.numel() < 2**31 else torch.int64
        down = lines[0].clamp(0, height - 1) * (width * count)  # only views that are not allowed stray
        across = lines[1].clamp(0, width - 1) * count + torch.arange(count, device=maps.device).view(views, -1).T
        tables = (own.to(kind).flatten(1).contiguous() for own in (down, across))
        values, (down, across) = maps.reshape(-1), tables
        # A few windows at a time, so that what was read is still in a CPU's cache when it is added up.
        step = _READS_AT_ONCE // count if maps.is_cpu else len(self.levels)
        pieces = zip(*(own.of_windows.split(max(step, 1)) for own in self.lines), strict=True)
        reads = (_read[tuning.compiled](values, down, across, *own).unflatten(1, (-1, views)) for own in pieces)
        return torch.cat([own.sum(1) for own in reads])
