"""First boxes from image labels: the windows, of any aspect, that look alike across a class's photos.

This is expectation-maximisation over a whitened HOG template, from an objectness prior. A model that has learned a
window only finds it again, so each photo is searched with the template of the *other* photos. That is Cinbis et al.'s
multi-fold relabelling with one photo a fold, which whitening makes affordable: a template is a mean.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dpm_torch.errors import require
from dpm_torch.features import stretched
from dpm_torch.features.extractors import HOG
from dpm_torch.features.objectness import THUMBNAIL, objectness
from dpm_torch.features.store import Store
from dpm_torch.ops.boxes import iou
from dpm_torch.ops.resampling import resize
from dpm_torch.training.whitening import Background, Whitener

_CANVAS_BYTES = 2.5e9
_RIDGE = 0.03
_FIRST_WINDOWS, _WINDOWS = 300, 20  # that share a photo's belief: under the prior alone, and later
_MIN_GROUP = 10  # photos for each template


@dataclass
class DiscoverySettings:
    """`conf/task/localize.yaml` says what each one does."""

    rounds: int
    objectness: float
    aspect: float
    bands: float

    def __post_init__(self) -> None:
        require(all(0 <= v < float("inf") for v in vars(self).values()), "none of task.discovery may be below 0")


class _Belief(NamedTuple):
    """Where one photo's object may be."""

    windows: Tensor  # (n,)
    templates: Tensor  # (n,)
    twins: Tensor  # (n,) bool
    weights: Tensor  # (n,), which sum to 1

    def box(self) -> Tensor:
        """The window with the best expected overlap, in fractions of the photo."""
        boxes = stretched.WINDOWS.to(self.weights)[self.windows]
        return boxes[(iou(boxes[:, None], boxes) @ self.weights).argmax()]


class Discovery:
    """Finds boxes for one class at a time, against the statistics of some `background` images."""

    def __init__(self, background: Iterable[Tensor], settings: DiscoverySettings, compiled: bool = False) -> None:
        self.settings, self.compiled, self.mirror = settings, compiled, HOG().mirror
        canvases = (stretched.stretched_hog(image, compiled) for image in background)
        maps = [own.clone() for n, canvas in enumerate(canvases) for own in stretched.grids(canvas)[n % 13 :: 13]]
        size = stretched.WINDOW, stretched.WINDOW
        self.whitener = Whitener(Background(maps + [self.mirror(own) for own in maps]), size, _RIDGE)

    def boxes(self, read: Callable[[int], Tensor], twins: Sequence[bool | None], templates: int) -> Tensor:
        """An (N, 4) box in each of N photos, given whether each faces as the mirrored template does (None: latent)."""
        store: Store[Tensor] = Store(_CANVAS_BYTES, lambda canvas: canvas.nbytes)
        read = functools.lru_cache(1)(read)

        def canvas(photo: int) -> Tensor:
            return store.get(photo, lambda: stretched.stretched_hog(read(photo), self.compiled).half())

        sides, thumbnails = [], []
        for photo in range(len(twins)):
            sides.append(read(photo).shape[:0:-1])
            thumbnails.append(resize(read(photo), THUMBNAIL) / 255)
            if not store.is_full:
                canvas(photo)
        sizes = thumbnails[0].new_tensor(sides)  # (N, 2): width, height
        spans, windows = stretched.SPANS.to(sizes), stretched.WINDOWS.to(sizes)
        priors = torch.cat([objectness(batch, spans) for batch in torch.stack(thumbnails).split(256)])
        shapes, photo_shapes = _log_aspect(windows[:, 2:] - windows[:, :2]), _log_aspect(sizes)

        # Photos start with the template of their likely aspect, and facing as they are.
        count = min(templates, max(len(twins) // _MIN_GROUP, 1))
        logits, likely = (2 * self.settings.objectness * priors).topk(_FIRST_WINDOWS)
        weights = logits.softmax(1)
        groups = ((shapes[likely] * weights).sum(1) + photo_shapes).argsort().argsort() * count // len(twins)
        beliefs = [
            _Belief(own, group.expand_as(own), torch.full_like(own, bool(twin), dtype=torch.bool), weight)
            for own, group, twin, weight in zip(likely, groups, twins, weights, strict=True)
        ]
        for sharpness in torch.linspace(1, 2, self.settings.rounds).tolist():
            sums = [self._sums(b, canvas(n), shapes + photo_shapes[n], count) for n, b in enumerate(beliefs)]
            features, aspects, shares = (own.sum(0) - own for own in map(torch.stack, zip(*sums, strict=True)))
            filters = self._filters(features.flatten(0, 1)).view_as(features)  # (N, templates, 8, 8, C)
            aspects = aspects / shares.clamp(min=1e-3) - photo_shapes[:, None]
            for photo, twin in enumerate(twins):
                prior = self.settings.objectness * priors[photo]
                prior = prior - self.settings.aspect * (shapes - aspects[photo, :, None]).square()
                beliefs[photo] = self._belief(canvas(photo), filters[photo], twin, prior, sharpness)
        return torch.stack([belief.box() for belief in beliefs]) * sizes.repeat(1, 2)

    def _sums(self, belief: _Belief, canvas: Tensor, aspects: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """What a photo adds to each template: centred features, log aspect, and its share."""
        shares = F.one_hot(belief.templates, count).T * belief.weights
        features = stretched.window_features(canvas, belief.windows) - self.whitener.mean
        plain, mirrored = (torch.tensordot(shares * (belief.twins == twin), features, 1) for twin in (False, True))
        return plain + self.mirror(mirrored), shares @ aspects[belief.windows], shares.sum(1)

    def _filters(self, differences: Tensor) -> Tensor:
        # What a whole row of cells has in common is mostly scenery: sky, horizon, water, road.
        return self.whitener.filters(differences - self.settings.bands * differences.mean(2, keepdim=True))

    def _belief(self, canvas: Tensor, filters: Tensor, twin: bool | None, prior: Tensor, sharpness: float) -> _Belief:
        sides = [False, True] if twin is None else [twin]
        views = torch.cat([self.mirror(filters) if side else filters for side in sides])
        scores = stretched.window_scores(canvas, views) - (views * self.whitener.mean).sum((1, 2, 3))[:, None]
        logits, best = (scores + prior.repeat(len(sides), 1)).flatten().topk(_WINDOWS)
        view, windows = best // scores.shape[1], best % scores.shape[1]
        twins = torch.tensor(sides, device=best.device)[view // len(filters)]
        return _Belief(windows, view % len(filters), twins, (sharpness * logits).softmax(0))


def _log_aspect(sides: Tensor) -> Tensor:
    return (sides[:, 0] / sides[:, 1]).log()
