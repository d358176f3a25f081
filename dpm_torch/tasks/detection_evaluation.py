"""Scoring a detector on a test set by PASCAL VOC's average precision."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from dpm_torch.data.samples import Dataset, Instance, Sample, split_pose
from dpm_torch.data.splits import without_leaks
from dpm_torch.data.writers import Detections
from dpm_torch.metrics.detection import MISS, Ranking, match, mean_of_known
from dpm_torch.models.dpm import DPM
from dpm_torch.tasks.prediction import photo_batches, require_known
from dpm_torch.viz.tables import percent_table

WINDOWS = 500  # of each class in each photo, whatever their scores, enter NMS
_CURVE_POINTS = 100
_REVIEWED = 20  # detections of a photo are kept for the report


@dataclass(frozen=True)
class DetectionResults:
    """Each class's ranked detections. For a pose, other poses are ignored, but in `strict` they are wrong."""

    dataset: Dataset
    rankings: dict[str, Ranking]
    strict: dict[str, Ranking]  # empty without poses
    photos: Sequence[Detections] = ()  # the best detections above their classes' thresholds, judged

    def metrics(self) -> dict[str, float]:
        """The mean AP, and that of each class that has test objects."""
        own = {f"ap/{name}": ranking.average_precision() for name, ranking in self.rankings.items()}
        strict = [(self.rankings | self.strict)[name].average_precision() for name in self.rankings if self.strict]
        figures = {"ap": mean_of_known(list(own.values())), "ap_strict": mean_of_known(strict), **own}
        return {name: value for name, value in figures.items() if not math.isnan(value)}

    def tables(self, title: str = "Average precision (VOC 2007), in %") -> str:
        columns = [self.rankings] + [self.rankings | self.strict] * bool(self.strict)
        rows = {name: [own[name].average_precision() for own in columns] for name in self.rankings}
        means = [mean_of_known(list(column)) for column in zip(*rows.values(), strict=True)]
        header = ["class", "other poses ignored", "other poses wrong"] if self.strict else ["class", "AP"]
        subject = "; ".join([f"{self.dataset.name}: {len(self.dataset.test):,} test photos", *self.dataset.notes])
        return "\n\n".join([subject, title, percent_table(header, rows | {"(mean)": means})])

    def log(self, writer: SummaryWriter) -> None:
        """Precision-recall curves, with a point at evenly spaced recalls."""
        for name, ranking in self.rankings.items():
            if ranking.objects and len(ranking.hits):
                recalled = torch.linspace(int(ranking.hits[-1]), min(int(ranking.hits[-1]), 1), _CURVE_POINTS)
                ranks = torch.searchsorted(ranking.hits, recalled.round().long())
                hits, misses = ranking.hits[ranks], ranking.misses[ranks]
                counts = hits, misses, ranking.misses[-1] - misses, ranking.objects - hits
                rates = ranking.precision[ranks], hits / ranking.objects
                writer.add_pr_curve_raw(f"precision_recall/{name}", *counts, *rates, 0, _CURVE_POINTS)


class Judge:
    """Collects the verdicts on some classes' detections, photo by photo."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.judged: dict[str, list[tuple[Tensor, Tensor, int]]] = {name: [] for name in classes}

    def add(self, name: str, scores: Tensor, outcomes: Tensor, ignored: Tensor) -> None:
        self.judged[name].append((scores, outcomes, int((~ignored).sum())))

    def add_boxes(self, sample: Sample, name: str, scores: Tensor, boxes: Tensor, *pose: bool) -> Tensor:
        """Judge a class's detections in a photo, which come best first. `pose` is for `_truth`."""
        truth, ignored, crowds = _truth(sample.instances or (), name, *pose)
        self.add(name, scores.cpu(), outcomes := match(boxes.cpu(), truth, ignored, crowds), ignored)
        return outcomes

    def rankings(self) -> dict[str, Ranking]:
        columns = {name: zip(*own, strict=True) for name, own in self.judged.items() if own}
        return {name: Ranking.of(torch.cat(s), torch.cat(o), sum(counts)) for name, (s, o, counts) in columns.items()}


@torch.no_grad()
def evaluate_detections(model: DPM, dataset: Dataset, classes: Sequence[str]) -> DetectionResults:
    """Run a detector on the test photos, for some of its classes."""
    require_known(classes, model.classes)
    dataset, model = without_leaks(dataset, model.trained_on), model.only(classes)
    names = {instance.name for sample in dataset.train + dataset.test for instance in sample.instances or ()}
    posed = [name for name in classes if name not in names and split_pose(name)[1]]
    lenient, strict, photos = Judge(classes), Judge(posed), []
    for rows, images in photo_batches([sample.path for sample in dataset.test], "testing"):
        for row, image, found in zip(rows, images, model(images, -math.inf, WINDOWS, benchmark=True), strict=True):
            sample, found = dataset.test[row], {key: found[key].cpu() for key in ("scores", "boxes", "labels")}
            found["wrong"] = torch.zeros(len(found["scores"]), dtype=torch.bool)
            for label, name in enumerate(classes):
                own = found["labels"] == label
                scores, boxes = found["scores"][own], found["boxes"][own]
                found["wrong"][own] = lenient.add_boxes(sample, name, scores, boxes, name in posed) == MISS
                if name in posed:
                    strict.add_boxes(sample, name, scores, boxes, True, True)
            sure = (found["scores"] > model.thresholds.cpu()[found["labels"]]).nonzero()[:_REVIEWED, 0]
            kept = {key: values[sure] for key, values in found.items()}
            photos.append(Detections(sample.path, sample.file_name, (image.shape[1], image.shape[2]), kept))
    return DetectionResults(dataset, lenient.rankings(), strict.rankings(), photos)


def _truth(
    instances: Sequence[Instance], label: str, posed: bool = False, strict: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """A label's (M, 4) boxes, which to ignore and which are crowds. A pose ignores truncated ones, as training does."""
    kind, pose = split_pose(label) if posed else (label, None)
    own = [i for i in instances if i.name == kind and (i.pose == pose or i.difficult or not strict)]
    ignored = [i.difficult or (posed and (i.truncated or i.pose != pose)) for i in own]
    crowds = torch.tensor([i.crowd for i in own], dtype=torch.bool)
    return torch.tensor([i.box for i in own]).view(-1, 4), torch.tensor(ignored, dtype=torch.bool), crowds
