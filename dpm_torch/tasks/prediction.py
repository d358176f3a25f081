"""Running a saved model on new photos."""

import io
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from dpm_torch.data.exports import contained
from dpm_torch.data.images import read_reduced, stated_size
from dpm_torch.data.writers import Detections, run_lengths
from dpm_torch.errors import InputError, is_out_of_memory, side_product
from dpm_torch.models.found import MaskedFound
from dpm_torch.models.saving import Model, detector_of
from dpm_torch.models.scene import SceneClassifier
from dpm_torch.models.shape import ShapeModel
from dpm_torch.ops.boxes import clip_boxes
from dpm_torch.ops.cropping import is_blank
from dpm_torch.ops.resampling import Size
from dpm_torch.progress import progress
from dpm_torch.tasks.output import DRAWN, Output
from dpm_torch.viz.detections import draw_detections, preview
from dpm_torch.viz.report import THUMBNAIL_SIDE, Findings

_BATCH_PHOTOS = 64
_BATCH_PIXELS = 30_000_000
_PIXELS_AHEAD = 20_000_000
_OVERSAMPLING = 1.5  # a JPEG is decoded at no less than this many times the size that is searched
_PREVIEWED_PIXELS = 4_000_000  # a larger photo is too slow to decode again for its pictures
_DRAWN_RESULTS, _DRAWN_SIDE = 30, 1600  # the most results on a drawn photo, and its pixels across


class _Photo(NamedTuple):
    """A decoded photo."""

    row: int  # among those that were asked for
    image: Tensor
    size: Size  # its own, which the image may be a reduced copy of


def photo_batches(paths: Sequence[Path], description: str) -> Iterator[tuple[list[int], list[Tensor]]]:
    """Decoded photos and their indices, a bounded number at a time."""
    for batch in _batches(paths, description, max):
        yield [photo.row for photo in batch], [photo.image for photo in batch]


def _batches(
    paths: Sequence[Path], description: str, needed_side: Callable[[Size], int], failures: list[str] | None = None
) -> Iterator[list[_Photo]]:
    """An unreadable photo raises, unless there is a list of `failures` to add its message to."""
    batch: list[_Photo] = []
    with progress(None, description, len(paths)) as bar:
        for row, reading in enumerate(_read_ahead(paths, needed_side)):
            try:
                batch.append(_Photo(row, *reading.result()))
            except InputError as error:
                if failures is None:
                    raise
                failures.append(str(error))
            is_full = len(batch) == _BATCH_PHOTOS or sum(photo.image[0].numel() for photo in batch) >= _BATCH_PIXELS
            if batch and (is_full or row == len(paths) - 1):
                yield batch
                bar.update(row + 1 - bar.n)
                batch = []


