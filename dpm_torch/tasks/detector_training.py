"""Training detectors from boxes, true or estimated (Felzenszwalb et al. 2010, in the stages of voc-release5)."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from dpm_torch.data.images import read_image
from dpm_torch.errors import require
from dpm_torch.features.extractors import Extractor
from dpm_torch.features.layouts import LevelPlan, Size, SlidingLayout
from dpm_torch.features.pyramid import ImageLevels, Level, fill_levels
from dpm_torch.features.store import Store, in_half_precision, pyramid_bytes
from dpm_torch.models.component import Component
from dpm_torch.models.dpm import DPM
from dpm_torch.models.initialisation import aspect_groups, left_right_clusters, root_size, with_parts
from dpm_torch.models.rules import PlacementRule
from dpm_torch.progress import progress
from dpm_torch.tasks.detector_settings import DetectorSettings
from dpm_torch.tasks.run import Run
from dpm_torch.training.calibration import calibrate
from dpm_torch.training.latent_svm import LatentSVM, fit
from dpm_torch.training.mining import Positive, Problem
from dpm_torch.training.targets import Cutout, Target, cut_out, warped_features
from dpm_torch.training.whitening import Background, Whitener

_POSITIVE_BYTES, _NEGATIVE_BYTES = 2.5e9, 1e9  # of pyramids kept in memory; the rest are computed again
_BACKGROUND_PHOTOS = 60
_MAX_REPEATS = 5
_MIN_GROUP = 30  # boxes: a class with fewer for each component gets fewer components


@dataclass(frozen=True)
class Photos:
    """I training photos."""

    paths: Sequence[Path]
    negatives: Tensor  # (I, K) bool: the classes that each is mined for
    objects: Mapping[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # see `Problem`


class DetectorTrainer:
    """Trains detectors for some classes. It keeps the negatives' features from one training to the next."""

    def __init__(self, photos: Photos, classes: Sequence[str], extractor: Extractor, run: Run) -> None:
        self.photos, self.classes, self.extractor, self.run = photos, classes, extractor.to(run.device), run
        self.generator = torch.Generator().manual_seed(run.seed)
        self.callbacks = run.callbacks()
        self.read = functools.lru_cache(1)(lambda photo: read_image(photos.paths[photo]).to(run.device))
        self.negative_store = Store(_NEGATIVE_BYTES, pyramid_bytes)
        # A random order, but one in which even a class with few negatives meets them early.
        order = torch.randperm(len(photos.paths), generator=self.generator)
        places = photos.negatives[order].cumsum(0).masked_fill(~photos.negatives[order], len(order) + 1).amin(1)
        self.negative_order = order[places.argsort(stable=True)][: int(photos.negatives.any(1).sum())].tolist()

    @functools.cached_property
    def background(self) -> Background:
        """From three octaves of some negatives, and their mirror images."""
        maps = []
        for image in map(self.read, self.negative_order[:_BACKGROUND_PHOTOS]):
            plans = SlidingLayout(1, resolution=500).plan((image.shape[1], image.shape[2]))
            maps += self.extractor(image, [plan.roots for plan in plans[:3] if min(plan.roots.shape) > 0])
        require(maps, "the negative photos are too small to learn from")
        return Background(maps + [self.extractor.mirror(own) for own in maps])

    @torch.no_grad()
    def train(
        self, targets: Sequence[Target], settings: DetectorSettings, title: str = "", rule: PlacementRule | None = None
    ) -> DPM:
        """Roots from warped boxes, then roots that move, then parts, then box prediction and thresholds.

        A `rule` restricts every window. The boxes, which should then be whole photos, only give the start.
        """
        components, warped = self._start(targets, settings, mean_aspect=rule is not None)
        roots = [
            [(c.root.shape[0], c.root.shape[1]) for c in components if c.label == k] for k in range(len(self.classes))
        ]
        cutouts, cut_levels = self._cutouts(targets, roots, settings)
        usable = Counter(target.label for target, cutout in zip(targets, cutouts, strict=True) if cutout.plans)
        if len(usable) < len(self.classes):  # fail before the long work
            self._report(targets, [usable[label] for label in range(len(self.classes))], settings, title)
        count, layout = len(self.photos.paths), settings.layout(settings.levels_per_octave.mining)
        pool = self.negative_order[: settings.negative_photos]
        supply = itertools.cycle(pool)

        def trained(stage: str, positives: list[Positive], levels: Callable[[int], ImageLevels]) -> tuple[DPM, Problem]:
            """The trainer's images are the photos, and then one for each target."""
            detection = settings.layout(settings.levels_per_octave.detection)
            dpm = DPM(self.classes, components, self.extractor, detection, rule or PlacementRule(), settings.radius)
            dpm.to(self.run.device)
            if self.run.compiled:
                dpm.compile()
            # Mining needs many steps to settle, so a round that asks for more photos than there are is repeated.
            sizes = [min(n, len(pool)) for n in rounds[stage] for _ in range(min(-(-n // len(pool)), _MAX_REPEATS))]
            turns = [torch.tensor(list(itertools.islice(supply, size))) for size in sizes]
            problem = Problem(
                lambda image: self._negative(image, layout) if image < count else levels(image - count),
                positives,
                self.photos.negatives,
                PlacementRule(inside_image=True) if stage == "warped" else rule or near_box,
                dpm.rule,
                turns,
                self.photos.objects,
                len(pool),
            )
            if turns:
                fit(LatentSVM(dpm, problem, settings.svm, title + stage, self.run.seed), len(turns), self.callbacks)
            return dpm, problem

        rounds, near_box = vars(settings.rounds), PlacementRule(min_box_overlap=settings.min_overlap)
        grouped = [Positive(count + n, t.label, warped[n][0], cutouts[n].box, t.twin) for n, t in enumerate(targets)]
        trained("warped", grouped, lambda number: _as_image(warped[number][1]))
        grouped = [positive for positive, cutout in zip(grouped, cutouts, strict=True) if cutout.plans]
        trained("grouped", grouped, cut_levels)
        free = [positive._replace(component=None) for positive in grouped]
        trained("roots", free, cut_levels)
        if settings.parts:
            size = settings.part_size, settings.part_size
            components = [with_parts(component, settings.parts, size, self.generator) for component in components]
        dpm, problem = trained("parts", free, cut_levels)

        self._report(targets, calibrate(dpm, problem, settings.predict_boxes), settings, title)
        return dpm

    def _report(self, targets: Sequence[Target], used: list[int], settings: DetectorSettings, title: str) -> None:
        """Say how many of each class's boxes were not used."""
        why = f"too small or too thin for any window to overlap them by {settings.min_overlap:.0%}"
        for label, name in enumerate(self.classes):
            boxes = sum(target.label == label for target in targets)
            require(used[label], f"all {boxes:,} boxes of {name} are {why}. A root is about 60 pixels across.")
            if used[label] < boxes:
                print(f"{title}{name}: {boxes - used[label]:,} of {boxes:,} boxes were not used, being {why}")

    def _start(
        self, targets: Sequence[Target], settings: DetectorSettings, mean_aspect: bool
    ) -> tuple[list[Component], dict[int, tuple[int, Tensor]]]:
        """A root for each class and aspect group; and each target's component, with its features warped to that."""
        groups: list[tuple[int, list[int], Size]] = []
        for label in range(len(self.classes)):
            own = torch.tensor([number for number, target in enumerate(targets) if target.label == label])
            boxes = torch.tensor([targets[number].box for number in own], dtype=torch.float)
            for rows in aspect_groups(boxes, min(settings.components, max(len(boxes) // _MIN_GROUP, 1))):
                height, width = (max(s, -(-settings.part_size // 2)) for s in root_size(boxes[rows], 8, mean_aspect))
                groups.append((label, own[rows].tolist(), (height, width)))
        group_of = {number: index for index, (_, numbers, _) in enumerate(groups) for number in numbers}
        warped = {}
        for number, (photo, _, box, _) in enumerate(progress(targets, "warping")):
            features = warped_features(self.read(photo), box, groups[group_of[number]][2], self.extractor)
            warped[number] = group_of[number], features.half()

        components = []
        whitener_for = functools.lru_cache(8)(lambda size: Whitener(self.background, size))
        for label, numbers, size in groups:
            windows = torch.stack([warped[number][1] for number in numbers]).float()
            if settings.mirrored:
                mirrored, twins = self.extractor.mirror(windows), [targets[number].twin for number in numbers]
                swap = left_right_clusters(windows, mirrored, self.generator) if None in twins else torch.tensor(twins)
                windows[swap] = mirrored[swap]
            root, offset = whitener_for(size).detector(windows)
            padding = settings.padding, settings.padding
            components.append(Component(root, offsets=offset, label=label, mirrored=settings.mirrored, padding=padding))
        return components, warped

    def _cutouts(
        self, targets: Sequence[Target], roots: Sequence[Sequence[Size]], settings: DetectorSettings
    ) -> tuple[list[Cutout], Callable[[int], ImageLevels]]:
        """Where each target's root may lie, and a source of the features there."""
        layout = replace(settings.layout(settings.levels_per_octave.relabelling), resolution=None)
        store = Store(_POSITIVE_BYTES, pyramid_bytes)
        cutouts: list[Cutout] = []

        def levels(number: int) -> ImageLevels:
            rows, columns, _, plans = cutouts[number]
            return store.get(number, lambda: self._fill(self.read(targets[number].photo)[:, rows, columns], plans))

        for number, (photo, label, box, _) in enumerate(progress(targets, "cutting out")):
            _, height, width = self.read(photo).shape
            cutouts.append(cut_out((height, width), box, roots[label], layout, settings.min_overlap))
            if cutouts[-1].plans and not store.is_full:
                levels(number)  # while the photo is decoded
        return cutouts, levels

    def _negative(self, photo: int, layout: SlidingLayout) -> ImageLevels:
        def compute() -> ImageLevels:
            image = self.read(photo)
            return self._fill(image, layout.plan((image.shape[1], image.shape[2])))

        return self.negative_store.get((photo, layout), compute)

    def _fill(self, image: Tensor, plans: Sequence[LevelPlan]) -> ImageLevels:
        return in_half_precision(fill_levels(image, self.extractor, plans, self.run.compiled))


def _as_image(window: Tensor) -> ImageLevels:
    """An image that is one window, and has no parts."""
    return ImageLevels((window.shape[0], window.shape[1]), [Level(window, window, (1, 1), 0)])
