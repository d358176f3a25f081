"""A shape model's results: masks in given boxes, and detections beside those of its plain DPM."""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from dpm_torch.data.images import read_image
from dpm_torch.data.samples import Dataset, Sample
from dpm_torch.data.writers import Detections, RunLengths, run_lengths
from dpm_torch.errors import Notice, is_out_of_memory, side_product
from dpm_torch.metrics.detection import MIN_OVERLAP, Ranking, match_overlaps, mean_of_known
from dpm_torch.metrics.masks import mask_iou
from dpm_torch.models.candidates import suppress
from dpm_torch.models.shape import ShapeModel
from dpm_torch.models.windows import Windows, place_in_boxes
from dpm_torch.ops.boxes import overlap_with_truth
from dpm_torch.progress import progress
from dpm_torch.tasks.detection_evaluation import WINDOWS, DetectionResults, Judge
from dpm_torch.tasks.prediction import photo_batches
from dpm_torch.tasks.shape import crowds, difficult, given_boxes
from dpm_torch.viz.board import Board
from dpm_torch.viz.masks import draw_steps
from dpm_torch.viz.sheets import log_sheet
from dpm_torch.viz.tables import percent_table

FPPI = 0.02, 0.1, 0.3, 0.4  # false positives per image

_MASKED = 10  # detections of a class in a photo, for pixel-wise AP
_MASKED_AT_ONCE = 16  # boxes
_PICTURED = 12  # boxes of a class


@dataclass(frozen=True)
class BoxMasks:
    """A mask for each given box of some photos, and the (ours, the filled box's) IoUs of those with a true mask."""

    photos: list[Detections]
    overlaps: dict[str, list[tuple[float, float]]]

    def means(self) -> dict[str, list[float]]:
        """By class, and then the mean over the classes. Empty without true masks."""
        rows = {name: torch.tensor(self.overlaps[name]).mean(0).tolist() for name in sorted(self.overlaps)}
        return rows and rows | {"(mean)": torch.tensor(list(rows.values())).mean(0).tolist()}

    def metrics(self, name: str) -> dict[str, float]:
        columns = ({key: own[column] for key, own in self.means().items()} for column in (0, 1))
        return _named(name, next(columns)) | _named(f"{name}_box", next(columns))

    def table(self, photos: str) -> str:
        title = f"Mask IoU inside {sum(map(len, self.overlaps.values())):,} given boxes of the {photos} photos, in %"
        return f"{title}\n\n{percent_table(['class', 'shape model', 'filled box'], self.means())}"


@torch.no_grad()
def mask_given_boxes(
    model: ShapeModel, samples: Sequence[Sample], classes: Sequence[str], board: Board, tag: str
) -> BoxMasks:
    """Mask every box of `classes`. TensorBoard gets the steps from segments to mask, for each class's first boxes."""
    results = BoxMasks([], {})
    tiles: dict[str, list[Tensor]] = {name: [] for name in classes}
    for sample in progress(samples, "masks") if samples else ():
        try:
            _mask_photo(model, sample, classes, results, tiles)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            warnings.warn(f"{sample.path} ran out of memory, and is left out", Notice, stacklevel=1)
    for name, sheet in tiles.items():
        if sheet:
            board.log(partial(log_sheet, tag=f"masks/{name}/{tag}", tiles=sheet, step=0))
    return results


def _mask_photo(
    model: ShapeModel, sample: Sample, classes: Sequence[str], results: BoxMasks, tiles: dict[str, list[Tensor]]
) -> None:
    """Add a photo's masks to `results`, and their pictures to the `tiles` of the classes that lack some."""
    rows, boxes, labels = given_boxes(sample, classes)
    if not rows:
        return
    image = read_image(sample.path)
    truth = sample.masks() if sample.masks and not sample.model_labelled else None
    model_labels = torch.tensor([model.classes.index(name) for name in classes])[labels]
    segments, windows = model.segments_of(image), place_in_boxes(model.dpm, image, boxes, model_labels)
    codes: list[RunLengths] = []
    scores: list[Tensor] = []
    wrong = torch.zeros(len(rows), dtype=torch.bool)
    for start in range(0, len(rows), _MASKED_AT_ONCE):
        shapes = model.infer(image, segments, windows[start : start + _MASKED_AT_ONCE])
        masks = model.pixel_masks(image, shapes)
        codes += run_lengths(masks)
        scores.append(shapes.scores.cpu())
        for place, row in enumerate(rows[start : start + _MASKED_AT_ONCE]):
            instance = (sample.instances or ())[row]
            if truth is not None and not instance.difficult and (truth[row] == 1).any():
                both = torch.cat([masks.only(place).whole(), _filled(shapes.windows[place : place + 1], image)])
                ours, box = mask_iou(both, truth[row, None])[:, 0].tolist()
                results.overlaps.setdefault(instance.name, []).append((ours, box))
                wrong[start + place] = ours < MIN_OVERLAP
            if not instance.difficult and len(tiles[instance.name]) < 6 * _PICTURED:
                with side_product("a picture of a mask's steps"):
                    tiles[instance.name] += draw_steps(image, segments(), shapes, place, masks.only(place).whole()[0])
    found = {"boxes": boxes, "scores": torch.cat(scores), "labels": labels, "wrong": wrong}
    found["crowds"] = crowds(sample, rows)
    results.photos.append(Detections(sample.path, sample.file_name, (image.shape[1], image.shape[2]), found, codes))


