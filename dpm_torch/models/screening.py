"""A cheaper search: score every window on few principal features, and only the promising ones exactly.

Neighbouring cells are alike, and so are learned filters. So each block of 3 x 3 cells is projected once, for all
classes, onto the few directions that keep most of the filters' responses. A 6 x 6 filter then has four taps of 16 to
128 values in place of 36 taps of 32.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dpm_torch.features.extractors import HOG, Extractor
from dpm_torch.features.layouts import SlidingLayout
from dpm_torch.features.pyramid import Canvas, Pyramid, extract_levels
from dpm_torch.models.bank import FilterBank
from dpm_torch.models.lattice import Lattice
from dpm_torch.models.placements import Placements, octave_offsets
from dpm_torch.models.rules import PlacementRule
from dpm_torch.models.scoring import RootScores
from dpm_torch.ops.deformation import axis_costs
from dpm_torch.ops.tuning import Kernel, Tuning

BLOCK = 3

_DIRECTIONS = 16, 32, 48, 64, 80, 96, 128  # the fewest are taken that keep the loss within the next bound
_MAX_LOSS = 0.066  # of the spread of the filters' responses
# These two count in standard deviations of what a view's score loses. Objects lose far more than the background does.
_MARGIN = 7.0  # between a window's approximate score and the threshold
_TIE = 2.0  # between a part's best position and the others that are scored exactly too
_RIDGE = 1e-5
_PLACED_AT_ONCE = 256


class _Reduced(NamedTuple):
    """A bank's filters on the projected features, as `conv2d` takes them."""

    tiles: Tensor
    parts: Tensor
    losses: Tensor  # (V, directions): the standard deviation of what a view's score loses with the first 1, 2, ...


@dataclass(frozen=True)
class Screen:
    """Some banks' filters, reduced together."""

    banks: Sequence[FilterBank]
    projection: Tensor  # (directions, C, BLOCK, BLOCK)
    losses: list[float]  # the share of the responses' spread that is lost with the first 1, 2, ... directions
    reduced: list[_Reduced]

    @staticmethod
    def of(banks: Sequence[FilterBank], extractor: Extractor) -> "Screen | None":
        """None where it would not pay: without parts or padding, or for filters that are not smooth.

        Its margins rest on the statistics of HOG, so other features have none either.
        """
        if not isinstance(extractor, HOG):
            return None
        if not all(bank.parts.shape[1] and min(map(min, bank.host_paddings)) >= BLOCK for bank in banks):
            return None
        root, inverse = (own.to(banks[0].parts.device) for own in _block_statistics(extractor))
        filters = [[_blocks(own) @ root for own in (bank.tiles, bank.parts)] for bank in banks]  # (V, n, h, w, D)
        rows = torch.cat([own.flatten(0, 3) for pair in filters for own in pair])
        values, vectors = torch.linalg.eigh((rows.T @ rows).nan_to_num(0, 0, 0))
        losses, basis = (values.cumsum(0) / values.sum()).clamp(min=0).sqrt().flip(0)[1:].tolist(), vectors.flip(1)
        if not losses[min(_DIRECTIONS[-1], len(losses)) - 1] < _MAX_LOSS:
            return None
        reduced = []
        for pair in filters:
            turned = [own @ basis for own in pair]
            energies = torch.cat([own.flatten(1, 3) for own in turned], 1).square().sum(1)
            tiles, parts = (own[..., : _DIRECTIONS[-1]].flatten(0, 1).permute(0, 3, 1, 2) for own in turned)
            reduced.append(_Reduced(tiles, parts, (energies.flip(1).cumsum(1).flip(1)[:, 1:] + 1e-6).sqrt()))
        projection = (basis.T @ inverse).unflatten(1, (BLOCK, BLOCK, -1)).permute(0, 3, 1, 2)
        return Screen(banks, projection, losses, reduced)

    @torch.no_grad()
    def search(self, pyramid: Pyramid, tuning: Tuning, threshold: float) -> Iterator["ScreenedScores"]:
        """Each bank's approximate scores under the default rule, without waiting for the device.

        Few windows score far above the SVM's margin of -1, so a higher `threshold` affords a rougher screen.
        """
        slack = 1 + 2 * min(max(threshold + 1, 0), 0.5)
        count = next(own for own in _DIRECTIONS if self.losses[min(own, len(self.losses)) - 1] < _MAX_LOSS * slack)
        count = min(count, len(self.losses))
        projection = self.projection[:count].to(tuning.dtype)
        whole = F.conv2d(pyramid.features[None].permute(0, 3, 1, 2).to(tuning.dtype), projection)
        roots = whole[:, :, len(pyramid.features) - len(pyramid.roots.features) :]
        parts = whole[:, :, : len(pyramid.parts.features) - BLOCK + 1]
        for bank, own in zip(self.banks, self.reduced, strict=True):
            lattice, corners = Lattice.of(pyramid, bank, PlacementRule()), pyramid.parts.corners
            tiles = F.conv2d(roots, own.tiles[:, :count].to(tuning.dtype), dilation=BLOCK)[0].permute(1, 2, 0)
            responses = F.conv2d(parts, own.parts[:, :count].to(tuning.dtype), dilation=BLOCK)[0]
            scores = lattice.root_scores(tiles, tuning) + lattice.part_scores(responses, corners, tuning, pyramid.parts)
            found = (
                lattice.levels,
                lattice.cells,
                scores,
                _MARGIN * slack * own.losses[:, count - 1],
                responses,
                corners,
            )
            yield ScreenedScores(pyramid, bank, *found, tuning.compiled)


