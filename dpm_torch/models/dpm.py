"""The deformable part model: a mixture of stars for each class."""

import copy
import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dpm_torch.errors import Notice, require_within
from dpm_torch.features.extractors import Extractor
from dpm_torch.features.layouts import USUAL_PIXELS, Layout, LevelPlan, SlidingLayout
from dpm_torch.features.pyramid import ImageLevels, Pyramid, fill_levels, in_batches, pack
from dpm_torch.models.bank import MAX_FILTERS, FilterBank, make_banks, stacking_key, tile_size
from dpm_torch.models.candidates import Candidates, boxed, suppress
from dpm_torch.models.component import Component
from dpm_torch.models.placements import Placements
from dpm_torch.models.rules import PlacementRule
from dpm_torch.models.scoring import RootScores, score_roots
from dpm_torch.models.screening import Screen, ScreenedScores
from dpm_torch.ops.tuning import Tuning, fastest_dtype

Found = dict[str, Tensor]

_PIECE_CELLS = 150_000  # a VOC photo stays in one piece, so that its windows are thinned before parts are placed
_LARGE_PIXELS = 2_000_000
_SCREENED_FILTERS = 96  # in a bank, on a CPU
_MOST_SURVIVORS = 0.08  # of a class's windows. With more, the exhaustive search is cheaper than rescoring them.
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

    Set `exhaustive` to score every window exactly, where a screen would otherwise choose among them. Set
    `resolution` to give every call one.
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
        if any(own.root.shape[2] != extractor.channels for own in components) or len(thresholds or classes) != len(
            classes
        ):
            raise ValueError(f"filters need the features' {extractor.channels} channels, and each class one threshold")
        require_within("the radius", [radius], 0, 128)
        self.classes = list(classes)
        self._components = nn.ModuleList(components)
        self.extractor, self.layout, self.rule, self.radius = extractor, layout, rule, radius
        self.register_buffer("thresholds", torch.tensor(thresholds or [-1.0] * len(classes), dtype=torch.float))
        self.trained_on = torch.zeros(0, dtype=torch.long) if trained_on is None else trained_on
        self.compiled = self.exhaustive = False
        self.resolution: int | None = None
        self._has_announced_resolution = False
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
        resolution: int | None = None,
    ) -> list[Found]:
        """Detect in (3, H, W) images, uint8 or float in 0..1. Returns a dict for each, best first.

        `boxes` (N, 4) are predicted from the parts, clipped, and thinned by NMS within each class. `scores` (N,) are
        above `threshold` (default: each class's own), and differentiable. `labels` (N,) index `classes`. `parts`
        (N, P, 4) are not clipped, and are NaN where a class has fewer than P. With a `limit`, only that many of a
        class's best windows in an image enter NMS, which keeps a low threshold cheap. With `benchmark`, NMS first thins
        the root windows too, as release 5 does for its published figures. A large image is searched as if its long side
        had `resolution` pixels (default: the layout's), and its boxes are still in its own.
        """
        thresholds = self.thresholds if threshold is None else torch.full_like(self.thresholds, threshold)
        searched = self._candidates(images, thresholds, limit, benchmark, resolution)
        return [found for count, own in searched for found in self._found(suppress(own, limit), count)]

    def candidates(
        self,
        images: Sequence[Tensor],
        thresholds: Tensor,
        limit: int | None = None,
        benchmark: bool = False,
        resolution: int | None = None,
    ) -> Iterator[Candidates]:
        """Each image's placements above its classes' (K,) `thresholds`, before NMS. `forward` has the arguments."""
        for count, together in self._candidates(images, thresholds, limit, benchmark, resolution):
            yield from ([own.select(own.owners == image) for own in together] for image in range(count))

    def best_placements(self, images: Sequence[Tensor]) -> Found:
        """Each class's best placement in each image: `scores` (B, K), `boxes` (B, K, 4) and `parts` (B, K, P, 4).

        The scores are differentiable, so this is the DPM as a layer. Where a class fits nowhere its score is -inf and
        its boxes are NaN.
        """
        with torch.no_grad():
            shape, banks = (len(images), len(self.classes)), self.banks()
        scores = torch.full(shape, -torch.inf, device=self.device)
        boxes = torch.full((*shape, 4), torch.nan, device=self.device)
        parts = torch.full((*shape, self._most_parts, 4), torch.nan, device=self.device)
        for numbers, pyramids in self._pyramids(images, self.batch_cells, self.search_layout()):
            for owners, scored in ((owners, self.search(own, bank)) for owners, own in pyramids for bank in banks):
                with torch.no_grad():
                    best = scored.best()
                rows, exact = numbers[0] + owners[best.images], self.rescore(best)
                better = exact > scores[rows, best.labels]  # than in the image's other levels
                best, where = best[better], (rows[better], best.labels[better])
                scores[where], boxes[where], parts[where] = exact[better], best.root_boxes(), self._part_boxes(best)
        return {"scores": scores, "boxes": boxes, "parts": parts}

    def levels(self, image: Tensor) -> ImageLevels:
        """The feature pyramid of one image."""
        plans = self._plans(image, self.search_layout())
        return fill_levels(image.to(self.device), self.extractor, plans, self.compiled)

    def search_layout(self, resolution: int | None = None) -> Layout:
        """The layout at a call's `resolution`, or else at the model's."""
        resolution = self.resolution if resolution is None else resolution
        return self.layout if resolution is None else replace(self.layout, resolution=resolution)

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

    def sweep(
        self, pyramid: Pyramid, rule: PlacementRule | None = None, threshold: float = -1.0
    ) -> Iterator[RootScores]:
        """Every bank's scores, for finding those above about `threshold`: from a screen, wherever one applies."""
        banks, screen = self._current()
        if screen is not None and rule in (None, self.rule):
            return screen.search(pyramid, self._tuning, threshold)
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

    def _pyramids(
        self, images: Sequence[Tensor], cells: int, layout: Layout
    ) -> Iterator[tuple[list[int], Iterator[tuple[Tensor, Pyramid]]]]:
        """Runs of images, each with its pyramids and the images that those hold, counted within the run.

        Small images share a pyramid, and one of more than `cells` takes several.
        """
        numbers, total = [], 0
        for number, image in enumerate(images):
            numbers.append(number)
            total += sum(math.prod(plan.parts.shape) for plan in self._plans(image, layout))
            if total >= self.batch_cells or number == len(images) - 1:
                pieces = (
                    (owner, piece)
                    for owner, n in enumerate(numbers)
                    for piece in self._pieces(images[n], cells, layout)
                )
                batches = in_batches(pieces, self.batch_cells)
                yield numbers, ((torch.tensor(owners, device=self.device), self.pack(own)) for owners, own in batches)
                numbers, total = [], 0

    def _plans(self, image: Tensor, layout: Layout) -> list[LevelPlan]:
        if image.ndim != 3 or image.shape[0] not in (1, 3) or image.numel() == 0:
            raise ValueError(f"expected a list of images of shape (3, H, W), but one has shape {tuple(image.shape)}")
        return layout.plan((image.shape[1], image.shape[2]), min(own.first_octave for own in self.components))

    def _pieces(self, image: Tensor, cells: int, layout: Layout) -> Iterator[ImageLevels]:
        """A large photo's levels are computed as they are needed, those from one resized copy at a time."""
        groups: dict[object, list[LevelPlan]] = {}
        source = layout.source_size((image.shape[1], image.shape[2]))
        for plan in self._plans(image, layout):
            copy_size = plan.parts.sizes[: 1 if source == image.shape[1:] else 2]
            groups.setdefault(copy_size if math.prod(source) > _LARGE_PIXELS else None, []).append(plan)
        for plans in groups.values():
            yield from fill_levels(image.to(self.device), self.extractor, plans, self.compiled).split(cells)

    def _candidates(
        self, images: Sequence[Tensor], thresholds: Tensor, limit: int | None, benchmark: bool, resolution: int | None
    ) -> Iterator[tuple[int, Candidates]]:
        """For each run of images, their number and their placements above the thresholds."""
        lowest, layout = float(thresholds.min()), self.search_layout(resolution)
        for numbers, pyramids in self._pyramids(images, max(_PIECE_CELLS, self.batch_cells), layout):
            for number in numbers if layout is self.layout else ():
                self._announce_resolution(*images[number].shape[1:])
            found = [
                boxed(*self._contenders(scored, thresholds, limit), owners, thresholds, limit, benchmark)
                for owners, pyramid in pyramids
                for scored in self.sweep(pyramid, None, lowest)
            ]
            yield len(numbers), found

    def _announce_resolution(self, height: int, width: int) -> None:
        """Tell a user who gave no resolution, once, that a large image is searched at a smaller size."""
        is_large = height * width > USUAL_PIXELS
        if self._has_announced_resolution or not is_large or not isinstance(self.layout, SlidingLayout):
            return
        side = self.layout.longest_side((height, width))
        if side < max(height, width):
            self._has_announced_resolution = True
            warnings.warn(
                f"large photos are searched at a smaller size, as if their long side had {side} pixels. "
                "For smaller objects, give a larger resolution=",
                Notice,
                stacklevel=2,
            )

    @torch.no_grad()
    def _contenders(self, scored: RootScores, thresholds: Tensor, limit: int | None) -> tuple[Placements, Tensor]:
        """The placements that may be above their thresholds, with fp32 scores, and their windows."""
        bank, screened = scored.bank, isinstance(scored, ScreenedScores)
        windows, views = scored.contenders(thresholds[bank.labels], limit)
        if screened and len(windows) > max(_MOST_SURVIVORS * len(scored.scores), 1000) * bank.classes:
            return self._contenders(self.search(scored.pyramid, bank), thresholds, limit)
        placed = scored.place(windows, views)
        if not screened and (self._tuning.dtype != torch.float32 or self.device.type != "cpu"):  # GPUs may use TF32
            placed.scores.copy_(self.rescore(placed))
        return placed, windows

    def _part_boxes(self, placements: Placements) -> Tensor:
        boxes = placements.part_boxes()
        return F.pad(boxes, (0, 0, 0, self._most_parts - boxes.shape[1]), value=torch.nan)

    def _found(self, candidates: Candidates, count: int) -> list[Found]:
        """The detections of each of `count` images."""
        columns = [
            (
                boxes,
                self.rescore(own) if torch.is_grad_enabled() else own.scores,
                own.labels,
                self._part_boxes(own),
                owners,
            )
            for own, boxes, owners in candidates
        ]
        *values, owners = map(torch.cat, zip(*columns, strict=True))
        order = values[1].argsort(descending=True, stable=True)
        order, counts = order[owners[order].argsort(stable=True)], owners.bincount(minlength=count).tolist()
        rows = zip(*(own[order].split(counts) for own in values), strict=True)
        return [dict(zip(("boxes", "scores", "labels", "parts"), own, strict=True)) for own in rows]
