"""Running a saved model on new photos."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from dpm_torch.data.images import read_image
from dpm_torch.data.writers import Detections, run_lengths, write_coco, write_predictions
from dpm_torch.errors import InputError
from dpm_torch.models.saving import Model
from dpm_torch.models.scene import SceneClassifier
from dpm_torch.progress import progress

_BATCH_PHOTOS = 64
_BATCH_BYTES = 100_000_000  # decoded
_BYTES_AHEAD = 10_000_000  # of files


def photo_batches(
    paths: Sequence[Path], description: str, failures: list[str] | None = None
) -> Iterator[tuple[list[int], list[Tensor]]]:
    """Decoded photos and their indices, a bounded number at a time.

    An unreadable photo raises, unless there is a list of `failures` to add its message to.
    """
    rows: list[int] = []
    images: list[Tensor] = []
    for row, reading in enumerate(progress(_read_ahead(paths), description, len(paths))):
        try:
            images.append(reading.result())
        except InputError as error:
            if failures is None:
                raise
            failures.append(str(error))
            continue
        rows.append(row)
        if len(images) == _BATCH_PHOTOS or sum(image.numel() for image in images) >= _BATCH_BYTES:
            yield rows, images
            rows, images = [], []
    if images:
        yield rows, images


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


def result_name(model: Model) -> str:
    """The file that `predict` writes."""
    return "predictions.csv" if isinstance(model, SceneClassifier) else "annotations.json"


@torch.no_grad()
def predict(
    model: Model, paths: Sequence[Path], root: Path, threshold: float | None, folder: Path
) -> tuple[list[Detections], list[str]]:
    """Label the readable photos, naming them by their path below `root`. Returns the results, and the failures.

    A scene model leaves a photo's label empty if its confidence is not above `threshold`.
    """
    is_scene = isinstance(model, SceneClassifier)
    photos: list[Detections] = []
    failures: list[str] = []
    for rows, images in photo_batches(paths, "predicting", failures):
        for row, image, found in zip(rows, images, model(images, None if is_scene else threshold), strict=True):
            kept = {name: found[name][: 1 if is_scene else None].cpu() for name in ("boxes", "scores", "labels")}
            size, masks = (image.shape[1], image.shape[2]), run_lengths(found["masks"]) if "masks" in found else []
            photos.append(Detections(paths[row].relative_to(root).as_posix(), size, kept, masks))
    if is_scene:
        best = ((name, model.classes[int(found["labels"])], float(found["scores"])) for name, _, found, _ in photos)
        sure = ((name, label if score > (threshold or 0) else "", score) for name, label, score in best)
        write_predictions(folder / result_name(model), sure)
    else:
        write_coco(folder / result_name(model), model.classes, photos)
    return photos, failures
