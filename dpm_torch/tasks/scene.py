"""Training a scene classifier (Pandey and Lazebnik, section 3)."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from dpm_torch.data.images import read_image
from dpm_torch.data.samples import Sample
from dpm_torch.data.splits import fingerprints
from dpm_torch.errors import require
from dpm_torch.features.backbones import Backbone
from dpm_torch.features.cache import PyramidCache
from dpm_torch.features.descriptors import DESCRIPTORS, describe
from dpm_torch.features.extractors import Extractor
from dpm_torch.features.layouts import FittedLayout
from dpm_torch.features.pyramid import ImageLevels
from dpm_torch.features.spatial_pyramid import dense_sift
from dpm_torch.models.component import Component
from dpm_torch.models.dpm import DPM
from dpm_torch.models.initialisation import with_parts
from dpm_torch.models.rules import PlacementRule
from dpm_torch.models.scene import SceneClassifier
from dpm_torch.tasks.run import Run
from dpm_torch.training.baselines import fit_kernel_svm, fit_probe, k_means
from dpm_torch.training.mining import Positive, Problem
from dpm_torch.training.mirrors import describe_mirrors, find_mirrors
from dpm_torch.training.settings import SVMSettings
from dpm_torch.training.tokens import fit_projection

# Each baseline's SVM: its cost, and the sharpness of its Gaussian kernel (None: histogram intersection).
_KERNEL_SVMS = {"hog": (3.0, 1.0), "gist_grey": (5.0, 2.0), "gist": (5.0, 2.0), "sp": (10.0, None)}
_VOCABULARY_PHOTOS = 300
_VOCABULARY_PATCHES = 130  # from each


@dataclass
class Rounds:
    """How many rounds each stage of training takes."""

    whole_images: int
    roots: int
    parts: int


@dataclass
class SceneSettings:
    """`conf/task/scene.yaml` says what each one does."""

    name: str
    components: int
    parts: int
    root_size: int
    part_size: int
    radius: int
    levels_per_octave: int
    min_overlap: float
    fixed_root: bool
    resolution: int
    mirror_photos: bool | None
    scale_bands: int
    rounds: Rounds
    svm: SVMSettings
    baselines: list[str]
    words: int

    def __post_init__(self) -> None:
        least = {"components": 1, "parts": 0, "root_size": 2, "part_size": 1, "radius": 0, "levels_per_octave": 1}
        for name, bound in (least | {"resolution": 1, "scale_bands": 1, "words": 1}).items():
            require(getattr(self, name) >= bound, f"task.{name} must be at least {bound}, not {getattr(self, name)}")
        require(self.part_size <= 2 * self.root_size, "task.part_size can be at most twice task.root_size")
        require(0.05 <= self.min_overlap <= 1, f"task.min_overlap must be from 0.05 to 1, not {self.min_overlap}")
        require(min(vars(self.rounds).values()) >= 1, "each stage of task.rounds needs at least one round")
        require(set(self.baselines) <= set(DESCRIPTORS), f"task.baselines must be among {', '.join(DESCRIPTORS)}")


@dataclass(frozen=True)
class _Photos:
    """I training photos. The examples are those, and then their mirror images, if any of them has a label.

    A photo whose mirror image has none stands in for it. With half the examples, its class would lose to the others.
    """

    paths: list[Path]
    labels: Tensor  # (I,)
    mirrored_labels: Tensor  # (I,): that of each one's mirror image, or -1

    @property
    def repeated(self) -> list[int]:
        """The photos that give a second example: all, or none."""
        return list(range(len(self.paths))) if (self.mirrored_labels >= 0).any() else []

    @property
    def example_labels(self) -> Tensor:
        second_labels = torch.where(self.mirrored_labels >= 0, self.mirrored_labels, self.labels)
        return torch.cat([self.labels, second_labels[self.repeated]])


@torch.no_grad()
def train_scenes(samples: Sequence[Sample], settings: SceneSettings, extractor: Extractor, run: Run) -> SceneClassifier:
    """The DPM and the baselines, one-vs-all over the samples' classes."""
    classes = sorted({sample.label for sample in samples})
    require(
        len(classes) >= 2, "scene recognition needs photos of at least two classes, each the negatives of the other"
    )
    needs = "the baseline probe needs features=resnet or features=dinov2"
    require("probe" not in settings.baselines or isinstance(extractor, Backbone), needs)
    paths = [sample.path for sample in samples]
    labels = torch.tensor([classes.index(sample.label) for sample in samples])
    photos = _Photos(paths, labels, _mirrored_labels(paths, labels, classes, settings.mirror_photos, run))

    vocabulary = _learn_vocabulary(paths, settings.words, run) if "sp" in settings.baselines else torch.zeros(0, 128)
    pretrained, extractor = isinstance(extractor, Backbone), extractor.to(run.device)
    start = ["probe" if pretrained else "gist"] * (settings.components > 1)  # the descriptor that is clustered
    names = dict.fromkeys([*settings.baselines, *start])
    descriptors = _describe(photos, names, vocabulary, extractor, run) if names else {}
    truth = photos.example_labels

    def fitted(name: str) -> nn.Module:
        own = descriptors[name]
        return fit_probe(own, truth) if name == "probe" else fit_kernel_svm(own, truth, *_KERNEL_SVMS[name])

    baselines = dict(
        zip(settings.baselines, run.team.map(fitted, settings.baselines, "baselines", "fits"), strict=True)
    )
    owners, starts = list(range(len(classes))), truth.tolist()
    if start:
        owners, starts = run.team.gather(_cluster(descriptors[start[0]], photos, settings.components, run.seed))[0]
    descriptors.clear()
    if isinstance(extractor, Backbone):
        read = functools.lru_cache(1)(lambda photo: read_image(paths[photo]))
        fit_projection(extractor, read, len(paths), [(n, k, None) for n, k in enumerate(labels.tolist())], run.team)
    dpm = _train_dpm(photos, starts, classes, owners, settings, extractor, run)
    trained_on = fingerprints(samples)
    return SceneClassifier(dpm, baselines, vocabulary, trained_on).to(run.device)


