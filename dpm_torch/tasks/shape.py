"""Learning objects' masks from their boxes (Monroy and Ommer 2012). Nothing here reads a true mask."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from dpm_torch.data.images import read_image
from dpm_torch.data.samples import Sample
from dpm_torch.data.splits import fingerprints
from dpm_torch.errors import require
from dpm_torch.grouping.groups import Grouping, Groups, group
from dpm_torch.grouping.segments import Segments, cached_segment
from dpm_torch.models.candidates import suppress
from dpm_torch.models.dpm import DPM
from dpm_torch.models.masked import MaskedFilters, cell_covers, cell_filters
from dpm_torch.models.shape import Rescoring, ShapeModel
from dpm_torch.models.silhouettes import Frames, ShapePrior, refine
from dpm_torch.models.windows import Windows, place_in_boxes
from dpm_torch.ops.boxes import overlap_with_truth
from dpm_torch.tasks.detector_settings import DetectorSettings
from dpm_torch.tasks.prediction import photo_batches
from dpm_torch.tasks.run import Run
from dpm_torch.training.multiple_instance import Bags, KernelSettings, MultipleInstanceSVM
from dpm_torch.training.team import Team
from dpm_torch.viz.masks import draw_prototypes

_PRIOR_BOXES, _PRIOR_ROUNDS = 300, 3  # of a class
_SEARCHED = 100  # windows of a class in a training photo, before NMS
_POSITIVE_OVERLAP, _NEGATIVE_OVERLAP = 0.6, 0.4  # IoU with a box of the class
_NEGATIVES_IN_A_PHOTO = 8


@dataclass
class ShapeSettings(DetectorSettings):
    """`conf/task/shape.yaml` says what each one does."""

    detector: str | None
    grouping: Grouping
    matching: KernelSettings
    bag_photos: int
    bags: int
    rescoring: Rescoring
    refine: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        require(min(self.bags, self.bag_photos) >= 1, "task.bags and task.bag_photos must be at least 1")


@dataclass(frozen=True)
class _Examples(Windows):
    signs: Tensor
    photos: Tensor


def given_boxes(sample: Sample, classes: Sequence[str]) -> tuple[list[int], Tensor, Tensor]:
    """A photo's instances of some classes: their indices, (n, 4) boxes and (n,) labels."""
    own = {row: instance for row, instance in enumerate(sample.instances or ()) if instance.name in classes}
    labels = torch.tensor([classes.index(instance.name) for instance in own.values()], dtype=torch.long)
    return list(own), torch.tensor([instance.box for instance in own.values()], dtype=torch.float).view(-1, 4), labels


@torch.no_grad()
def train_shapes(samples: Sequence[Sample], dpm: DPM, settings: ShapeSettings, run: Run) -> ShapeModel:
    """Add masks to a detector of the samples' classes: shape priors from the boxes, then bags, then the MI-SVM."""
    generator, segmenter = torch.Generator().manual_seed(run.seed), partial(cached_segment, run.cache)
    samples = [samples[row] for row in torch.randperm(len(samples), generator=generator).tolist()]
    dpm.trained_on = torch.cat([dpm.trained_on, fingerprints(samples)]).unique()
    priors = _learn_priors(samples, dpm, segmenter, settings.grouping, run.team) if settings.refine else []
    photos = _bag_photos(samples, dpm.classes, settings)
    # Filters that have met few of the DPM's mistakes score new ones too high, and so count for less.
    rescoring = replace(settings.rescoring, blend=settings.rescoring.blend * len(photos) / len(samples))
    model = ShapeModel(dpm, priors, settings.grouping, rescoring)
    model.segmenter = segmenter
    bags = _make_bags(samples, _find_examples(samples, photos, model, settings.bags, run.team), model, run.team)

    def fitted(label: int) -> tuple[dict[int, MaskedFilters], int, float]:
        components = {index: own for index, own in enumerate(dpm.components) if own.label == label}
        own, seeded = {index: bags[index] for index in components}, torch.Generator().manual_seed(run.seed + label)
        svm = MultipleInstanceSVM(components, settings.matching, settings.svm, seeded)
        choice = svm.choose(own)
        return svm.fit(own, *choice), *choice

    filters: dict[int, MaskedFilters] = {}
    results = run.team.map(fitted, range(len(dpm.classes)), "masked filters", "classes")
    for name, (own, prototypes, beta) in zip(dpm.classes, results, strict=True):
        filters |= own
        if len(settings.matching.prototypes) * len(settings.matching.beta) > 1:
            print(f"{name}: cross-validation chose {prototypes} prototypes and beta = {beta}")
    model.set_filters([filters[index] for index in sorted(filters)])
    run.board.log(partial(_log_prototypes, model))
    return model


