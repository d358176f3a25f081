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

from dpm_torch.files import write_atomically


class Detections(NamedTuple):
    """What a detector found in one photo."""

    path: Path
    file_name: str
    size: tuple[int, int]  # (height, width)
    found: dict[str, Tensor]
    masks: Sequence[dict[str, Any]] = ()  # from `run_lengths`

    def rows(self) -> Iterator[tuple[list[float], float, int]]:
        """Each one's box, score and label."""
        return zip(*(self.found[name].tolist() for name in ("boxes", "scores", "labels")), strict=True)


def run_lengths(masks: Tensor) -> list[dict[str, Any]]:
    """The COCO `segmentation` and `area` of each of (N, H, W) bool masks."""
    codes = [coco_masks.encode(np.asfortranarray(mask, np.uint8)) for mask in masks.cpu().numpy()]
    return [
        {"segmentation": own | {"counts": own["counts"].decode()}, "area": int(coco_masks.area(own))} for own in codes
    ]


def decoded(mask: dict[str, Any]) -> np.ndarray:
    """One of `run_lengths` as (H, W) uint8."""
    return coco_masks.decode(mask["segmentation"])


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")


def write_predictions(path: Path, rows: Iterable[tuple[str, str, float]]) -> None:
    """A CSV of `file_name,label,confidence`."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["file_name", "label", "confidence"])
    writer.writerows([_as_text(name), _as_text(label), f"{confidence:.6f}"] for name, label, confidence in rows)
    write_atomically(path, text.getvalue().encode(errors="backslashreplace"))


def write_coco(path: Path, classes: Sequence[str], photos: Sequence[Detections]) -> None:
    """A COCO data set whose annotations have a `score`. All ids count from 1."""
    images = []
    annotations: list[dict[str, Any]] = []
    for image_id, photo in enumerate(photos, 1):
        _, file_name, (height, width), _, masks = photo
        images.append({"id": image_id, "file_name": file_name, "height": height, "width": width})
        for row, ((x1, y1, x2, y2), score, label) in enumerate(photo.rows()):
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label + 1}
            box = [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)]
            annotations.append(ids | {"bbox": box, "area": round(box[2] * box[3], 2), "iscrowd": 0, "score": score})
            annotations[-1] |= masks[row] if masks else {}
    categories = [{"id": label, "name": name} for label, name in enumerate(classes, 1)]
    info = {"description": "Model-labelled by dpm_torch"}
    write_json(path, {"info": info, "images": images, "annotations": annotations, "categories": categories})


def _as_text(cell: str) -> str:
    """Put an apostrophe before what a spreadsheet would run as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