def _mirrored_labels(paths: list[Path], labels: Tensor, classes: list[str], mirror: bool | None, run: Run) -> Tensor:
    """The label of each photo's mirror image, or -1. Unless `mirror` says, the photos decide."""
    if mirror is not None:
        return labels if mirror else torch.full_like(labels, -1)
    examples = {
        name: [(photo, None) for photo in (labels == label).nonzero()[:, 0].tolist()]
        for label, name in enumerate(classes)
    }
    mirrors = find_mirrors(examples, lambda photo: read_image(paths[photo]), run.team)
    print(describe_mirrors(mirrors, "task.mirror_photos"), flush=True)
    return torch.tensor([-1 if (image := mirrors[name]) is None else classes.index(image) for name in classes])[labels]


def _learn_vocabulary(paths: list[Path], words: int, run: Run) -> Tensor:
    def patches(photo: int) -> Tensor:
        found = dense_sift(read_image(paths[photo]).to(run.device)).flatten(0, 1)
        return found[drawn(len(found), run.seed + photo)[:_VOCABULARY_PATCHES]]

    def drawn(count: int, seed: int) -> list[int]:
        return torch.randperm(count, generator=torch.Generator().manual_seed(seed)).tolist()

    found = run.team.map(patches, drawn(len(paths), run.seed)[:_VOCABULARY_PHOTOS], "vocabulary")
    return run.team.gather(k_means(torch.cat(found), words, run.seed)[0])[0]


def _describe(
    photos: _Photos, names: Collection[str], vocabulary: Tensor, extractor: Extractor, run: Run
) -> dict[str, Tensor]:
    """The examples' descriptors."""

    def described(photo: int) -> list[dict[str, Tensor]]:
        image = read_image(photos.paths[photo]).to(run.device)
        sides = [image, image.flip(-1)] if photos.mirrored_labels[photo] >= 0 else [image]
        return [describe(side, names, vocabulary, extractor) for side in sides]

    rows = run.team.map(described, range(len(photos.paths)), "describing")
    examples = [row[0] for row in rows] + [rows[photo][-1] for photo in photos.repeated]
    return {name: torch.stack([example[name] for example in examples]) for name in names}


