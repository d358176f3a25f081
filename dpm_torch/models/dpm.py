"""The deformable part model: a mixture of stars for each class."""

import copy
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dpm_torch.features.extractors import Extractor
from dpm_torch.features.layouts import Layout
from dpm_torch.features.pyramid import ImageLevels, Pyramid, extract_levels, in_batches, pack
from dpm_torch.models.bank import MAX_FILTERS, FilterBank, make_banks, stacking_key, tile_size
from dpm_torch.models.component import Component
from dpm_torch.models.placements import Placements
from dpm_torch.models.rules import PlacementRule
from dpm_torch.models.scoring import RootScores, score_roots
from dpm_torch.models.screening import Screen, ScreenedScores
from dpm_torch.ops.boxes import area, nms_by_group
from dpm_torch.ops.tuning import Tuning, fastest_dtype

Found = dict[str, Tensor]
Candidates = list[tuple[Placements, Tensor]]  # one image's placements and their (n, 4) boxes, from several pyramids

_PIECE_CELLS = 150_000  # a VOC photo stays in one piece, so that its windows are thinned before parts are placed
_SCREENED_FILTERS = 96  # in a bank, on a CPU
_MOST_SURVIVORS = 0.01  # of a screen's placements. With more, the exhaustive search is cheaper than rescoring them.
_PLACED_AT_ONCE = 4096  # bounds the memory of part searches and feature vectors