def _log_prototypes(model: ShapeModel, writer: SummaryWriter) -> None:
    """A picture for each class, with a step for each of its components."""
    for label, name in enumerate(model.classes):
        indices = [index for index, component in enumerate(model.dpm.components) if component.label == label]
        for step, index in enumerate(indices):
            prior = model.priors[index] if model.priors else None
            picture = draw_prototypes(model.dpm.components[index], model.filters[index], prior)
            writer.add_image(f"prototypes/{name}", picture, step)


def _learn_priors(
    samples: Sequence[Sample], dpm: DPM, segmenter: Callable[[Tensor], Segments], grouping: Grouping, team: Team
) -> list[ShapePrior]:
    """Mask each component's boxes, average the masks into a prior, and mask the boxes again with that."""
    chosen, counts = [], torch.zeros(len(dpm.classes), dtype=torch.long)
    for sample in samples:
        rows, boxes, labels = given_boxes(sample, dpm.classes)
        wanted = (counts[labels] < _PRIOR_BOXES) & ~difficult(sample, rows)
        if wanted.any():
            counts += labels[wanted].bincount(minlength=len(counts))
            chosen.append((sample.path, boxes[wanted], labels[wanted]))

    def framed(photo: tuple[Path, Tensor, Tensor]) -> dict[int, Frames]:
        image = read_image(photo[0]).to(dpm.device)
        windows = place_in_boxes(dpm, image, *photo[1:])
        groups = group(segmenter(image), (image.shape[1], image.shape[2]), windows.boxes, grouping)
        return {
            i: Frames.of(image, windows[own], groups.of_boxes(own), dpm.extractor) for i, own in windows.by_component()
        }

    def learned(index: int) -> ShapePrior:
        prior = ShapePrior.vague(len(dpm.components[index].parts), dpm.device)
        if pieces := [own[index] for own in frames if index in own]:
            joined = Frames.joined(pieces)
            for _ in range(_PRIOR_ROUNDS):
                prior = ShapePrior.mean_of(refine(joined, prior) > 0, joined)
        return prior

    frames = team.map(framed, chosen, "framing")
    return team.map(learned, range(len(dpm.components)), "shape priors", "components")


def _bag_photos(samples: Sequence[Sample], classes: Sequence[str], settings: ShapeSettings) -> list[int]:
    """The first `bag_photos`, and further ones while a class lacks positives."""
    photos, room = [], dict.fromkeys(classes, settings.bags)
    for photo, sample in enumerate(samples):
        if photo < settings.bag_photos or any(room[name] > 0 for name in sample.labels):
            photos.append(photo)
            room |= {name: room[name] - 1 for name in sample.labels}
    return photos