def _read_ahead(paths: Sequence[Path], needed_side: Callable[[Size], int]) -> Iterator[Future[tuple[Tensor, Size]]]:
    """Other threads decode the next photos meanwhile, which keeps a GPU from waiting. Large ones go one by one."""
    with ThreadPoolExecutor(max(torch.get_num_threads() // 2, 1)) as pool:
        ahead: deque[tuple[Future[tuple[Tensor, Size]], int]] = deque()
        for path in paths:
            ahead.append((pool.submit(read_reduced, path, needed_side), math.prod(stated_size(path))))
            while len(ahead) > _BATCH_PHOTOS or sum(pixels for _, pixels in ahead) > _PIXELS_AHEAD:
                yield ahead.popleft()[0]
        yield from (reading for reading, _ in ahead)


def require_known(wanted: Iterable[str], classes: Sequence[str]) -> None:
    """Refuse to score a model on classes that it lacks."""
    if unknown := sorted(set(wanted) - set(classes)):
        choice = f"Choose among its own with dataset.classes=[{','.join(classes)}]"
        raise InputError(f"the model has no class {', '.join(unknown)}. {choice}")


@torch.no_grad()
def predict(
    model: Model, photos: Mapping[Path, str], threshold: float | None, drawn: int
) -> tuple[list[Detections], list[str]]:
    """Label some photos, given with their names. The first `drawn` will be drawn.

    Returns the results, and a message for each photo that could not be read or ran out of memory.
    """
    paths = list(photos)
    results: list[Detections] = []
    failures: list[str] = []

    def needed_side(size: Size) -> int:
        searched = detector_of(model).search_layout().source_size(size)
        return max(math.ceil(_OVERSAMPLING * max(searched)), _DRAWN_SIDE)

    def labelled(batch: Sequence[_Photo]) -> list[Detections]:
        answers = model([photo.image for photo in batch], None if isinstance(model, SceneClassifier) else threshold)
        side = _DRAWN_SIDE if len(results) < drawn else THUMBNAIL_SIDE
        return [
            _detections(model, paths[photo.row], photos[paths[photo.row]], photo, found, side)
            for photo, found in zip(batch, answers, strict=True)
        ]

    for batch in _batches(paths, "predicting", needed_side, failures):
        singles = [[photo] for photo in batch]
        pending = deque(singles if isinstance(model, ShapeModel) else [batch])  # masks are not kept for a whole batch
        while pending:
            together = pending.popleft()
            try:
                results += labelled(together)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                if len(together) > 1:
                    pending += singles
                else:
                    failures.append(f"{paths[together[0].row]} ran out of memory. A smaller resolution= needs less.")
    return results, failures


def _detections(
    model: Model, path: Path, file_name: str, photo: _Photo, found: Mapping[str, Tensor], preview_side: int
) -> Detections:
    """What is kept of a model's answer, in the photo's own pixels: a scene's label, or the boxes that hold anything."""
    _, image, (height, width) = photo
    if isinstance(model, SceneClassifier):
        rows = [0]
    else:
        rows = [row for row, box in enumerate(found["boxes"].tolist()) if not is_blank(image, box)]
    kept = {name: found[name].cpu()[rows] for name in ("boxes", "scores", "labels", "parts")}
    scales = torch.tensor([width / image.shape[2], height / image.shape[1]] * 2)
    kept["boxes"] = clip_boxes(kept["boxes"] * scales, torch.tensor(photo.size))
    kept["parts"] *= scales
    masks = []
    if isinstance(found, MaskedFound):
        masks = [run_lengths(found.cropped_masks.only(row).enlarged(photo.size))[0] for row in rows]
    small = preview(image, preview_side) if height * width > _PREVIEWED_PIXELS else None
    return Detections(path, file_name, photo.size, kept, masks, small)


def drawn_name(file_name: str) -> str:
    """Where a photo is saved with its results drawn."""
    return f"{DRAWN}/{contained(file_name)}" + ".jpg" * (not file_name.endswith(".jpg"))


def write_predicted(
    model: Model, photos: Sequence[Detections], threshold: float | None, drawn: int, output: Output
) -> None:
    """The labels, the first `drawn` photos with their results, and the report.

    A scene model leaves a photo's label empty if its confidence is not above `threshold`.
    """
    if isinstance(model, SceneClassifier):
        best = ((photo.file_name, model.classes[label], score) for photo in photos for _, score, label in photo.rows())
        output.write_predictions(
            (name, label if score > (threshold or 0) else "", score) for name, label, score in best
        )
    else:
        output.write_annotations(model.classes, photos)
    paths = []
    for photo in photos[:drawn]:
        with side_product(drawn_name(photo.file_name)):
            rows = range(min(len(photo.found["scores"]), _DRAWN_RESULTS))
            draw_detections(photo, rows, _DRAWN_SIDE, model.classes).save(content := io.BytesIO(), "JPEG", quality=90)
            paths.append(output.folder.write(drawn_name(photo.file_name), content.getvalue(), durable=False))
    if paths:
        print(f"Saved {paths[0]}" + f", and {len(paths) - 1:,} more" * (len(paths) > 1))
    output.findings = Findings("Results", model.classes, photos)
    output.finish("Predictions", detector_of(model))
