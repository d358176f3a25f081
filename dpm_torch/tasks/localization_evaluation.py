"""A localizer's results: its boxes, Pandey and Lazebnik's Tables 4 and 5, and pictures."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from dpm_torch.data.images import read_image
from dpm_torch.data.samples import Dataset, Sample, split_pose
from dpm_torch.data.writers import Detections
from dpm_torch.metrics.detection import is_localized
from dpm_torch.models.localizer import Localizer, Located
from dpm_torch.progress import progress
from dpm_torch.viz.placements import draw_boxes
from dpm_torch.viz.sheets import log_sheet
from dpm_torch.viz.tables import percent_table

# The paper's last figure, by data set and number of models.
_PUBLISHED = {("pascal07_6x2", 12): 0.6105, ("pascal07_all", 42): 0.3031, ("pascal07_all", 14): 0.2998}
_PICTURES, _SHEETS, _TILE = 24, 25, 160  # photos on a sheet, the most sheets of one label, and a photo's pixels


@dataclass(frozen=True)
class LocalizationResults:
    """What was found in each training photo of a data set, all of which have labels."""

    dataset: Dataset
    located: list[Located]

    def rates(self) -> dict[str, Tensor]:
        """Each label's (stages, 2) CorLoc, before and after cropping. Empty if the set has no boxes."""
        verdicts: dict[str, list[Tensor]] = {}
        for sample, located in zip(self.dataset.train, self.located, strict=True):
            for column, label in enumerate(sample.labels if _has_truth(sample) else ()):
                boxes = torch.stack([located.boxes[:, column], located.cropped[:, column]], 1)
                was_found = located.scores[:, column, None].isfinite()
                verdicts.setdefault(label, []).append(is_localized(boxes, _truth(sample, label)) & was_found)
        return {label: torch.stack(verdicts[label]).double().mean(0) for label in sorted(verdicts)}

    def metrics(self) -> dict[str, float]:
        """The last stage's CorLoc after cropping: the mean over the labels, and each one's."""
        own = {f"corloc/{label}": float(rates[-1, 1]) for label, rates in self.rates().items()}
        return {"corloc": sum(own.values()) / len(own), **own} if own else {}

    def tables(self) -> str:
        subject = "; ".join([f"{self.dataset.name}: {len(self.dataset.train):,} photos", *self.dataset.notes])
        if not (rates := self.rates()):
            return f"{subject}; it has no true boxes to score ours by"
        if count := sum(sample.model_labelled for sample in self.dataset.train):
            subject += f"; {count:,} of them are model-labelled, and are left out"
        means = torch.stack(list(rates.values())).mean(0).tolist()
        rows = {_stage_name(stage): own for stage, own in enumerate(means)}
        if published := _PUBLISHED.get((self.dataset.name, len(rates))):
            rows["(the paper's last)"] = [torch.nan, published]
        header = ["before cropping", "after cropping"]
        return "\n\n".join(
            [
                subject,
                "Table 4. CorLoc of each stage, as a mean over the classes, in %",
                percent_table(["stage", *header], rows),
                percent_table(["class, last stage", *header], {k: own[-1].tolist() for k, own in rates.items()}),
            ]
        )

    def boxes(self, model: Localizer, most: int) -> list[Detections]:
        """The last stage's cropped boxes, up to `most` of each label, numbered among the data set's classes.

        A label that was not found has none.
        """
        numbers, photos = {name: label for label, name in enumerate(self.dataset.classes)}, []
        pairs = list(zip(self.dataset.train, self.located, strict=True))
        for sample, located in progress(pairs, "further instances") if most > 1 else pairs:
            was_found = located.scores[-1].isfinite()
            found = {"boxes": located.cropped[-1, was_found], "scores": located.scores[-1, was_found]}
            names = list(itertools.compress(sample.labels, was_found.tolist()))
            if most > 1 and names:
                labels = list(map(model.classes.index, sample.labels))
                found = model.instances(read_image(sample.path), labels, most, located)
                names = [model.classes[label] for label in found["labels"]]
            found["labels"] = torch.tensor([numbers[name] for name in names], dtype=torch.long)
            if _has_truth(sample):
                hits = [
                    is_localized(box, _truth(sample, name)) for box, name in zip(found["boxes"], names, strict=True)
                ]
                found["wrong"] = ~torch.tensor(hits, dtype=torch.bool)
            photos.append(Detections(sample.path, sample.file_name, located.size, found))
        return photos

    def misses(self) -> list[str]:
        """The names of the photos in which a label was not found."""
        pairs = zip(self.dataset.train, self.located, strict=True)
        return [sample.file_name for sample, located in pairs if located.scores[-1].isinf().any()]

    def log(self, writer: SummaryWriter) -> None:
        """Sheets of each label's photos, with a step for each stage."""
        for label in self.dataset.classes:
            rows = [row for row, sample in enumerate(self.dataset.train) if label in sample.labels]
            for sheet, start in enumerate(range(0, min(len(rows), _SHEETS * _PICTURES), _PICTURES), 1):
                tiles = [self._tiles(row, label) for row in rows[start : start + _PICTURES]]
                for stage, own in enumerate(zip(*tiles, strict=True)):
                    log_sheet(writer, f"boxes/{label}/{sheet:02}", own, stage)

    def _tiles(self, row: int, label: str) -> list[Tensor]:
        sample, located = self.dataset.train[row], self.located[row]
        image, column = read_image(sample.path), sample.labels.index(label)
        before, after = located.boxes[:, column, None], located.cropped[:, column, None]
        stages = [{"red": own, "yellow": cropped} for own, cropped in zip(before, after, strict=True)]
        stages[1:] = [{"deepskyblue": last} | own for last, own in zip(after, stages[1:], strict=False)]
        return draw_boxes(image, stages, Path(sample.file_name).name, _TILE)


def _has_truth(sample: Sample) -> bool:
    return bool(sample.instances) and not sample.model_labelled


def _truth(sample: Sample, label: str) -> Tensor:
    names = label, split_pose(label)[0]
    return torch.tensor([i.box for i in sample.instances or () if i.name in names and not i.crowd]).view(-1, 4)


def _stage_name(stage: int) -> str:
    return f"Refinement {stage}" if stage else "Initialization"
