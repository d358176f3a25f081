"""Training detectors from boxes, true or estimated (Felzenszwalb et al. 2010, in the stages of voc-release5)."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from dpm_torch.data.images import read_image, upright_size
from dpm_torch.errors import require
from dpm_torch.features.backbones import Backbone
from dpm_torch.features.extractors import Extractor
from dpm_torch.features.layouts import MAX_ENLARGEMENT, LevelPlan, Size, SlidingLayout
from dpm_torch.features.pyramid import ImageLevels, Level, fill_levels
from dpm_torch.features.store import Store, in_half_precision, pyramid_bytes
from dpm_torch.models.component import Component
from dpm_torch.models.dpm import DPM
from dpm_torch.models.initialisation import aspect_groups, left_right_clusters, root_size, with_parts
from dpm_torch.models.rules import PlacementRule
from dpm_torch.ops.cropping import Region
from dpm_torch.tasks.detector_settings import DetectorSettings
from dpm_torch.tasks.run import Run
from dpm_torch.training.calibration import calibrate
from dpm_torch.training.mining import Objects, Positive, Problem
from dpm_torch.training.scales import fitted_layout
from dpm_torch.training.targets import Cutout, Target, cut_out, warped_features
from dpm_torch.training.tokens import fit_projection
from dpm_torch.training.whitening import Background, Whitener

_POSITIVE_BYTES, _NEGATIVE_BYTES = 2.5e9, 1e9  # of pyramids kept in memory; the rest are computed again
_BACKGROUND_PHOTOS = 60
_MAX_REPEATS = 5
_MIN_GROUP = 30  # boxes: a class with fewer for each component gets fewer components


@dataclass(frozen=True)
class Photos:
    """I training photos."""

    paths: Sequence[Path]
    negatives: Tensor  # (I, K, 2) bool: the classes that each is mined for, with their plain views and their twins
    objects: Mapping[int, Objects] = field(default_factory=dict)

    def around(self, targets: Sequence[Target]) -> "Photos":
        """Also mine the targets' own photos, away from their boxes."""
        negatives, boxes = self.negatives.clone(), dict[int, list[Target]]()
        for target in targets:
            negatives[target.photo, target.label] = True
            boxes.setdefault(target.photo, []).append(target)
        objects = {
            photo: Objects(
                torch.tensor([t.label for t in own]),
                torch.tensor([t.box for t in own], dtype=torch.float),
                torch.zeros(len(own), dtype=torch.bool),
            )
            for photo, own in boxes.items()
        }
        return Photos(self.paths, negatives, objects | dict(self.objects))


class _Group(NamedTuple):
    """The boxes from which one component starts."""

    label: int
    targets: list[int]
    root: Size


