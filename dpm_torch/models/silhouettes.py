"""Pixel masks: a box's density map and colours, refined by the shapes that its class has learned.

All the work is done in a frame of fixed size around the box, mirrored for a twin. So objects of one component line up,
and many are refined at once.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dpm_torch.grouping.groups import Groups
from dpm_torch.grouping.superpixels import colour_space, soft_colours
from dpm_torch.models.masked import lattice
from dpm_torch.models.windows import Windows
from dpm_torch.ops.cropping import warp_box
from dpm_torch.ops.histograms import to_pixels
from dpm_torch.rows import Rows

SIDE, PART_SIDE = 96, 12  # pixels of a frame, and of a part's mean mask

_RIM = 12  # of a frame's pixels lie beyond each side of the box
_MARGIN = _RIM / (SIDE - 2 * _RIM)
_BOX = ..., slice(_RIM, -_RIM), slice(_RIM, -_RIM)
_PART_REACH, _PART_WEIGHT = 1.3, 1.0  # a part's mean mask is this much larger than the part
_NEIGHBOURS = [(s * y, s * x) for s in (1, -1, 3, -3) for y, x in ((0, 1), (1, 0), (1, 1), (1, -1))]
_PRIOR, _DENSITY, _COLOUR, _SMOOTHNESS, _TIGHTNESS = 1.0, 2.5, 2.0, 3.5, 1.5  # weights, in log odds
_BIAS, _FILL = 0.1, 4.0  # towards the object, and more so the more of its box the class usually fills
_ROUNDS, _FRAMES_AT_ONCE = 3, 8


@dataclass(frozen=True)
class Frames(Rows):
    """N boxes."""

    pixels: Tensor  # (N, C, SIDE, SIDE) uint8
    density: Tensor  # (N, SIDE, SIDE)
    within: Tensor  # (N, SIDE, SIDE) bool: what lies within the photo
    parts: Tensor  # (N, P, 4): their boxes, as shares of the frame

    @staticmethod
    def of(image: Tensor, windows: Windows, groups: Groups) -> "Frames":
        boxes, twins, pixels = windows.boxes, windows.twins, to_pixels(image)
        crops = torch.stack([warp_box(pixels, box, (_MARGIN, _MARGIN), (SIDE, SIDE)) for box in boxes.tolist()])
        crops = torch.where(twins[:, None, None, None], crops.flip(3), crops).round().byte()
        sides = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
        frames = boxes + sides * boxes.new_tensor([-_MARGIN, -_MARGIN, _MARGIN, _MARGIN])
        parts = (windows.filter_boxes[:, 1:] - frames[:, None, :2].repeat(1, 1, 2)) / (sides * (1 + 2 * _MARGIN))[
            :, None
        ]
        parts[twins, :, ::2] = 1 - parts[twins, :, ::2].flip(2)
        positions = lattice(frames, twins, (SIDE, SIDE))
        within = groups.at(torch.ones_like(groups.density), *positions) > 0
        return Frames(crops.expand(-1, 3, -1, -1), groups.at(groups.density, *positions), within, parts)


class ShapePrior(nn.Module):
    """How often each pixel belongs to the object: `whole` (SIDE, SIDE) in the frame, and `parts` around each part."""

    whole: Tensor
    parts: Tensor

    def __init__(self, whole: Tensor, parts: Tensor) -> None:
        super().__init__()
        if whole.shape != (SIDE, SIDE) or parts.shape[1:] != (PART_SIDE, PART_SIDE):
            raise ValueError(f"a shape prior has {SIDE} pixels a side, and each of its parts {PART_SIDE}")
        self.register_buffer("whole", whole)
        self.register_buffer("parts", parts.float())

    @staticmethod
    def vague(parts: int, device: torch.device) -> "ShapePrior":
        """A blob that fills half of the box, and says nothing of the parts."""
        squares = torch.linspace(-1 - 2 * _MARGIN, 1 + 2 * _MARGIN, SIDE, device=device).square()
        blob = (0.9 - 0.6 * (squares[:, None] + squares)).clamp(min=0.15)
        return ShapePrior(blob, blob.new_full((parts, PART_SIDE, PART_SIDE), torch.nan))

    @staticmethod
    def mean_of(masks: Tensor, parts: Tensor) -> "ShapePrior":
        """From (N, SIDE, SIDE) masks and their frames' (N, P, 4) parts."""
        masks, (down, across) = masks.float(), _part_samples(parts)
        own = F.normalize(down, p=1, dim=2).mT @ masks[:, None] @ F.normalize(across, p=1, dim=2)
        return ShapePrior(F.avg_pool2d(masks.mean(0)[None], 3, 1, 1)[0], own.mean(0))

    def forward(self, parts: Tensor) -> Tensor:
        """The (N, SIDE, SIDE) prior of frames whose parts lie at (N, P, 4)."""
        known = self.parts.isfinite().all(2).all(1)
        taper = 1 - torch.linspace(-1, 1, 2 * PART_SIDE + 1, device=parts.device)[1::2].square()
        down, across = (own * taper for own in _part_samples(parts[:, known]))
        votes, weights = (down @ self.parts[known] @ across.mT).sum(1), down.sum(3).mT @ across.sum(3)
        return (self.whole + _PART_WEIGHT * votes) / (1 + _PART_WEIGHT * weights)


