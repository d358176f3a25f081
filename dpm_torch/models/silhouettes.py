"""Pixel masks: a box's density map and colours, refined by the shapes that its class has learned.

All the work is done in a frame of fixed size around the box, mirrored for a twin. So objects of one component line up,
and many are refined at once.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dpm_torch.features.backbones import Backbone, affinities, whitened
from dpm_torch.features.extractors import Extractor
from dpm_torch.grouping.groups import Groups
from dpm_torch.grouping.superpixels import colour_space, soft_colours
from dpm_torch.models.masked import lattice
from dpm_torch.models.windows import Windows
from dpm_torch.ops.cropping import crop, grown
from dpm_torch.ops.histograms import resized_pixels
from dpm_torch.ops.resampling import resize
from dpm_torch.rows import Rows

SIDE, PART_SIDE = 96, 12  # pixels of a frame, and of a part's mean mask

_RIM = 12  # of a frame's pixels lie beyond each side of the box
_MARGIN = _RIM / (SIDE - 2 * _RIM)
_BOX = ..., slice(_RIM, -_RIM), slice(_RIM, -_RIM)
_PART_REACH, _PART_WEIGHT = 1.3, 1.0  # a part's mean mask is this much larger than the part
_NEIGHBOURS = [(s * y, s * x) for s in (1, -1, 3, -3) for y, x in ((0, 1), (1, 0), (1, 1), (1, -1))]
_PRIOR, _DENSITY, _COLOUR, _SMOOTHNESS, _TIGHTNESS = 1.0, 2.5, 2.0, 3.5, 1.5  # weights, in log odds
_BIAS, _FILL = 0.1, 4.0  # towards the object, and more so the more of its box the class usually fills
_TOKENS = 24  # along a frame's side
_ALIKE, _CLASS_TOKENS = 2.0, 6.0  # weights: of the votes of like tokens, and of the class's filter
_FILTER_FRAMES = 100
_ENOUGH_PIXELS = 512  # along a box, to make its frame from
_ROUNDS, _FRAMES_AT_ONCE = 3, 8


@dataclass(frozen=True)
class Frames(Rows):
    """N boxes."""

    pixels: Tensor  # (N, C, SIDE, SIDE) uint8
    density: Tensor  # (N, SIDE, SIDE)
    within: Tensor  # (N, SIDE, SIDE) bool: what lies within the photo
    parts: Tensor  # (N, P, 4): their boxes, as shares of the frame
    tokens: Tensor  # (N, _TOKENS, _TOKENS, D) float16: a pretrained network's, of the frame alone; D is 0 for HOG

    @staticmethod
    def of(image: Tensor, windows: Windows, groups: Groups, extractor: Extractor) -> "Frames":
        boxes, twins = windows.boxes, windows.twins
        regions = [_framed(image, box) for box in boxes.tolist()]
        crops = torch.stack([resized_pixels(region, (SIDE, SIDE)) for region in regions])
        tokens = crops.new_zeros(len(crops), 0, _TOKENS, _TOKENS)
        if isinstance(extractor, Backbone):
            maps = (extractor.tokens(own, _TOKENS**2).maps.permute(2, 0, 1) for own in regions)
            tokens = torch.stack([resize(own, (_TOKENS, _TOKENS)) for own in maps])
        tokens = torch.where(twins[:, None, None, None], tokens.flip(3), tokens).permute(0, 2, 3, 1).half()
        crops = torch.where(twins[:, None, None, None], crops.flip(3), crops).round().byte()
        sides = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
        frames = boxes + sides * boxes.new_tensor([-_MARGIN, -_MARGIN, _MARGIN, _MARGIN])
        parts = (windows.filter_boxes[:, 1:] - frames[:, None, :2].repeat(1, 1, 2)) / (sides * (1 + 2 * _MARGIN))[
            :, None
        ]
        parts[twins, :, ::2] = 1 - parts[twins, :, ::2].flip(2)
        positions = lattice(frames, twins, (SIDE, SIDE))
        within = groups.at(torch.ones_like(groups.density), *positions) > 0
        return Frames(crops.expand(-1, 3, -1, -1), groups.at(groups.density, *positions), within, parts, tokens)


def _framed(image: Tensor, box: list[float]) -> Tensor:
    """A box's pixels with its margins. Of a very large one, only every few rows and columns."""
    x1, y1, x2, y2 = box
    down, across = (max(int(side / _ENOUGH_PIXELS), 1) for side in (y2 - y1, x2 - x1))
    thinned_box = x1 / across, y1 / down, x2 / across, y2 / down
    return crop(image[:, ::down, ::across], grown(thinned_box, (_MARGIN, _MARGIN)))