class DetectorTrainer:
    """Trains detectors for some classes. It keeps the negatives' features from one training to the next."""

    def __init__(self, photos: Photos, classes: Sequence[str], extractor: Extractor, run: Run) -> None:
        self.photos, self.classes, self.extractor, self.run = photos, classes, extractor.to(run.device), run
        self.generator = torch.Generator().manual_seed(run.seed)
        self.read = functools.lru_cache(1)(lambda photo: read_image(photos.paths[photo]).to(run.device))
        self.has_trained = False
        self.negative_store = Store(_NEGATIVE_BYTES, pyramid_bytes)
        self.negative_order = self._order(photos.negatives.any(2))

    def _order(self, wanted: Tensor) -> list[int]:
        """The photos with any of (I, K) `wanted`, at random; but even a class with few of them meets those early."""
        order = torch.randperm(len(wanted), generator=self.generator)
        places = wanted[order].cumsum(0).masked_fill(~wanted[order], len(order) + 1).amin(1)
        return order[places.argsort(stable=True)][: int(wanted.any(1).sum())].tolist()

    def _pool(self, targets: Sequence[Target], settings: DetectorSettings) -> tuple[Photos, list[int]]:
        """What is mined, and in which order."""
        if not settings.mine_positives:
            return self.photos, self.negative_order[: settings.negative_photos]
        shown = torch.zeros_like(self.photos.negatives[..., 0])
        shown[[target.photo for target in targets], [target.label for target in targets]] = True
        own = iter(self._order(shown))
        turns = itertools.chain(*itertools.zip_longest(own, own, self.negative_order))
        pool = [photo for photo in dict.fromkeys(turns) if photo is not None]
        return self.photos.around(targets), pool[: settings.negative_photos]

    def _background(self, layout: SlidingLayout) -> Background:
        """From three octaves of some negatives, and their mirror images."""
        octaves = SlidingLayout(
            1, layout.cell_size, resolution=500 * layout.enlargement, enlargement=layout.enlargement
        )
        maps = []
        for image in map(self.read, self.negative_order[:_BACKGROUND_PHOTOS]):
            plans = octaves.plan((image.shape[1], image.shape[2]))
            maps += self.extractor(image, [plan.roots for plan in plans[:3] if min(plan.roots.shape) > 0])
        require(maps, "the negative photos are too small to learn from")
        return Background(maps + [self.extractor.mirror(own) for own in maps])

    @torch.no_grad()
    def train(
        self,
        targets: Sequence[Target],
        mirrored: Sequence[bool],
        settings: DetectorSettings,
        title: str = "",
        rule: PlacementRule | None = None,
    ) -> DPM:
        """Roots from warped boxes, then roots that move, then parts, then box prediction and thresholds.

        The classes that are `mirrored` get twins. A `rule` restricts every window. The boxes, which should then be
        whole photos, only give the start.
        """
        if isinstance(self.extractor, Backbone) and not self.has_trained:
            examples = [(target.photo, target.label, target.box) for target in targets]
            fit_projection(self.extractor, self.read, len(self.photos.paths), examples, self.run.team)
        self.has_trained = True
        groups = self._aspect_groups(targets, settings, mean_aspect=rule is not None)
        detection = self._layout(targets, groups, settings, title)
        components, warped = self._start(targets, groups, mirrored, detection, settings.padding)
        roots = [
            [(c.root.shape[0], c.root.shape[1]) for c in components if c.label == k] for k in range(len(self.classes))
        ]
        cutouts, cut_levels = self._cutouts(targets, roots, detection, settings)
        usable = Counter(target.label for target, cutout in zip(targets, cutouts, strict=True) if cutout.plans)
        if len(usable) < len(self.classes):  # fail before the long work
            self._report(targets, [usable[label] for label in range(len(self.classes))], settings, title)
        count, layout = len(self.photos.paths), replace(detection, levels_per_octave=settings.levels_per_octave.mining)
        photos, pool = self._pool(targets, settings)
        supply = itertools.cycle(pool)

        def trained(stage: str, positives: list[Positive], levels: Callable[[int], ImageLevels]) -> tuple[DPM, Problem]:
            """The trainer's images are the photos, and then one for each target."""
            dpm = DPM(self.classes, components, self.extractor, detection, rule or PlacementRule(), settings.radius)
            self.run.prepare(dpm)
            # Mining needs many steps to settle, so a round that asks for more photos than there are is repeated.
            sizes = [min(n, len(pool)) for n in rounds[stage] for _ in range(min(-(-n // len(pool)), _MAX_REPEATS))]
            turns = [torch.tensor(list(itertools.islice(supply, size))) for size in sizes]
            problem = Problem(
                lambda image: self._negative(image, layout) if image < count else levels(image - count),
                positives,
                photos.negatives,
                PlacementRule(inside_image=True) if stage == "warped" else rule or near_box,
                dpm.rule,
                turns,
                photos.objects,
                len(pool),
                settings.negative_overlap,
            )
            self.run.fit(dpm, problem, settings.svm, title + stage, len(turns))
            return dpm, problem

        rounds, near_box = vars(settings.rounds), PlacementRule(min_box_overlap=settings.min_overlap)
        grouped = [
            Positive(count + number, target.label, component, cutout.box, target.twin, cutout.within(target.true_box))
            for number, (target, cutout, (component, _)) in enumerate(zip(targets, cutouts, warped, strict=True))
        ]
        trained("warped", grouped, lambda number: _as_image(warped[number][1]))
        grouped = [positive for positive, cutout in zip(grouped, cutouts, strict=True) if cutout.plans]
        trained("grouped", grouped, cut_levels)
        free = [positive._replace(component=None) for positive in grouped]
        trained("roots", free, cut_levels)
        if settings.parts:
            size = settings.part_size, settings.part_size
            components = [with_parts(component, settings.parts, size, self.generator) for component in components]
        dpm, problem = trained("parts", free, cut_levels)

        self._report(targets, calibrate(dpm, problem, settings.predict_boxes, self.run.team), settings, title)
        if settings.threshold is not None:
            dpm.thresholds.fill_(settings.threshold)
        return dpm

    def _report(self, targets: Sequence[Target], used: list[int], settings: DetectorSettings, title: str) -> None:
        """Say how many of each class's boxes were not used."""
        why = f"too small or too thin for any window to overlap them by {settings.min_overlap:.0%}"
        for label, name in enumerate(self.classes):
            boxes = sum(target.label == label for target in targets)
            limit = f"A root is about 60 pixels across, and photos are enlarged at most {MAX_ENLARGEMENT} times."
            require(used[label], f"all {boxes:,} boxes of {name} are {why}. {limit}")
            if used[label] < boxes:
                print(f"{title}{name}: {boxes - used[label]:,} of {boxes:,} boxes were not used, being {why}")

    def _aspect_groups(self, targets: Sequence[Target], settings: DetectorSettings, mean_aspect: bool) -> list[_Group]:
        """Each class's boxes, in a group for each of its components."""
        groups, least_side = [], -(-settings.part_size // 2)
        for label in range(len(self.classes)):
            numbers = torch.tensor([number for number, target in enumerate(targets) if target.label == label])
            boxes = torch.tensor([targets[number].box for number in numbers], dtype=torch.float)
            for rows in aspect_groups(boxes, min(settings.components, max(len(boxes) // _MIN_GROUP, 1))):
                root = root_size(boxes[rows], settings.cell_size, mean_aspect, least_side)
                groups.append(_Group(label, numbers[rows].tolist(), root))
        return groups

    def _layout(
        self, targets: Sequence[Target], groups: Sequence[_Group], settings: DetectorSettings, title: str
    ) -> SlidingLayout:
        """The detector's levels, fitted to its boxes."""
        asked = settings.layout(settings.levels_per_octave.detection)
        members = [targets[number] for group in groups for number in group.targets]
        roots = [group.root for group in groups for _ in group.targets]
        layout = fitted_layout(asked, members, roots, [upright_size(self.photos.paths[t.photo]) for t in members])
        if layout.enlargement > 1:
            print(f"{title}the boxes are small, so the model enlarges photos up to {layout.enlargement} times")
        if layout.resolution != asked.resolution:
            print(
                f"{title}to find its smaller boxes, the model searches photos up to {layout.resolution:,} pixels long"
            )
        return layout

    def _start(
        self,
        targets: Sequence[Target],
        groups: Sequence[_Group],
        mirrored: Sequence[bool],
        layout: SlidingLayout,
        padding: int,
    ) -> tuple[list[Component], list[tuple[int, Tensor]]]:
        """A root for each group; and each target's component, with its features warped to that."""
        group_of = {number: index for index, (_, numbers, _) in enumerate(groups) for number in numbers}

        def warp(number: int) -> tuple[int, Tensor]:
            target, index = targets[number], group_of[number]
            return index, warped_features(
                self.read(target.photo), target.box, groups[index].root, self.extractor
            ).half()

        warped = self.run.team.map(warp, range(len(targets)), "warping", "boxes")
        components = []
        whitener_for = functools.lru_cache(8)(functools.partial(Whitener, self._background(layout)))
        for label, numbers, size in groups:
            windows = torch.stack([warped[number][1] for number in numbers]).float()
            if mirrored[label]:
                flipped, twins = self.extractor.mirror(windows), [targets[number].twin for number in numbers]
                swap = left_right_clusters(windows, flipped, self.generator) if None in twins else torch.tensor(twins)
                windows[swap] = flipped[swap]
            root, offset = whitener_for(size).detector(windows)
            components.append(
                Component(root, offsets=offset, label=label, mirrored=mirrored[label], padding=(padding, padding))
            )
        return components, warped

    def _cutouts(
        self,
        targets: Sequence[Target],
        roots: Sequence[Sequence[Size]],
        layout: SlidingLayout,
        settings: DetectorSettings,
    ) -> tuple[list[Cutout], Callable[[int], ImageLevels]]:
        """Where each target's root may lie, and a source of the features there."""
        layout = replace(layout, levels_per_octave=settings.levels_per_octave.relabelling, resolution=None)
        store = Store(_POSITIVE_BYTES, pyramid_bytes)
        cutouts = [
            cut_out(upright_size(self.photos.paths[photo]), box, roots[label], layout, settings.min_overlap)
            for photo, label, box, *_ in targets
        ]

        def levels(number: int) -> ImageLevels:
            region, _, plans = cutouts[number]
            return store.get(number, lambda: self._fill(self.read(targets[number].photo), plans, region))

        return cutouts, levels

    def _negative(self, photo: int, layout: SlidingLayout) -> ImageLevels:
        def compute() -> ImageLevels:
            image = self.read(photo)
            return self._fill(image, layout.plan((image.shape[1], image.shape[2])))

        return self.negative_store.get((photo, layout), compute)

    def _fill(self, image: Tensor, plans: Sequence[LevelPlan], region: Region | None = None) -> ImageLevels:
        return in_half_precision(fill_levels(image, self.extractor, plans, self.run.compiled, region))


def _as_image(window: Tensor) -> ImageLevels:
    """An image that is one window, and has no parts."""
    return ImageLevels((window.shape[0], window.shape[1]), [Level(window, window, (1, 1), 0)])
