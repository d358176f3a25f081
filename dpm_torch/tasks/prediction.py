"""Running a saved model on new photos."""

import io
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from dpm_torch.data.exports import below
from dpm_torch.data.images import mark, read_image
from dpm_torch.data.writers import Detections, run_lengths, write_predictions
from dpm_torch.errors import InputError
from dpm_torch.files import write_atomically
from dpm_torch.models.saving import Model, detector_of
from dpm_torch.models.scene import SceneClassifier
from dpm_torch.models.shape import ShapeModel
from dpm_torch.progress import progress
from dpm_torch.tasks.output import Output
from dpm_torch.viz.detections import draw_detections
from dpm_torch.viz.report import Findings

_BATCH_PHOTOS = 64
_BATCH_BYTES = 100_000_000  # decoded
_BYTES_AHEAD = 10_000_000  # of files
_DRAWN, _DRAWN_SIDE = 30, 1600  # the most results on a drawn photo, and its pixels across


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
            is_full = len(images) == _BATCH_PHOTOS or sum(image.numel() for image in images) >= _BATCH_BYTES
            if images and (is_full or row == len(paths) - 1):
                yield rows, images
                bar.update(row + 1 - bar.n)
                rows, images = [], []


def _read_ahead(paths: Sequence[Path]) -> Iterator[Future[Tensor]]:
    """Other threads decode the next photos meanwhile, which keeps a GPU from waiting. Large files go one by one."""
    with ThreadPoolExecutor(max(torch.get_num_threads() // 2, 1)) as pool:
        ahead: deque[tuple[Future[Tensor], int]] = deque()
        for path in paths:
            ahead.append((pool.submit(read_image, path), path.stat().st_size if path.is_file() else 0))
            while len(ahead) > _BATCH_PHOTOS or sum(size for _, size in ahead) > _BYTES_AHEAD:
                yield ahead.popleft()[0]
        yield from (reading for reading, _ in ahead)


def require_known(wanted: Iterable[str], classes: Sequence[str]) -> None:
    """Refuse to score a model on classes that it lacks."""
    if unknown := sorted(set(wanted) - set(classes)):
        choice = f"Choose among its own with dataset.classes=[{','.join(classes)}]"
        raise InputError(f"the model has no class {', '.join(unknown)}. {choice}")


@torch.no_grad()
def predict(
    model: Model, paths: Sequence[Path], root: Path, threshold: float | None
) -> tuple[list[Detections], list[str]]:
    """Label the readable photos, naming them by their path below `root`. Returns the results, and the failures."""
    is_scene = isinstance(model, SceneClassifier)
    photos: list[Detections] = []
    failures: list[str] = []
    for rows, images in photo_batches(paths, "predicting", failures):
        # A shape model's masks each have their photo's size, so they are not kept for a whole batch.
        batches = ([image] for image in images) if isinstance(model, ShapeModel) else [images]
        results = (found for batch in batches for found in model(batch, None if is_scene else threshold))
        for row, image, found in zip(rows, images, results, strict=True):
            kept = {
                name: found[name][: 1 if is_scene else None].cpu() for name in ("boxes", "scores", "labels", "parts")
            }
            size, masks = (image.shape[1], image.shape[2]), run_lengths(found["masks"]) if "masks" in found else []
            photos.append(Detections(paths[row], paths[row].relative_to(root).as_posix(), size, kept, masks))
    return photos, failures


def write_predicted(
    model: Model, photos: Sequence[Detections], threshold: float | None, drawn: int, output: Output
) -> None:
    """The labels, the first `drawn` photos with their results, and the report.

    A scene model leaves a photo's label empty if its confidence is not above `threshold`.
    """
    if isinstance(model, SceneClassifier):
        best = ((own.file_name, model.classes[label], score) for own in photos for _, score, label in own.rows())
        sure = ((name, label if score > (threshold or 0) else "", score) for name, label, score in best)
        write_predictions(output.folder / "predictions.csv", sure)
        print(f"Saved {output.folder / 'predictions.csv'}, for {len(photos):,} photos")
    else:
        output.write_annotations(model.classes, photos)
    names = [photo.file_name + ".jpg" * (photo.path.suffix != ".jpg") for photo in photos[:drawn]]
    paths = [below(output.folder / "drawn", name) for name in names]
    if paths:
        mark(output.folder / "drawn")
    for path, photo in zip(paths, photos, strict=False):
        picture = draw_detections(photo, range(min(len(photo.found["scores"]), _DRAWN)), _DRAWN_SIDE, model.classes)
        picture.save(content := io.BytesIO(), "JPEG", quality=90)
        write_atomically(path, content.getvalue())
    if paths:
        print(f"Saved {paths[0]}" + f", and {len(paths) - 1:,} more" * (len(paths) > 1))
    output.findings = Findings("Results", model.classes, photos)
    output.write_report("Predictions", detector_of(model))
