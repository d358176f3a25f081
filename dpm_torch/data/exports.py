"""Results as a file for each photo: PASCAL VOC's XML, YOLO's text, and PNG masks."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

import numpy as np
import yaml
from PIL import Image

from dpm_torch.data.writers import Detections, decoded
from dpm_torch.errors import require
from dpm_torch.files import write_atomically

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]")


def below(folder: Path, file_name: str) -> Path:
    """Where a photo's file goes. Whatever its name, that is within `folder`."""
    return folder.joinpath(*("_" if own in ("..", "/") else own for own in PurePosixPath(file_name).parts))


def _files(folder: Path, photos: Sequence[Detections], suffix: str) -> Iterator[tuple[Path, Detections]]:
    files: dict[Path, Detections] = {}
    for photo in photos:
        other = files.setdefault(path := below(folder, photo.file_name).with_suffix(suffix), photo)
        require(other is photo, f"{other.file_name} and {photo.file_name} would share {path}. Rename one of them.")
    return iter(files.items())


def write_voc(folder: Path, classes: Sequence[str], photos: Sequence[Detections]) -> None:
    """Corners are whole pixels from 1, the last included. Each object also has its `<score>`."""

    def add(parent: ElementTree.Element, **values: object) -> None:
        for tag, value in values.items():
            ElementTree.SubElement(parent, tag).text = _NOT_IN_XML.sub("\ufffd", str(value))

    for path, photo in _files(folder, photos, ".xml"):
        root = ElementTree.Element("annotation")
        add(root, filename=photo.path.name)
        add(ElementTree.SubElement(root, "source"), annotation="Model-labelled by dpm_torch")
        add(ElementTree.SubElement(root, "size"), width=photo.size[1], height=photo.size[0], depth=3)
        for box, score, label in photo.rows():
            own, (x1, y1, x2, y2) = ElementTree.SubElement(root, "object"), map(round, box)
            add(own, name=classes[label], pose="Unspecified", truncated=0, difficult=0, score=f"{score:.4f}")
            add(ElementTree.SubElement(own, "bndbox"), xmin=min(x1 + 1, x2), ymin=min(y1 + 1, y2), xmax=x2, ymax=y2)
        ElementTree.indent(root)
        write_atomically(path, ElementTree.tostring(root, "utf-8") + b"\n")


def write_yolo(folder: Path, classes: Sequence[str], photos: Sequence[Detections]) -> None:
    """Lines of `class x y width height`, in shares of the photo, and the names in `data.yaml`."""
    for path, photo in _files(folder, photos, ".txt"):
        (height, width), lines = photo.size, []
        for (x1, y1, x2, y2), _, label in photo.rows():
            values = (x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height
            lines.append(f"{label} {' '.join(f'{value:.6f}' for value in values)}\n")
        write_atomically(path, "".join(lines).encode())
    write_atomically(folder / "data.yaml", yaml.safe_dump({"names": dict(enumerate(classes))}).encode())


def write_png(folder: Path, classes: Sequence[str], photos: Sequence[Detections]) -> None:
    """A photo's n-th annotation has the value n, and the smaller mask lies on top. Above 254 objects it is 16-bit."""
    palette = [0, 0, 0, *(64 + number * step % 192 for number in range(1, 256) for step in (151, 83, 37))]
    for path, photo in _files(folder, photos, ".png"):
        numbers = np.zeros(photo.size, np.uint8 if len(photo.masks) < 255 else np.uint16)
        for number, mask in sorted(enumerate(photo.masks, 1), key=lambda own: -own[1]["area"]):
            numbers[decoded(mask) > 0] = number
        picture = Image.fromarray(numbers)
        if numbers.dtype == np.uint8:
            picture.putpalette(palette)
        picture.save(content := io.BytesIO(), "PNG")
        write_atomically(path, content.getvalue())


EXPORTS: dict[str, Callable[[Path, Sequence[str], Sequence[Detections]], None]] = {
    "voc": write_voc,
    "yolo": write_yolo,
    "png": write_png,
}
