"""Results as a file for each photo: PASCAL VOC's XML, YOLO's text, and PNG masks."""

import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from xml.etree import ElementTree

import numpy as np
import yaml
from PIL import Image

from dpm_torch.data.samples import MODEL_LABELLED
from dpm_torch.data.writers import Detections
from dpm_torch.errors import require_none

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]")
_PALETTE = [0, 0, 0, *(64 + number * step % 192 for number in range(1, 256) for step in (151, 83, 37))]


@dataclass(frozen=True)
class Export:
    """A format: the suffix and the content of each photo's file, and perhaps one file for all."""

    suffix: str
    content: Callable[[Sequence[str], Detections], bytes]
    description: tuple[str, Callable[[Sequence[str]], bytes]] | None = None

    def names(self, file_names: Iterable[str]) -> list[str]:
        """The files for some photos, and then the one for all. Photos that would share a file are refused."""
        owners: dict[str, str] = {}
        clashes = []
        for file_name in file_names:
            name = str(contained(file_name).with_suffix(self.suffix))
            if name in owners:
                clashes.append(f"{owners[name]} and {file_name} would share {name}")
            owners[name] = file_name
        require_none(clashes, "the export needs a name for each photo. Rename one of each pair:")
        return [*owners, self.description[0]] if self.description else list(owners)

    def files(self, classes: Sequence[str], photos: Sequence[Detections]) -> Iterator[tuple[str, bytes]]:
        """Each file's name and content."""
        names = self.names(photo.file_name for photo in photos)
        for name, photo in zip(names, photos, strict=False):
            yield name, self.content(classes, photo)
        if self.description:
            yield self.description[0], self.description[1](classes)


def contained(file_name: str) -> PurePosixPath:
    """A photo's name as a path that cannot lead out of a folder."""
    return PurePosixPath(*("_" if part in ("..", "/") else part for part in PurePosixPath(file_name).parts))


def _voc(classes: Sequence[str], photo: Detections) -> bytes:
    """Corners are whole pixels from 1, the last included. Each object also has its `<score>`."""

    def add(parent: ElementTree.Element, **values: object) -> None:
        for tag, value in values.items():
            ElementTree.SubElement(parent, tag).text = _NOT_IN_XML.sub("\ufffd", str(value))

    root = ElementTree.Element("annotation")
    add(root, filename=photo.path.name)
    add(ElementTree.SubElement(root, "source"), annotation=MODEL_LABELLED)
    add(ElementTree.SubElement(root, "size"), width=photo.size[1], height=photo.size[0], depth=3)
    for (box, score, label), is_crowd in zip(photo.rows(), photo.crowds(), strict=True):
        element = ElementTree.SubElement(root, "object")
        x1, y1, x2, y2 = map(round, box)
        add(
            element, name=classes[label], pose="Unspecified", truncated=0, difficult=int(is_crowd), score=f"{score:.4f}"
        )
        add(ElementTree.SubElement(element, "bndbox"), xmin=min(x1 + 1, x2), ymin=min(y1 + 1, y2), xmax=x2, ymax=y2)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8") + b"\n"


def _yolo(classes: Sequence[str], photo: Detections) -> bytes:
    """Lines of `class x y width height`, in shares of the photo. The format has no crowds."""
    (height, width), lines = photo.size, []
    for ((x1, y1, x2, y2), _, label), is_crowd in zip(photo.rows(), photo.crowds(), strict=True):
        if not is_crowd:
            values = (x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height
            lines.append(f"{label} {' '.join(f'{value:.6f}' for value in values)}\n")
    return "".join(lines).encode()


def _yolo_description(classes: Sequence[str]) -> bytes:
    return yaml.safe_dump({"description": MODEL_LABELLED, "names": dict(enumerate(classes))}).encode()


def _png(classes: Sequence[str], photo: Detections) -> bytes:
    """A photo's n-th annotation has the value n, and the smaller mask lies on top. Above 254 objects it is 16-bit."""
    numbers = np.zeros(photo.size, np.uint8 if len(photo.masks) < 255 else np.uint16, order="F")  # as the masks are
    for number, mask in sorted(enumerate(photo.masks, 1), key=lambda numbered: -numbered[1].area):
        np.copyto(numbers, number, where=mask.pixels())
    picture = Image.fromarray(numbers.T).transpose(Image.Transpose.TRANSPOSE)
    if numbers.dtype == np.uint8:
        picture.putpalette(_PALETTE)
    picture.save(content := io.BytesIO(), "PNG")
    return content.getvalue()


EXPORTS = {
    "voc": Export(".xml", _voc),
    "yolo": Export(".txt", _yolo, ("data.yaml", _yolo_description)),
    "png": Export(".png", _png),
}
