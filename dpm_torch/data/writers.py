"""Results, in the formats that other tools read."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_masks
from torch import Tensor

from dpm_torch.data.samples import MODEL_LABELLED
from dpm_torch.ops.masks import CroppedMasks


class Detections(NamedTuple):
    """What a detector found in one photo."""

    path: Path
    file_name: str
    size: tuple[int, int]  # (height, width)
    found: dict[str, Tensor]
    masks: Sequence["RunLengths"] = ()
    preview: bytes | None = None  # a small JPEG to draw on, where decoding the photo again would be slow

    def rows(self) -> Iterator[tuple[list[float], float, int]]:
        """Each one's box, score and label."""
        return zip(*(self.found[name].tolist() for name in ("boxes", "scores", "labels")), strict=True)

    def crowds(self) -> list[bool]:
        """Which are given regions of many objects."""
        return self.found["crowds"].tolist() if "crowds" in self.found else [False] * len(self.found["scores"])


class RunLengths(NamedTuple):
    """A mask as COCO has it: runs that go down the columns, and start with one of background."""

    size: tuple[int, int]
    counts: np.ndarray

    @property
    def area(self) -> int:
        return int(self.counts[1::2].sum())

    def as_coco(self) -> dict[str, Any]:
        """An annotation's `segmentation` and `area`."""
        code = coco_masks.frPyObjects({"counts": self.counts.tolist(), "size": list(self.size)}, *self.size)
        return {"segmentation": code | {"counts": code["counts"].decode()}, "area": self.area}

    def pixels(self, size: tuple[int, int] | None = None) -> np.ndarray:
        """The (H, W) bool mask, column by column in memory. At another `size` the whole is never made."""
        (height, width), (new_height, new_width) = self.size, size or self.size
        sampled_rows = (2 * np.arange(new_height) + 1) * height // (2 * new_height)
        sampled_columns = (2 * np.arange(new_width) + 1) * width // (2 * new_width)
        columns, rows = np.divmod(self.counts.cumsum(dtype=np.int64), height)  # where each run ends
        is_sampled = np.isin(columns, sampled_columns)
        ends = np.searchsorted(sampled_columns, columns) * new_height + np.searchsorted(sampled_rows, rows) * is_sampled
        values = np.arange(len(ends)) % 2 == 1
        return np.repeat(values, np.diff(ends, prepend=0)).reshape(new_width, new_height).T


def run_lengths(masks: CroppedMasks) -> list[RunLengths]:
    """Each mask's, from its crop alone."""
    (height, width), encoded = masks.size, []
    for (top, left), crop in zip(masks.corners, masks.crops, strict=True):
        changes = np.diff(crop.cpu().numpy(), axis=0, prepend=False, append=False)
        rows, columns = np.divmod(np.flatnonzero(changes), crop.shape[1])
        places, repeats = np.unique((columns + left) * height + rows + top, return_counts=True)
        starts = places[(repeats == 1) & (places < height * width)]  # a run may go on into the next column
        encoded.append(RunLengths((height, width), np.diff(starts, prepend=0, append=height * width).astype(np.int32)))
    return encoded


def as_json(content: Any) -> bytes:
    return json.dumps(content, indent=1, allow_nan=False).encode() + b"\n"


def predictions_file(rows: Iterable[tuple[str, str, float]]) -> bytes:
    """A CSV of `file_name,label,confidence`."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["file_name", "label", "confidence"])
    writer.writerows([_as_text(name), _as_text(label), f"{confidence:.6f}"] for name, label, confidence in rows)
    return text.getvalue().encode(errors="backslashreplace")


def coco_file(classes: Sequence[str], photos: Sequence[Detections]) -> bytes:
    """A COCO data set whose annotations have a `score`. All ids count from 1."""
    images = []
    annotations: list[dict[str, Any]] = []
    for image_id, photo in enumerate(photos, 1):
        (height, width), masks, crowds = photo.size, photo.masks, photo.crowds()
        images.append({"id": image_id, "file_name": photo.file_name, "height": height, "width": width})
        for row, ((x1, y1, x2, y2), score, label) in enumerate(photo.rows()):
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label + 1}
            box = [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)]
            extent = {"bbox": box, "area": round(box[2] * box[3], 2)}
            annotations.append(ids | extent | {"iscrowd": int(crowds[row]), "score": score})
            annotations[-1] |= masks[row].as_coco() if masks else {}
    categories = [{"id": label, "name": name} for label, name in enumerate(classes, 1)]
    info = {"description": MODEL_LABELLED}
    return as_json({"info": info, "images": images, "annotations": annotations, "categories": categories})


def _as_text(cell: str) -> str:
    """Put an apostrophe before what a spreadsheet would run as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