class DPM(nn.Module):
    """Mixtures of star models for several classes, over one feature pyramid.

    Args:
        classes: The names that labels index.
        components: At least one for each class.
        extractor, layout: What the pyramid holds, and which levels it has.
        rule: The root placements that are searched.
        radius: How many cells a part may move along each axis.
        thresholds: Each class's default score threshold; -1, the margin, if not given.
        trained_on: The fingerprints of the training photos.
    """

    thresholds: Tensor

    def __init__(
        self,
        classes: Sequence[str],
        components: Sequence[Component],
        extractor: Extractor,
        layout: Layout,
        rule: PlacementRule = PlacementRule(),  # noqa: B008 (frozen)
        radius: int = 4,
        thresholds: Sequence[float] | None = None,
        trained_on: Tensor | None = None,
    ) -> None:
        super().__init__()
        if {component.label for component in components} != set(range(len(classes))) or not classes:
            raise ValueError("every class needs a component, and every component a class")
        if len({(own.label, own.padding, stacking_key(own)) for own in components}) != len(classes):
            raise ValueError("a class's components must agree in padding, octave, offsets and the shape of their parts")
        self.classes = list(classes)
        self._components = nn.ModuleList(components)
        self.extractor, self.layout, self.rule, self.radius = extractor, layout, rule, radius
        self.register_buffer("thresholds", torch.tensor(thresholds or [-1.0] * len(classes), dtype=torch.float))
        self.trained_on = torch.zeros(0, dtype=torch.long) if trained_on is None else trained_on
        self.compiled = self.exhaustive = False
        self._prepared: tuple[list[Tensor], list[FilterBank], Screen | None] = [], [], None
        self.search_dtype: torch.dtype | None = torch.float32

    @property
    def components(self) -> list[Component]:
        return [component for component in self._components if isinstance(component, Component)]

    @property
    def device(self) -> torch.device:
        return self.thresholds.device

    @property
    def batch_cells(self) -> int:
        """The part cells to pack together: enough to fill the device, and on a CPU few enough to stay in its cache."""
        return 24_000 if self.device.type == "cpu" else 500_000

    def compile(self, dtype: torch.dtype | None = None) -> None:
        """Switch to the tuned path: compiled kernels, and a search in `dtype` (default: bf16 where it is native).

        The first call afterwards waits for the compiler, so this pays off over hundreds of photos.
        """
        self.compiled, self.search_dtype = True, dtype

    def only(self, classes: Sequence[str]) -> "DPM":
        """A copy with some of the classes, in the given order."""
        labels = [self.classes.index(name) for name in classes]
        model = copy.deepcopy(self)
        model._components = nn.ModuleList(c for c in model.components if c.label in labels)
        for component in model.components:
            component.label = labels.index(component.label)
        model.classes, model.thresholds = list(classes), self.thresholds[labels]
        return model

    def forward(
        self,
        images: Sequence[Tensor],
        threshold: float | None = None,
        limit: int | None = None,
        benchmark: bool = False,
    ) -> list[Found]:
        """Detect in (3, H, W) images, uint8 or float in 0..1. Returns a dict for each, best first.

        `boxes` (N, 4) are predicted from the parts, clipped, and thinned by NMS within each class. `scores` (N,) are
        above `threshold` (default: each class's own), and differentiable. `labels` (N,) index `classes`. `parts`
        (N, P, 4) are not clipped, and are NaN where a class has fewer than P. With a `limit`, only that many of a
        class's best windows in an image enter NMS, which keeps a low threshold cheap. With `benchmark`, NMS first thins
        the root windows too, as release 5 does for its published figures.
        """
        thresholds = self.thresholds if threshold is None else torch.full_like(self.thresholds, threshold)
        return [self._found(suppress(own, limit)) for own in self.candidates(images, thresholds, limit, benchmark)]

    def candidates(
        self, images: Sequence[Tensor], thresholds: Tensor, limit: int | None = None, benchmark: bool = False
    ) -> Iterator[Candidates]:
        """Each image's placements above its classes' (K,) `thresholds`, before NMS. `forward` has the arguments."""
        waiting: dict[int, Candidates] = {}
        for indices, scored in self._search(images, True):
            for finished in [index for index in waiting if index < indices[0]]:  # this frees their pyramids
                yield waiting.pop(finished)
            placed, boxes = self._candidates(scored, thresholds, limit, benchmark)
            for piece, index in enumerate(indices):
                rows = placed.images == piece
                waiting.setdefault(index, []).append((placed[rows], boxes[rows]))
        yield from waiting.values()

    def best_placements(self, images: Sequence[Tensor]) -> Found:
        """Each class's best placement in each image: `scores` (B, K), `boxes` (B, K, 4) and `parts` (B, K, P, 4).

        The scores are differentiable, so this is the DPM as a layer. Where a class fits nowhere its score is -inf and
        its boxes are NaN.
        """
        shape = len(images), len(self.classes)
        scores = torch.full(shape, -torch.inf, device=self.device)
        boxes = torch.full((*shape, 4), torch.nan, device=self.device)
        parts = torch.full((*shape, self._most_parts, 4), torch.nan, device=self.device)
        for indices, scored in self._search(images, False):
            with torch.no_grad():
                best = scored.best()
            rows, exact = best.images.new_tensor(indices)[best.images], self.rescore(best)
            better = exact > scores[rows, best.labels]  # than in the image's other levels
            best, where = best[better], (rows[better], best.labels[better])
            scores[where], boxes[where], parts[where] = exact[better], best.root_boxes(), self._part_boxes(best)
        return {"scores": scores, "boxes": boxes, "parts": parts}

    def levels(self, image: Tensor) -> ImageLevels:
        """The feature pyramid of one image."""
        if image.ndim != 3 or image.shape[0] not in (1, 3) or image.numel() == 0:
            raise ValueError(f"expected a list of images of shape (3, H, W), but one has shape {tuple(image.shape)}")
        first_octave = min(component.first_octave for component in self.components)
        return extract_levels(image.to(self.device), self.extractor, self.layout, first_octave, self.compiled)

    def pack(self, images: Sequence[ImageLevels]) -> Pyramid:
        """Pack pyramids with the padding that the filters need."""
        components = self.components
        sizes = [(*c.padding, *c.parts.shape[1:3]) for c in components]
        rows, columns, part_height, part_width = map(max, zip(*sizes, strict=True))
        tile = tile_size(components)
        spare = [tile[axis] - (0 if rows + columns else min(c.root.shape[axis] for c in components)) for axis in (0, 1)]
        return pack(
            images,
            self.extractor.outside,
            (rows, columns),
            tile,
            (part_height, part_width),
            (spare[0], spare[1]),
            self.radius,
        )

    def banks(self, labels: Collection[int] | None = None) -> list[FilterBank]:
        """The filters of the classes in `labels` (default: all), as they are now."""
        return list(make_banks(self.components, self.extractor, self.radius, labels))

    @torch.no_grad()
    def search(
        self, pyramid: Pyramid, bank: FilterBank, rule: PlacementRule | None = None, boxes: Tensor | None = None
    ) -> RootScores:
        """`score_roots` on this model's path, under its own rule unless another is given."""
        return score_roots(pyramid, bank, rule or self.rule, self._tuning, boxes)

    def sweep(self, pyramid: Pyramid, screened: bool = True, rule: PlacementRule | None = None) -> Iterator[RootScores]:
        """Every bank's scores under a rule, by default the model's: from its screen, if that is wanted and it has one."""
        banks, screen = self._current()
        if screen is not None and screened and rule in (None, self.rule):
            return screen.search(pyramid, self._tuning)
        return (self.search(pyramid, bank, rule) for bank in banks)

    def rescore(self, placements: Placements) -> Tensor:
        """Weights . features of each placement: its (N,) score in fp32, differentiable in both."""
        scores = torch.zeros(len(placements), device=self.device)
        components = self.components
        for chunk in torch.arange(len(placements), device=self.device).split(_PLACED_AT_ONCE):
            for component, rows, features in placements[chunk].features():
                scores[chunk[rows]] = (features * components[component].weights().flat()).sum(1)
        return scores

    @property
    def _tuning(self) -> Tuning:
        return Tuning(self.compiled, self.search_dtype or fastest_dtype(self.device))

    @property
    def _most_parts(self) -> int:
        return max(len(component.parts) for component in self.components)

    @torch.no_grad()
    def _current(self) -> tuple[list[FilterBank], Screen | None]:
        """The banks and their screen, which are made again whenever a weight or a setting has changed."""
        components, screens = self.components, not self.exhaustive and self.rule == PlacementRule()
        values = [own.flatten() for c in components for own in (*c.weights(), c.anchors, c.box_coefficients)]
        settings = [(c.label, c.mirrored, *c.padding, c.first_octave, self.radius, screens) for c in components]
        state = [torch.cat(values), torch.tensor(settings)]
        known = self._prepared[0]
        if not known or known[0].device != self.device or not all(map(torch.equal, state, known)):
            most = _SCREENED_FILTERS if screens and self.device.type == "cpu" else MAX_FILTERS
            banks = list(make_banks(components, self.extractor, self.radius, None, most))
            self._prepared = state, banks, Screen.of(banks, self.extractor) if screens else None
        return self._prepared[1:]

    def _search(self, images: Sequence[Tensor], detecting: bool) -> Iterator[tuple[list[int], RootScores]]:
        """Small images share a pyramid and large ones take several, in none of which an image occurs twice."""
        cells = max(_PIECE_CELLS if detecting else 0, self.batch_cells)
        pieces = ((i, piece) for i, image in enumerate(images) for piece in self.levels(image).split(cells))
        for indices, levels in in_batches(pieces, self.batch_cells):
            for scored in self.sweep(self.pack(levels), detecting):
                yield indices, scored

    @torch.no_grad()
    def _candidates(
        self, scored: RootScores, thresholds: Tensor, limit: int | None, benchmark: bool
    ) -> tuple[Placements, Tensor]:
        """The placements above their thresholds, and their predicted boxes."""
        bank, screened = scored.bank, isinstance(scored, ScreenedScores)
        windows, views = scored.contenders(thresholds[bank.labels], limit)
        if screened and limit is None and len(windows) > max(_MOST_SURVIVORS * scored.scores.numel(), 500):
            return self._candidates(self.search(scored.pyramid, bank), thresholds, limit, benchmark)
        placed = scored.place(windows, views)
        if not screened and self._tuning.dtype != torch.float32:
            placed.scores.copy_(self.rescore(placed))
        # Each window keeps a class's best view, the first on a tie.
        order = placed.scores.argsort(descending=True, stable=True)
        keys, slots = (windows * len(self.classes) + placed.labels)[order].unique(return_inverse=True)
        firsts = torch.zeros_like(keys).scatter_reduce_(
            0, slots, torch.arange(len(slots), device=slots.device), "amin", include_self=False
        )
        placed = placed[order[firsts]]
        if benchmark:
            groups = placed.images * len(self.classes) + placed.labels
            placed = placed[nms_by_group(placed.windows(), placed.scores, groups, limit)]

        boxes = placed.predicted_boxes()
        good = (area(placed.windows()) > 0) & (area(boxes) > 0) & (placed.scores > thresholds[placed.labels])
        return placed[good], boxes[good]

    def _part_boxes(self, placements: Placements) -> Tensor:
        boxes = placements.part_boxes()
        return F.pad(boxes, (0, 0, 0, self._most_parts - boxes.shape[1]), value=torch.nan)

    def _found(self, candidates: Candidates) -> Found:
        columns = [
            (boxes, self.rescore(own) if torch.is_grad_enabled() else own.scores, own.labels, self._part_boxes(own))
            for own, boxes in candidates
        ]
        boxes, scores, labels, parts = map(torch.cat, zip(*columns, strict=True))
        scores, order = scores.sort(descending=True, stable=True)
        return {"boxes": boxes[order], "scores": scores, "labels": labels[order], "parts": parts[order]}


def suppress(candidates: Candidates, limit: int | None = None) -> Candidates:
    """NMS within each class, among its `limit` best."""
    columns = [(boxes, placed.scores, placed.labels) for placed, boxes in candidates]
    boxes, scores, labels = map(torch.cat, zip(*columns, strict=True))
    masks = nms_by_group(boxes, scores, labels, limit).split([len(placed) for placed, _ in candidates])
    return [(placed[mask], own[mask]) for (placed, own), mask in zip(candidates, masks, strict=True)]
