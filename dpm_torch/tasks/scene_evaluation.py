"""Scoring a scene model on a test set: Pandey and Lazebnik's Tables 2 and 3, and pictures."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from dpm_torch.data.images import read_image, upright_size
from dpm_torch.data.samples import Dataset
from dpm_torch.data.splits import without_leaks
from dpm_torch.data.writers import Detections
from dpm_torch.metrics.classification import class_rates, confusion_matrix, mean_class_accuracy
from dpm_torch.models.scene import SceneClassifier, fuse
from dpm_torch.tasks.output import Output
from dpm_torch.tasks.prediction import photo_batches, require_known
from dpm_torch.viz.board import Board
from dpm_torch.viz.confusion import draw_confusion
from dpm_torch.viz.placements import draw_placement
from dpm_torch.viz.report import Findings
from dpm_torch.viz.tables import percent_table

# Table 2's rows: the title, and the paper's figure on MIT-67.
SYSTEMS = {
    "hog": ("HOG", 0.228),
    "gist_grey": ("GIST-grayscale", 0.220),
    "gist": ("GIST-color", 0.297),
    "sp": ("Spatial pyramid (SP)", 0.344),
    "gist+sp": ("GIST-color + SP", 0.385),
    "dpm": ("DPM", 0.304),
    "dpm+gist": ("DPM + GIST-color", 0.390),
    "dpm+sp": ("DPM + SP", 0.405),
    "dpm+gist+sp": ("DPM + GIST-color + SP", 0.431),
    "probe": ("Linear probe", math.nan),
    "dpm+probe": ("DPM + linear probe", math.nan),
    "dpm+gist+probe": ("DPM + GIST-color + linear probe", math.nan),
    "dpm+sp+probe": ("DPM + SP + linear probe", math.nan),
    "dpm+gist+sp+probe": ("DPM + GIST-color + SP + linear probe", math.nan),
}
_PICTURES = 5  # of each class


@dataclass(frozen=True)
class SceneResults:
    """A model's answers for N test photos."""

    dataset: Dataset
    classes: list[str]
    system: str  # the row of `SYSTEMS` that the model answers with
    scores: dict[str, Tensor]  # (N, K) for each classifier
    boxes: Tensor  # (N, 4) and (N, P, 4): the best placement of each photo's own class
    parts: Tensor

    @property
    def truth(self) -> Tensor:
        index = {name: label for label, name in enumerate(self.classes)}
        return torch.tensor([index[sample.label] for sample in self.dataset.test])

    @property
    def systems(self) -> list[str]:
        return [system for system in SYSTEMS if set(system.split("+")) <= set(self.scores)]

    def confidences(self, system: str) -> Tensor:
        return fuse(self.scores[name] for name in system.split("+"))

    def confusion(self, system: str) -> Tensor:
        return confusion_matrix(self.truth, self.confidences(system).argmax(1), len(self.classes))

    def headline(self) -> dict[str, float]:
        """Mean class accuracy of the model, and of each system."""
        rates = {f"accuracy/{system}": mean_class_accuracy(self.confusion(system)) for system in self.systems}
        return {"accuracy": rates[f"accuracy/{self.system}"], **rates}

    def metrics(self) -> dict[str, float]:
        """The headline, and the model's rate on each class that has test photos."""
        metrics = self.headline()
        for name, rate in zip(self.classes, class_rates(self.confusion(self.system)).tolist(), strict=True):
            if not math.isnan(rate):
                metrics[f"accuracy/class/{name}" if name in SYSTEMS else f"accuracy/{name}"] = rate
        return metrics

    def tables(self) -> str:
        """The paper's Tables 2 and 3. On the whole of MIT-67, its figures stand beside ours."""
        name, headline = self.dataset.name, self.headline()
        header = ["method", name] + ["the paper's"] * (name == "mit67" and len(self.classes) == 67)
        rows = {SYSTEMS[s][0]: [headline[f"accuracy/{s}"], SYSTEMS[s][1]][: len(header) - 1] for s in self.systems}
        titles = {"DPM": "dpm", "SP": "sp", "GC": "gist", "Probe": "probe", "All": self.system}
        columns = {title: system for title, system in titles.items() if system in self.systems}
        rates = torch.stack([class_rates(self.confusion(system)) for system in columns.values()], 1)
        order = rates[:, 0].nan_to_num(-1).argsort(descending=True, stable=True).tolist()
        return "\n\n".join(
            [
                "; ".join([f"{name}: {len(self.dataset.test):,} test photos", *self.dataset.notes]),
                "Table 2. Mean classification rate over the classes, in %",
                percent_table(header, rows),
                "Table 3. Rate of each class, in %. GC is GIST-color",
                percent_table(["class", *columns], {self.classes[k]: rates[k].tolist() for k in order}),
            ]
        )


@torch.no_grad()
def evaluate_scenes(model: SceneClassifier, dataset: Dataset) -> SceneResults:
    """Run every classifier of a model on a data set's test photos."""
    require_known({sample.label for sample in dataset.test}, model.classes)
    dataset = without_leaks(dataset, model.trained_on)
    scores, boxes, parts = [], [], []
    for rows, images in photo_batches([sample.path for sample in dataset.test], "testing"):
        own, best = model.score(images)
        where = torch.arange(len(rows)), torch.tensor([model.classes.index(dataset.test[row].label) for row in rows])
        scores.append(own)
        boxes.append(best["boxes"][where])
        parts.append(best["parts"][where])
    joined = {name: torch.cat([batch[name] for batch in scores]).cpu() for name in scores[0]}
    return SceneResults(dataset, model.classes, "+".join(model.fused), joined, torch.cat(boxes), torch.cat(parts))


def write_results(results: SceneResults, output: Output, board: Board) -> None:
    """`predictions.csv`, the pictures, and the figures."""
    samples, classes = results.dataset.test, results.classes
    confidences, labels = (values.tolist() for values in results.confidences(results.system).max(1))
    names = [sample.file_name for sample in samples]
    output.write_predictions(zip(names, [classes[k] for k in labels], confidences, strict=True))
    answers = {"scores": torch.tensor(confidences), "labels": torch.tensor(labels)}
    answers["wrong"] = answers["labels"] != results.truth
    photos = [
        Detections(
            own.path,
            own.file_name,
            upright_size(own.path),
            {name: column[row, None] for name, column in answers.items()},
        )
        for row, own in enumerate(samples)
    ]
    output.findings = Findings("Labels of the test photos", classes, photos)
    output.show(results.tables())
    output.add_metrics(results.metrics())
    board.log(partial(_log_pictures, results))


def _log_pictures(results: SceneResults, writer: SummaryWriter) -> None:
    writer.add_image("confusion", draw_confusion(results.confusion(results.system), results.classes))
    for label, name in enumerate(results.classes):
        scores = results.scores["dpm"][:, label]
        rows = (results.truth == label).nonzero()[:, 0]
        if surest := rows[scores[rows].argsort(descending=True)[:_PICTURES]].tolist():
            writer.add_image(f"placements/{name}", _gallery(results, surest, scores))


def _gallery(results: SceneResults, rows: list[int], scores: Tensor) -> Tensor:
    samples = results.dataset.test
    tiles = [
        draw_placement(
            read_image(samples[row].path), results.boxes[row], results.parts[row], f"score {scores[row]:.2f}"
        )
        for row in rows
    ]
    return torch.cat(tiles, 2)