@dataclass(frozen=True)
class ShapeResults:
    """Rankings of the test photos' detections, under the names of their metrics."""

    dataset: Dataset
    rankings: dict[str, dict[str, Ranking]]  # `ap`, `ap_dpm`, and with true masks `mask_ap`, `mask_ap_dpm`
    photos: Counter[str]  # that each of those covers

    def figures(self, name: str, fppi: float | None = None) -> dict[str, float]:
        """Each class's AP, or its detection rate at an FPPI; and then their mean."""
        own = {
            kind: ranking.average_precision() if fppi is None else ranking.detection_rate(fppi * self.photos[name])
            for kind, ranking in self.rankings[name].items()
        }
        return own | {"(mean)": mean_of_known(list(own.values()))}

    def metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name in self.rankings:
            metrics |= _named(name, self.figures(name))
            for fppi in FPPI:
                metrics |= _named(f"{name.replace('ap', 'rate')}_at_{fppi}", self.figures(name, fppi))
        return metrics

    def tables(self) -> str:
        parts = ["; ".join([f"{self.dataset.name}: {len(self.dataset.test):,} test photos", *self.dataset.notes])]
        header = ["class", "AP", "DPM's", *(own for fppi in FPPI for own in (f"{fppi} FPPI", "DPM's"))]
        titles = {
            "ap": "Boxes",
            "mask_ap": f"Pixel-wise, on {self.photos['mask_ap']:,} photos; the DPM's boxes are filled",
        }
        for name in (name for name in titles if name in self.rankings):
            columns = [self.figures(own, fppi) for fppi in (None, *FPPI) for own in (name, f"{name}_dpm")]
            parts += [f"{titles[name]}. Average precision (VOC 2007) and detection rates, in %"]
            parts += [percent_table(header, {kind: [column[kind] for column in columns] for kind in columns[0]})]
        return "\n\n".join(parts)

    def log(self, writer: SummaryWriter) -> None:
        """Each class's precision-recall curve, and its detection rate against false positives in 100 photos."""
        DetectionResults(self.dataset, self.rankings["ap"], {}).log(writer)
        for name, rankings in self.rankings.items():
            for kind, step in ((kind, step) for kind, own in rankings.items() if own.objects for step in range(151)):
                rate = rankings[kind].detection_rate(step / 100 * self.photos[name])
                writer.add_scalar(f"detection_rate/{kind}/{name.replace('ap', 'rate')}", rate, step)


@torch.no_grad()
def evaluate_shapes(model: ShapeModel, dataset: Dataset, classes: Sequence[str]) -> ShapeResults:
    """One search of each test photo serves the shape model and its DPM."""
    judges = {name: Judge(classes) for name in ("ap", "ap_dpm", "mask_ap", "mask_ap_dpm")}
    photos: Counter[str] = Counter()
    thresholds = model.dpm.thresholds.new_tensor([-math.inf if name in classes else math.inf for name in model.classes])
    for rows, images in photo_batches([sample.path for sample in dataset.test], "testing"):
        searched = model.dpm.candidates(images, thresholds, WINDOWS, benchmark=True)
        for sample, image, candidates in zip((dataset.test[row] for row in rows), images, searched, strict=True):
            segments, truth = model.segments_of(image), sample.masks and sample.masks()
            plain = windows = model.propose(image, segments, candidates)
            if model.grouping.method == "segment_windows":
                plain = Windows.of(model.dpm, suppress(candidates)).best_first()
            photos.update(list(judges)[: 2 if truth is None else 4])
            for suffix, found in ("", model.rescore(image, segments, windows)), ("_dpm", plain):
                for name in classes:
                    own = found[found.labels == model.classes.index(name)]
                    judges[f"ap{suffix}"].add_boxes(sample, name, own.scores, own.boxes)
                    if truth is not None:
                        own = own[:_MASKED]
                        masks = (
                            _filled(own, image)
                            if suffix
                            else model.pixel_masks(image, model.infer(image, segments, own)).whole()
                        )
                        judges[f"mask_ap{suffix}"].add(name, own.scores.cpu(), *_match(sample, name, own, masks, truth))
    return ShapeResults(dataset, {name: judges[name].rankings() for name in photos}, photos)


def _match(sample: Sample, name: str, windows: Windows, masks: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """The outcomes of a class's masks, and which objects are ignored. One without a true mask is, by its box."""
    rows, boxes, _ = given_boxes(sample, [name])
    blank = ~(truth[rows] == 1).flatten(1).any(1)
    is_crowd = crowds(sample, rows)
    by_box = overlap_with_truth(windows.boxes.cpu(), boxes, is_crowd)
    overlaps = torch.where(blank | is_crowd, by_box, mask_iou(masks, truth[rows]))
    ignored = blank | difficult(sample, rows)
    return match_overlaps(overlaps, ignored, is_crowd), ignored


def _filled(windows: Windows, image: Tensor) -> Tensor:
    masks = torch.zeros(len(windows), *image.shape[1:], dtype=torch.bool)
    for mask, span in zip(masks, windows.pixel_spans(), strict=True):
        mask[span] = True
    return masks


def _named(name: str, figures: dict[str, float]) -> dict[str, float]:
    return {name if key == "(mean)" else f"{name}/{key}": own for key, own in figures.items() if not math.isnan(own)}