@dataclass(frozen=True)
class ScreenedScores(RootScores):
    """Approximate scores, whose placements have exact ones."""

    compiled: bool

    def place(self, windows: Tensor, views: Tensor) -> Placements:
        pyramid, bank, levels, cells = self.pyramid, self.bank, self.levels[windows], self.cells[windows]
        count, radius = bank.parts.shape[1], bank.radius
        maps = views[:, None] * count + torch.arange(count, device=views.device)
        anchors = 2 * cells[:, None] + bank.anchors[views]  # (n, P, 2)
        moves = torch.arange(-radius, radius + 1, device=views.device)
        positions, paddings = anchors[..., None] + moves, bank.paddings[views, None, :, None]
        lasts = (pyramid.parts.shapes[levels] - cells.new_tensor(bank.parts.shape[2:4]))[:, None, :, None] + paddings
        costs = axis_costs(bank.deformations[views], -moves)
        down, across = costs.masked_fill((positions < -paddings) | (positions > lasts), torch.inf).unbind(2)
        ys, xs = _lines(pyramid.parts, levels, positions)

        responses = self.part_responses.permute(1, 2, 0)
        ys, xs = (own.clamp(0, side - 1) for own, side in zip((ys, xs), responses.shape, strict=False))
        rough = _windows[self.compiled](responses, ys, xs, maps, down.contiguous(), across.contiguous())
        rough = rough.flatten(2)
        tried = rough > rough.amax(2, keepdim=True) - self.margins[views, None, None] * (_TIE / _MARGIN)
        where = placement, part, move = tried.nonzero().unbind(1)
        row, column = (placement, part, move // len(moves)), (placement, part, move % len(moves))
        exact = self._responses(pyramid.parts, bank.parts, maps[placement, part], ys[row], xs[column])
        parts, best = rough.fill_(-torch.inf).index_put_(where, exact - down[row] - across[column]).max(2)
        displacements = radius - torch.stack([best // len(moves), best % len(moves)], 2)

        count = bank.tiles.shape[1]
        maps = views[:, None] * count + torch.arange(count, device=views.device)
        corners = _lines(pyramid.roots, levels, (cells[:, None] + bank.tile_anchors[views])[..., None])
        roots = self._responses(pyramid.roots, bank.tiles, *(own.flatten() for own in (maps, *corners))).view_as(maps)
        scores = roots.sum(1) + parts.sum(1) + bank.offsets[views, octave_offsets(pyramid, bank)[levels]]
        return Placements(pyramid, bank, levels, cells, views, displacements, scores)

    def _responses(self, canvas: Canvas, filters: Tensor, maps: Tensor, ys: Tensor, xs: Tensor) -> Tensor:
        """The fp32 responses of (n,) `maps` among (V, m, h, w, C) filters, at (n,) corners."""
        (_, width, channels), height = canvas.features.shape, filters.shape[2]
        span, table = filters.shape[3] * channels, canvas.features.flatten()
        spans = table.as_strided(((len(table) - span) // channels + 1, span), (channels, 1))  # a filter's row, anywhere
        starts = (ys * width + xs)[:, None] + torch.arange(height, device=ys.device) * width
        weights, step = filters.flatten(0, 1).flatten(2), _PLACED_AT_ONCE * (16 if self.compiled else 1)
        pieces = zip(starts.split(step), maps.split(step), strict=True)
        return torch.cat([_products[self.compiled](spans, weights, *own) for own in pieces])


def _lines(canvas: Canvas, levels: Tensor, positions: Tensor) -> list[Tensor]:
    """(n, m, 2, k) positions as (n, m, k) rows and columns of the canvas."""
    return [canvas.lines(axis, levels[:, None, None], positions[:, :, axis], canvas.margin[axis]) for axis in (0, 1)]


@Kernel
def _windows(responses: Tensor, ys: Tensor, xs: Tensor, maps: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """The (n, P, T, T) responses at each part's rows and columns, less the costs of moving there."""
    return responses[ys[..., None], xs[..., None, :], maps[..., None, None]] - down[..., None] - across[..., None, :]


@Kernel
def _products(spans: Tensor, weights: Tensor, starts: Tensor, maps: Tensor) -> Tensor:
    """(n,): the products of (F, h, span) `weights[maps]` with the `spans` at (n, h) `starts`."""
    return (F.embedding(starts, spans) * weights.index_select(0, maps)).sum((1, 2))


def _blocks(filters: Tensor) -> Tensor:
    """(..., h, w, C) -> (..., h / BLOCK, w / BLOCK, BLOCK * BLOCK * C), filled up with zeros."""
    filters = F.pad(filters, (0, 0, 0, -filters.shape[-2] % BLOCK, 0, -filters.shape[-3] % BLOCK))
    return filters.unflatten(-2, (-1, BLOCK)).unflatten(-4, (-1, BLOCK)).transpose(-4, -3).flatten(-3)


@functools.lru_cache(4)
def _block_statistics(extractor: Extractor) -> tuple[Tensor, Tensor]:
    """The square root of the second moment of blocks of features, and its inverse.

    They come from a fixed picture of overlapping discs and bars, whose edges have the statistics of a photo's.
    """
    generator, side = torch.Generator().manual_seed(0), 192
    pixels = torch.cartesian_prod(torch.arange(side), torch.arange(side)).float().T
    picture = torch.zeros(side * side)
    for number, (y, x, size, turn, stretch, grey) in enumerate(torch.rand(150, 6, generator=generator).tolist()):
        angle = torch.tensor(3.1416 * (turn if number % 2 else round(2 * turn) / 2))
        axes = torch.tensor([[angle.cos(), angle.sin()], [-angle.sin(), angle.cos()]]) * torch.tensor(
            [[1], [8**stretch]]
        )
        offsets = axes @ (pixels - torch.tensor([[y], [x]]) * side)
        picture[offsets.square().sum(0) < (5 * 20 ** (size * (1 - number / 200))) ** 2] = grey
    picture = (0.9 * picture + 0.03 * torch.rand(side * side, generator=generator)).view(1, side, side)
    outside = extractor.outside
    levels = extract_levels(picture.to(outside.device), extractor, SlidingLayout(2)).levels
    maps = [F.pad(level.parts - outside, (0, 0, 3, 3, 3, 3)) + outside for level in levels]
    maps += [extractor.mirror(own) for own in maps]
    blocks = torch.cat(
        [own.unfold(0, BLOCK, 2).unfold(1, BLOCK, 1).movedim(2, 4).flatten(2).flatten(0, 1) for own in maps]
    )
    values, vectors = torch.linalg.eigh((blocks.T @ blocks / len(blocks)).double().cpu())
    roots = (values.clamp(min=0) + _RIDGE).sqrt()
    return (vectors * roots @ vectors.T).float(), (vectors / roots @ vectors.T).float()
