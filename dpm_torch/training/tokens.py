"""What is learned on a pretrained network's tokens before any DPM: their projection, and maps from image labels.

Both are linear discriminant analysis: a filter is the whitened difference of two mean tokens.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from dpm_torch.data.samples import Box
from dpm_torch.features.backbones import NETWORKS, Backbone, affinities, whitened
from dpm_torch.models.class_maps import LEVEL, ClassMaps
from dpm_torch.training.team import Team

T = TypeVar("T")

Example = tuple[int, int, Box | None]  # a photo, a label, and where that lies: None is everywhere

_PHOTOS, _EXAMPLES, _MAP_PHOTOS = 200, 60, 100  # for the statistics; of a class, for the projection and for its map
_SAMPLED = 100  # tokens of a photo
_CLASS_WEIGHT = 2.0  # of a class's direction in the projection, against a principal one
_MAP_ROUNDS = 2
_SURROUND = 0.7  # how much of a class's background comes from its own photos; the rest is from the negatives


def evenly(items: Sequence[T], count: int) -> Sequence[T]:
    """At most `count` items, from all along the sequence."""
    return [items[number * len(items) // count] for number in range(count)] if len(items) > count else items


def sampled(tokens: Tensor) -> Tensor:
    """Some of (h, w, D) tokens, as (n, D). The draw is the same for all photos of a shape."""
    flat = tokens.flatten(0, 1)
    return flat[torch.randperm(len(flat), generator=torch.Generator().manual_seed(0))[:_SAMPLED]]


def fit_projection(
    backbone: Backbone, read: Callable[[int], Tensor], photos: int, examples: Sequence[Example], team: Team
) -> None:
    """Keep the directions that tell the classes apart, in up to half of the channels, and then their principal ones."""

    def inside(example: Example) -> Tensor:
        photo, _, box = example
        tokens, (_, height, width) = backbone.tokens(read(photo)).maps, read(photo).shape
        x1, y1, x2, y2 = box or (0, 0, width, height)
        rows, columns = (
            slice(min(int(start * count / side), count - 1), int(end * count / side) + 1)
            for start, end, side, count in ((y1, y2, height, tokens.shape[0]), (x1, x2, width, tokens.shape[1]))
        )
        return sampled(tokens[rows, columns])

    labels = sorted({label for _, label, _ in examples})
    chosen = [own for label in labels for own in evenly([e for e in examples if e[1] == label], _EXAMPLES)]
    anywhere: list[Example] = [(photo, -1, None) for photo in evenly(range(photos), _PHOTOS)]
    found = team.map(inside, anywhere + chosen, "projection")
    background, found = torch.cat(found[: len(anywhere)]), found[len(anywhere) :]
    mean, count = background.mean(0), backbone.channels - 1
    means = [torch.stack([t.mean(0) for t, e in zip(found, chosen, strict=True) if e[1] == k]).mean(0) for k in labels]
    classes = whitened(torch.stack(means) - mean, background)
    if len(classes) > count // 2:
        classes = torch.linalg.svd(F.normalize(classes), full_matrices=False).Vh[: count // 2]
    principal = torch.linalg.eigh(torch.cat(found).T.cov(correction=0)).eigenvectors.flip(1)
    directions = torch.cat([classes.T, principal[:, : count - len(classes)]], 1)
    directions *= directions.gather(0, directions.abs().argmax(0, keepdim=True)).sign()  # rounding could flip one
    spreads = ((torch.cat([background, *found]) - mean) @ directions).square().mean(0).sqrt()
    directions = directions / spreads.clamp(min=1e-6)
    directions[:, : len(classes)] *= _CLASS_WEIGHT
    backbone.mean.copy_(mean)
    backbone.projection.copy_(directions)


def learn_class_map(positives: Iterable[Tensor], negatives: Tensor, power: float = 1.0) -> ClassMaps:
    """One class's map, from the (h, w, D) tokens of photos that show it and (n, D) tokens of some that do not.

    Against the negatives alone, a boat is mostly water. So a photo's object starts as what is unlike its own border,
    and the rest of the photo counts as background too. Then the map and the photos' objects refine each other.
    """
    photos = [own.half() for own in positives]

    def fitted(weigh: Callable[[Tensor], tuple[Tensor, Tensor]]) -> ClassMaps:
        means = []
        for tokens in (own.float() for own in photos):
            means.append(F.normalize(torch.stack(weigh(tokens)).flatten(1) + 1e-9, p=1) @ tokens.flatten(0, 1))
        figure, ground = torch.stack(means).mean(0)
        ground = negatives.mean(0).lerp(ground, _SURROUND)
        filters = whitened((figure - ground)[None], negatives)
        return ClassMaps(filters, filters @ ground, power)

    def by_border(tokens: Tensor) -> tuple[Tensor, Tensor]:
        border, alike = torch.ones_like(tokens[..., 0]), affinities(tokens)
        border[1:-1, 1:-1] = 0
        reached = alike @ (alike @ border.flatten()) / border.mean()
        return (1 - reached).clamp(min=0).view_as(border) ** 4, border

    def by_map(tokens: Tensor) -> tuple[Tensor, Tensor]:
        figure = (maps(tokens, [0])[0] >= LEVEL).float()
        return figure, 1 - figure

    maps = fitted(by_border)
    for _ in range(_MAP_ROUNDS):
        maps = fitted(by_map)
    return maps


def learn_class_maps(
    backbone: Backbone, read: Callable[[int], Tensor], shows: Tensor, lacks: Tensor, team: Team
) -> ClassMaps:
    """The maps of K classes, given the (I, K) photos that show each and that lack it."""

    def tokens(photo: int) -> Tensor:
        return backbone.tokens(read(photo)).maps

    power = NETWORKS[backbone.name].power
    wanted = {*evenly(range(len(lacks)), _PHOTOS), *(p for own in lacks.T for p in own.nonzero()[:5, 0].tolist())}
    photos = sorted(wanted)
    samples = team.map(lambda photo: sampled(tokens(photo)), photos, "background")

    def learned(label: int) -> ClassMaps:
        negatives = torch.cat([own for photo, own in zip(photos, samples, strict=True) if lacks[photo, label]])
        return learn_class_map(
            map(tokens, evenly(shows[:, label].nonzero()[:, 0].tolist(), _MAP_PHOTOS)), negatives, power
        )

    maps = team.map(learned, range(shows.shape[1]), "class maps", "classes")
    return ClassMaps(torch.cat([own.filters for own in maps]), torch.cat([own.background for own in maps]), power)
