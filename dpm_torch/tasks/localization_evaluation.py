"""A localizer's results: its boxes, Pandey and Lazebnik's Tables 4 and 5, and pictures."""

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
_NO_SCORE = -1000.0  # stands for -inf, which JSON lacks


@dataclass(frozen=True)
class LocalizationResults:
    """What was found in each training photo of a data set, all of which have labels."""

    dataset: Dataset
    located: list[Located]

    def rates(self) -> dict[str, Tensor]:
        """Each label's (stages, 2) CorLoc, before and after cropping. Empty if the set has no boxes."""
        verdicts: dict[str, list[Tensor]] = {}
        for sample, located in zip(self.dataset.train, self.located, strict=True):
            for column, label in enumerate(sample.labels if sample.instances else ()):
                boxes = torch.stack([located.boxes[:, column], located.cropped[:, column]], 1)
                verdicts.setdefault(label, []).append(is_localized(boxes, _truth(sample, label)))
        return {label: torch.stack(verdicts[label]).double().mean(0) for label in sorted(verdicts)}

    def metrics(self) -> dict[str, float]:
        """The last stage's CorLoc after cropping: the mean over the labels, and each one's."""
        own = {f"corloc/{label}": float(rates[-1, 1]) for label, rates in self.rates().items()}
        return {"corloc": sum(own.values()) / len(own), **own} if own else {}

    def tables(self) -> str:
        subject = "; ".join([f"{self.dataset.name}: {len(self.dataset.train):,} photos", *self.dataset.notes])
        if not (rates := self.rates()):
            return f"{subject}; it has no true boxes to score ours by"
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
        """The last stage's cropped boxes, up to `most` of each label, numbered among the data set's classes."""
        numbers, photos = {name: label for label, name in enumerate(self.dataset.classes)}, []
        pairs = list(zip(self.dataset.train, self.located, strict=True))
        for sample, located in progress(pairs, "further instances") if most > 1 else pairs:
            found, names = {"boxes": located.cropped[-1], "scores": located.scores[-1]}, list(sample.labels)
            if most > 1:
                found = model.instances(read_image(sample.path), list(map(model.classes.index, names)), most, located)
                names = [model.classes[label] for label in found["labels"]]
            found |= {
                "scores": found["scores"].clamp(min=_NO_SCORE),
                "labels": torch.tensor([numbers[n] for n in names]),
            }
            if sample.instances:
                hits = [
                    is_localized(box, _truth(sample, name)) for box, name in zip(found["boxes"], names, strict=True)
                ]
                found["wrong"] = ~torch.stack(hits)
            photos.append(Detections(sample.path, sample.file_name, located.size, found))
        return photos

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


def _truth(sample: Sample, label: str) -> Tensor:
    return torch.tensor([i.box for i in sample.instances or () if i.name in (label, split_pose(label)[0])]).view(-1, 4)


def _stage_name(stage: int) -> str:
    return f"Refinement {stage}" if stage else "Initialization"