def _find_examples(samples: Sequence[Sample], photos: list[int], model: ShapeModel, most: int, team: Team) -> _Examples:
    """The DPM's best window on each box, and its worst mistakes: the windows that the masked filters will be shown."""
    dpm, photos = model.dpm, list(team.share(photos))
    kept: list[_Examples] = []

    def thinned(pieces: list[_Examples]) -> list[_Examples]:
        examples = _Examples.joined(pieces)
        examples = examples[examples.photos.argsort(stable=True)]
        positives, negatives = examples[examples.signs > 0], examples[examples.signs < 0].best_first()
        return [own[own.ranks() < most] for own in (positives, negatives)]

    for rows, images in photo_batches([samples[photo].path for photo in photos], "windows"):
        searched = dpm.candidates(images, torch.full_like(dpm.thresholds, -torch.inf), _SEARCHED)
        for photo, candidates in zip((photos[row] for row in rows), searched, strict=True):
            given, boxes, labels = given_boxes(samples[photo], model.classes)
            boxes, labels, easy = (own.to(dpm.device) for own in (boxes, labels, ~difficult(samples[photo], given)))
            overlaps = partial(
                _overlaps, boxes=boxes, labels=labels, crowds=crowds(samples[photo], given).to(dpm.device)
            )

            hits = (overlaps(own.boxes, own.placed.labels)[:, easy] >= _POSITIVE_OVERLAP for own in candidates)
            close = [own.select(hit.any(1)) for own, hit in zip(candidates, hits, strict=True)]
            near = Windows.of(dpm, close).best_first()
            reached = overlaps(near.boxes, near.labels)[:, easy] >= _POSITIVE_OVERLAP
            wrong = Windows.of(dpm, suppress(candidates)).best_first()
            wrong = wrong[(overlaps(wrong.boxes, wrong.labels) < _NEGATIVE_OVERLAP).all(1)]
            chosen = near[(reached & (reached.cumsum(0) == 1)).any(1)], wrong[wrong.ranks() < _NEGATIVES_IN_A_PHOTO]
            for own, sign in zip(chosen, (1, -1), strict=True):
                known = {"signs": torch.full_like(own.labels, sign), "photos": torch.full_like(own.labels, photo)}
                kept.append(_Examples(**vars(own) | known | {"features": own.features.half()}))
        kept = thinned(kept)
    return _Examples.joined(thinned([own for share in team.gather(kept) for own in share]))


def _make_bags(samples: Sequence[Sample], examples: _Examples, model: ShapeModel, team: Team) -> dict[int, Bags]:
    """Group each example's pixels. A positive also gets the cell mask of its refined pixel mask, where there is one."""
    components, pieces = model.dpm.components, {}
    for index, component in enumerate(components):
        none, covers = examples[:0], component.root.new_zeros(0, model.grouping.groups, len(cell_filters(component)))
        pieces[index] = [Bags(none.features, covers, covers[:, 0] > 0, none.signs, none.photos)]

    def bagged(photo: int) -> dict[int, Bags]:
        bags = {}
        image, found = read_image(samples[photo].path).to(model.dpm.device), examples[examples.photos == photo]
        groups = group(model.segmenter(image), (image.shape[1], image.shape[2]), found.boxes, model.grouping)
        for index, rows in found.by_component():
            own, own_groups = found[rows], groups.of_boxes(rows)
            covers = model.covers(index, own, own_groups)
            guesses = covers.sum(1) >= 0.5
            for row in (own.signs > 0).nonzero() if model.priors else ():
                mask = model.refined_masks(image, own[row], own_groups.of_boxes(row)).whole(image.device)[0].long()
                pixels = Groups(mask, groups.size, mask.new_zeros(1, 2), mask.new_tensor([[0, 1]]))
                guesses[row] = cell_covers(components[index], own[row], partial(pixels.at, pixels.numbers), 1)[0] >= 0.5
            bags[index] = Bags(own.features, covers, guesses, own.signs, own.photos)
        return bags

    photos = team.map(bagged, examples.photos.unique().tolist(), "bags")
    return {i: Bags.joined(none + [own[i] for own in photos if i in own]) for i, none in pieces.items()}


def _overlaps(found: Tensor, found_labels: Tensor, boxes: Tensor, labels: Tensor, crowds: Tensor) -> Tensor:
    return overlap_with_truth(found, boxes, crowds) * (found_labels[:, None] == labels)


def crowds(sample: Sample, rows: list[int]) -> Tensor:
    return torch.tensor([(sample.instances or ())[row].crowd for row in rows], dtype=torch.bool)


def difficult(sample: Sample, rows: list[int]) -> Tensor:
    return torch.tensor([(sample.instances or ())[row].difficult for row in rows], dtype=torch.bool)