def _part_samples(parts: Tensor) -> tuple[Tensor, Tensor]:
    """The (N, P, SIDE, PART_SIDE) weights that interpolate a part's rows, and its columns, into the frame."""
    pixels, own = ((torch.arange(count, device=parts.device) + 0.5) / count for count in (SIDE, PART_SIDE))
    centres, sides = (parts[..., :2] + parts[..., 2:]) / 2, (parts[..., 2:] - parts[..., :2]) * _PART_REACH
    positions = (pixels - centres[..., None]) / sides[..., None] + 0.5
    weights = (1 - (positions[..., None] - own).abs() * PART_SIDE).clamp(min=0)
    return weights[:, :, 1], weights[:, :, 0]


def refine(frames: Frames, prior: ShapePrior) -> Tensor:
    """The (N, SIDE, SIDE) log odds that each pixel is the object's, by mean-field steps in a random field."""
    starts = range(0, len(frames), _FRAMES_AT_ONCE)
    return torch.cat([_refine(frames[start : start + _FRAMES_AT_ONCE], prior) for start in starts])


def _refine(frames: Frames, prior: ShapePrior) -> Tensor:
    def around(maps: Tensor) -> list[Tensor]:
        return [maps[..., _RIM + y : SIDE - _RIM + y, _RIM + x : SIDE - _RIM + x] for y, x in _NEIGHBOURS]

    lab = colour_space(frames.pixels.float())
    colours = soft_colours(lab.flatten(2).mT.contiguous())
    distances = torch.stack([(other - lab[_BOX]).square().sum(1) for other in around(lab)])
    bonds = (distances / (2 * distances[:4].mean((0, 2, 3), keepdim=True) + 1)).clamp(max=20).neg().exp()

    density = frames.density[_BOX] / frames.density[_BOX].amax((1, 2), True).clamp(min=1e-6)
    fixed = _PRIOR * prior(frames.parts)[_BOX].logit(0.03) + _DENSITY * (density - 0.4 * density.amax((1, 2), True))
    fixed += _BIAS + _FILL * (prior.whole[_BOX].mean() - 0.5).clamp(-0.2, 0.15)
    odds = fixed.new_full(frames.density.shape, -10)
    odds[_BOX] = fixed
    for _ in range(_ROUNDS):
        beliefs = odds.sigmoid()
        histograms = F.normalize(
            torch.stack([beliefs, (1 - beliefs) * frames.within], 1).flatten(2) @ colours, p=1, dim=2
        )
        figure, ground = ((histograms + 1e-3) @ colours.mT).log().unflatten(2, (SIDE, SIDE))[_BOX].unbind(1)
        for _ in range(2):
            pulls = (bonds * torch.stack(around((odds / 2).tanh()))).mean(0)
            odds[_BOX] = _tightened(fixed + _COLOUR * (figure - ground) + _SMOOTHNESS * pulls)
    return odds


def _tightened(odds: Tensor) -> Tensor:
    """A box is tight, so each of its rows and columns holds some of the object: lift their likeliest pixels."""
    lifts = [(_TIGHTNESS - top).clamp(min=0) * (odds - top).exp() for top in (odds.amax(1, True), odds.amax(2, True))]
    return odds + torch.maximum(*lifts)


def paste(odds: Tensor, windows: Windows, size: tuple[int, int]) -> Tensor:
    """The (N, H, W) masks of a photo, from `refine`'s result for its windows."""
    masks = torch.zeros(len(windows), *size, dtype=torch.bool, device=odds.device)
    odds = torch.where(windows.twins[:, None, None], odds.flip(2), odds)[_BOX]
    for mask, own, (rows, columns) in zip(masks, odds, windows.pixel_spans(), strict=True):
        mask[rows, columns] = F.interpolate(own[None, None], mask[rows, columns].shape, mode="bilinear")[0, 0] > 0
    return masks
