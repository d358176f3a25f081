"""Running a saved model on new photos."""

import io
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from dpm_torch.data.exports import contained
from dpm_torch.data.images import read_image, stated_size
from dpm_torch.data.writers import Detections, run_lengths
from dpm_torch.errors import InputError, is_out_of_memory, side_product
from dpm_torch.models.found import MaskedFound
from dpm_torch.models.saving import Model, detector_of
from dpm_torch.models.scene import SceneClassifier
from dpm_torch.models.shape import ShapeModel
from dpm_torch.ops.cropping import is_blank
from dpm_torch.progress import progress
from dpm_torch.tasks.output import DRAWN, Output
from dpm_torch.viz.detections import draw_detections, preview
from dpm_torch.viz.report import THUMBNAIL_SIDE, Findings

_BATCH_PHOTOS = 64
_BATCH_PIXELS = 30_000_000
_PIXELS_AHEAD = 20_000_000
_PREVIEWED_PIXELS = 4_000_000  # a larger photo is too slow to decode again for its pictures
_DRAWN_RESULTS, _DRAWN_SIDE = 30, 1600  # the most results on a drawn photo, and its pixels across


def photo_batches(
    paths: Sequence[Path], description: str, failures: list[str] | None = None
) -> Iterator[tuple[list[int], list[Tensor]]]:
    """Decoded photos and their indices, a bounded number at a time.

    An unreadable photo raises, unless there is a list of `failures` to add its message to.
    """
    rows: list[int] = []
    images: list[Tensor] = []
    with progress(None, description, len(paths)) as bar:
        for row, reading in enumerate(_read_ahead(paths)):
            try:
                images.append(reading.result())
                rows.append(row)
            except InputError as error:
                if failures is None:
                    raise
                failures.append(str(error))
            is_full = len(images) == _BATCH_PHOTOS or sum(image[0].numel() for image in images) >= _BATCH_PIXELS
            if images and (is_full or row == len(paths) - 1):
                yield rows, images
                bar.update(row + 1 - bar.n)
                rows, images = [], []


def _read_ahead(paths: Sequence[Path]) -> Iterator[Future[Tensor]]:
    """Other threads decode the next photos meanwhile, which keeps a GPU from waiting. Large ones go one by one."""
    with ThreadPoolExecutor(max(torch.get_num_threads() // 2, 1)) as pool:
        ahead: deque[tuple[Future[Tensor], int]] = deque()
        for path in paths:
            ahead.append((pool.submit(read_image, path), math.prod(stated_size(path))))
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

    def labelled(rows: Sequence[int], images: Sequence[Tensor]) -> list[Detections]:
        side = _DRAWN_SIDE if len(results) < drawn else THUMBNAIL_SIDE
        answers = model(images, None if isinstance(model, SceneClassifier) else threshold)
        return [
            _detections(model, paths[row], photos[paths[row]], image, found, side)
            for row, image, found in zip(rows, images, answers, strict=True)
        ]

    for rows, images in photo_batches(paths, "predicting", failures):
        singles = [([row], [image]) for row, image in zip(rows, images, strict=True)]
        # A shape model's masks are not kept for a whole batch.
        pending = deque(singles if isinstance(model, ShapeModel) else [(rows, images)])
        while pending:
            batch = pending.popleft()
            try:
                results += labelled(*batch)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                if len(batch[0]) > 1:
                    pending += singles
                else:
                    failures.append(f"{paths[batch[0][0]]} ran out of memory. A smaller resolution= needs less.")
    return results, failures


def _detections(
    model: Model, path: Path, file_name: str, image: Tensor, found: Mapping[str, Tensor], preview_side: int
) -> Detections:
    """What is kept of a model's answer: a scene's best label, or the boxes that hold anything."""
    if isinstance(model, SceneClassifier):
        rows = [0]
    else:
        rows = [row for row, box in enumerate(found["boxes"].tolist()) if not is_blank(image, box)]
    kept = {name: found[name].cpu()[rows] for name in ("boxes", "scores", "labels", "parts")}
    masks = run_lengths(found.cropped_masks) if isinstance(found, MaskedFound) else []
    small = preview(image, preview_side) if image[0].numel() > _PREVIEWED_PIXELS else None
    size = image.shape[1], image.shape[2]
    return Detections(path, file_name, size, kept, [masks[row] for row in rows if masks], small)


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