def _cluster(descriptors: Tensor, photos: _Photos, count: int, seed: int) -> tuple[list[int], list[int]]:
    """Split each class. Returns the class of each component, and the component that each example starts in.

    A photo and its mirror image start together, if they are of one class.
    """
    labels = photos.example_labels
    examples = torch.arange(len(labels))
    originals = torch.tensor([*range(len(photos.paths)), *photos.repeated])
    leaders = torch.where(labels[originals] == labels, originals, examples)
    follows = leaders != examples
    descriptors = descriptors.clone()
    descriptors[leaders[follows]] = (descriptors[leaders[follows]] + descriptors[follows]) / 2
    owners: list[int] = []
    starts = torch.zeros_like(labels)
    for label in labels.unique().tolist():
        members = (labels == label) & ~follows
        centres, clusters = k_means(descriptors[members], count, seed, restarts=5)
        starts[members] = len(owners) + clusters
        owners += [label] * len(centres)
    return owners, starts[leaders].tolist()


def _train_dpm(
    photos: _Photos,
    starts: list[int],
    classes: list[str],
    owners: list[int],
    settings: SceneSettings,
    extractor: Extractor,
    run: Run,
) -> DPM:
    """Section 3.1: a linear SVM on whole images, then roots that move, then parts."""
    cover = 1.0 if settings.fixed_root else settings.min_overlap
    layout = FittedLayout(settings.root_size, settings.levels_per_octave, cover, settings.resolution)
    rule = PlacementRule(inside_image=True, min_image_overlap=cover, fixed=settings.fixed_root)

    def trained(components: list[Component], stage: str, levels: FittedLayout, rounds: int) -> DPM:
        dpm = run.prepare(DPM(classes, components, extractor, layout, rule, settings.radius))
        cache = PyramidCache(run.cache, extractor, levels, read_image, run.compiled)
        bands = 1 if levels.whole_image or settings.fixed_root else settings.scale_bands
        problem = _problem(photos, cache, rule, bands, starts if levels.whole_image else None)
        svm = replace(settings.svm, positive_weight=settings.svm.positive_weight / bands)
        run.fit(dpm, problem, svm, stage, rounds)
        return dpm

    blank = torch.zeros(settings.root_size, settings.root_size, extractor.channels)
    roots = [Component(blank, label=label) for label in owners]
    dpm = trained(roots, "whole images", replace(layout, whole_image=True), settings.rounds.whole_images)
    # Without parts the roots get the parts' rounds, so that the ablation compares models and not schedules.
    dpm = trained(dpm.components, "roots", layout, settings.rounds.roots + settings.rounds.parts * (not settings.parts))
    if settings.parts:
        generator, size = torch.Generator().manual_seed(run.seed), (settings.part_size, settings.part_size)
        stars = [with_parts(component, settings.parts, size, generator) for component in dpm.components]
        dpm = trained(stars, "parts", layout, settings.rounds.parts)
    run.log_weights(dpm)
    return dpm


def _problem(
    photos: _Photos, cache: PyramidCache, rule: PlacementRule, bands: int, starts: list[int] | None
) -> Problem:
    """Each example is a positive of its class and a negative of the others; pinned to its component in any `starts`.

    The rounds mine a photo and its mirror image by turns. A positive gives one example in each of `bands` bands of its
    pyramid's levels: left free, it would keep for good the scale that it was first learned at.
    """
    count, labels = len(photos.paths), photos.example_labels
    originals = [*range(count), *photos.repeated]
    # What the trainer sees as images: (example, band). The first ones have all levels, and are the negatives.
    images = [(example, band) for band in (None, *range(bands)) for example in range(len(labels))]

    def levels(image: int) -> ImageLevels:
        example, band = images[image]
        photo = originals[example]
        mirrored = example >= count and photos.mirrored_labels[photo] >= 0
        size, own = cache[photos.paths[photo]]
        if band is not None:
            first = band * len(own) // bands
            own = own[first : max((band + 1) * len(own) // bands, first + 1)]
        if mirrored:
            flip = cache.extractor.mirror
            own = [level._replace(roots=flip(level.roots), parts=flip(level.parts)) for level in own]
        return ImageLevels(size, own)

    positives = [
        Positive(image, int(labels[example]), starts[example] if starts else None)
        for image, (example, band) in enumerate(images)
        if band is not None
    ]
    negatives = (labels[:, None] != labels.unique()).repeat(1 + bands, 1)
    plain, flipped = torch.arange(count), torch.arange(count)
    flipped[photos.repeated] = torch.arange(count, len(labels))
    turns = [torch.where(plain % 2 == parity, plain, flipped) for parity in (0, 1)]
    return Problem(levels, positives, negatives, rule, rule, turns)