class ShapePrior(nn.Module):
    """How often each pixel belongs to the object: `whole` (SIDE, SIDE) in the frame, and `parts` around each part.

    With pretrained features, `token_filter` (D + 1,) holds the weights and the offset of a token's log odds.
    """

    whole: Tensor
    parts: Tensor
    token_filter: Tensor | None

    def __init__(self, whole: Tensor, parts: Tensor, token_filter: Tensor | None = None) -> None:
        super().__init__()
        if whole.shape != (SIDE, SIDE) or parts.shape[1:] != (PART_SIDE, PART_SIDE):
            raise ValueError(f"a shape prior has {SIDE} pixels a side, and each of its parts {PART_SIDE}")
        self.register_buffer("whole", whole)
        self.register_buffer("parts", parts.float())
        self.register_buffer("token_filter", token_filter)

    @staticmethod
    def vague(parts: int, device: torch.device) -> "ShapePrior":
        """A blob that fills half of the box, and says nothing of the parts."""
        squares = torch.linspace(-1 - 2 * _MARGIN, 1 + 2 * _MARGIN, SIDE, device=device).square()
        blob = (0.9 - 0.6 * (squares[:, None] + squares)).clamp(min=0.15)
        return ShapePrior(blob, blob.new_full((parts, PART_SIDE, PART_SIDE), torch.nan))

    @staticmethod
    def mean_of(masks: Tensor, frames: Frames) -> "ShapePrior":
        """From (N, SIDE, SIDE) masks and their frames."""
        masks, (down, across) = masks.float(), _part_samples(frames.parts)
        own = F.normalize(down, p=1, dim=2).mT @ masks[:, None] @ F.normalize(across, p=1, dim=2)
        token_filter = _token_filter(frames.tokens, _on_tokens(masks)) if frames.tokens.numel() else None
        return ShapePrior(F.avg_pool2d(masks.mean(0)[None], 3, 1, 1)[0], own.mean(0), token_filter)

    def forward(self, parts: Tensor) -> Tensor:
        """The (N, SIDE, SIDE) prior of frames whose parts lie at (N, P, 4)."""
        known = self.parts.isfinite().all(2).all(1)
        taper = 1 - torch.linspace(-1, 1, 2 * PART_SIDE + 1, device=parts.device)[1::2].square()
        down, across = (own * taper for own in _part_samples(parts[:, known]))
        votes, weights = (down @ self.parts[known] @ across.mT).sum(1), down.sum(3).mT @ across.sum(3)
        return (self.whole + _PART_WEIGHT * votes) / (1 + _PART_WEIGHT * weights)


def _on_tokens(maps: Tensor) -> Tensor:
    return F.avg_pool2d(maps, SIDE // _TOKENS).flatten(1)


def _on_box(values: Tensor) -> Tensor:
    """(N, tokens) values at the pixels of the frames' boxes."""
    return F.interpolate(values.view(-1, 1, _TOKENS, _TOKENS), (SIDE, SIDE), mode="bicubic")[:, 0][_BOX]


def _token_filter(tokens: Tensor, shares: Tensor) -> Tensor:
    """The discriminant of frames' tokens, given their (N, tokens) shares of object. The two means score 1 and -1."""
    step = -(-len(tokens) // _FILTER_FRAMES)
    tokens, shares = tokens[::step].flatten(0, 2).float(), shares[::step].flatten()
    figure, ground = F.normalize(torch.stack([shares, 1 - shares]) + 1e-9, p=1) @ tokens
    weights = whitened((figure - ground)[None], tokens)[0]
    weights = 2 * weights / (weights @ (figure - ground)).clamp(min=1e-6)
    return torch.cat([weights, -(weights @ (figure + ground))[None] / 2])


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
    alike = affinities(frames.tokens.float()) if frames.tokens.numel() else None
    if alike is not None and prior.token_filter is not None:
        scores = frames.tokens.float() @ prior.token_filter[:-1] + prior.token_filter[-1]
        fixed += _CLASS_TOKENS * _on_box(scores)
    odds = fixed.new_full(frames.density.shape, -10)
    odds[_BOX] = fixed
    for _ in range(_ROUNDS):
        beliefs = odds.sigmoid()
        histograms = F.normalize(
            torch.stack([beliefs, (1 - beliefs) * frames.within], 1).flatten(2) @ colours, p=1, dim=2
        )
        figure, ground = ((histograms + 1e-3) @ colours.mT).log().unflatten(2, (SIDE, SIDE))[_BOX].unbind(1)
        cues = fixed + _COLOUR * (figure - ground)
        if alike is not None:
            cues += _ALIKE * _on_box((alike @ _on_tokens(beliefs)[..., None]).logit(0.02))
        for _ in range(2):
            pulls = (bonds * torch.stack(around((odds / 2).tanh()))).mean(0)
            odds[_BOX] = _tightened(cues + _SMOOTHNESS * pulls)
    return odds


def _tightened(odds: Tensor) -> Tensor:
    """A box is tight, so each of its rows and columns holds some of the object: lift their likeliest pixels."""
    lifts = [(_TIGHTNESS - top).clamp(min=0) * (odds - top).exp() for top in (odds.amax(1, True), odds.amax(2, True))]
    return odds + torch.maximum(*lifts)


def paste(odds: Tensor, windows: Windows) -> list[Tensor]:
    """From `refine`'s result, each window's mask over the pixels of its box."""
    odds = torch.where(windows.twins[:, None, None], odds.flip(2), odds)[_BOX]
    sizes = [(rows.stop - rows.start, columns.stop - columns.start) for rows, columns in windows.pixel_spans()]
    return [
        F.interpolate(frame[None, None], size, mode="bilinear")[0, 0] > 0
        for frame, size in zip(odds, sizes, strict=True)
    ]
