"""A user's own boxes, as labelImg, CVAT and Roboflow save them: PASCAL VOC's XML, COCO's JSON or YOLO's text files."""

import json
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import torch
import yaml
from pycocotools import mask as coco_masks
from torch import Tensor

from dpm_torch.data.images import find_files, find_images, size_and_orientation, upright_size
from dpm_torch.data.lists import read_lines
from dpm_torch.data.samples import Box, Dataset, Instance, Sample, read_each
from dpm_torch.data.voc import read_annotation
from dpm_torch.errors import InputError, require, require_folder
from dpm_torch.ops.resampling import Size

_SPLITS = re.compile(r"(?:^|/|instances_)(train|test|val|valid|validation)\d*(?=$|/|\.json)")
_FLIPS = {5: [], 6: [2], 7: [1, 2], 8: [1]}  # after transposing, for each EXIF orientation
_OVERSHOOT = 0.1  # of the photo's side: a box that reaches further beyond it belongs to another photo or size


def read_voc(root: Path, annotations: Path | None = None) -> Dataset:
    """XML files anywhere below `annotations` or `root`, each named as its photo is. A photo without one is not used."""
    photos, folder, faults = _Photos(root), annotations or root, list[str]()

    def sample(path: Path) -> Sample:
        instances, stated = read_annotation(path)
        return _sample(root, photos.beside(root / path.relative_to(folder)), instances, stated)

    samples = read_each(find_files(folder, {".xml"}), sample, faults)
    require(samples or faults, f"there are no .xml annotations in {folder}")
    lists = [path for split in ("test", "val") for path in root.glob(f"ImageSets/Main/{split}.txt")]
    held = {Path(line).name for line in read_lines(lists[0])} if lists else set()
    return _split("voc", samples, ["test" if own.path.stem in held else _folder(own) for own in samples], faults)


def read_coco(root: Path, annotations: Path | None = None) -> Dataset:
    """The COCO files below `root`, or else the given one. Crowd regions count as `difficult`."""
    photos, samples, places, faults = _Photos(root), [], [], list[str]()
    for path in [annotations] if annotations else find_files(root, {".json"}):
        try:
            content = json.loads(path.read_bytes())
            if not annotations and not (isinstance(content, dict) and {"images", "annotations"} <= set(content)):
                continue
            names = {str(category["id"]): str(category["name"]) for category in content["categories"]}
            objects = defaultdict(list)
            for own in content["annotations"]:
                objects[str(own["image_id"])].append(own)
            entries = {image["file_name"]: (image, objects.pop(str(image["id"]), [])) for image in content["images"]}
            require(len(entries) == len(content["images"]), "a file_name occurs twice")
            require(not objects, f"it has boxes for the image ids {list(objects)[:5]}, which it does not list")
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"cannot read {path} as a COCO data set: {type(error).__name__}: {error}") from error
        found = read_each(entries, partial(_coco_sample, photos, path, names, entries), faults)
        samples += found
        place = "" if annotations else path.relative_to(root).as_posix()
        places += [f"{place}/{_folder(own)}" for own in found]
    require(samples or faults, f"there is no COCO file with photos in {annotations or root}")
    twice = f"the COCO files in {root} list some photo twice. Choose one file with dataset.annotations="
    require(len({own.path for own in samples}) == len(samples), twice)
    return _split("coco", samples, places, faults)


def read_yolo(root: Path, annotations: Path | None = None) -> Dataset:
    """Each photo below `root`, with a .txt file of its name beside it or in `labels/`. Without one it is a negative.

    With `annotations`, those files and the names lie in the same places below that folder.
    """
    photos, folder, faults = _Photos(root), annotations or root, list[str]()
    names = _yolo_names(folder)

    def sample(photo: Path) -> Sample:
        folders = photo.relative_to(root).parent.parts
        places = (
            folder.joinpath(*folders),
            folder.joinpath(*("labels" if own.lower() == "images" else own for own in folders)),
        )
        files = [path for path in (place / f"{photo.stem}.txt" for place in places) if path.is_file()]
        (height, width), instances = upright_size(photo), []
        for line in filter(None, read_lines(files[0]) if files else []):
            label, *values = map(float, line.split())
            require(label in names, f"the class {label:g} has no name")
            if len(values) >= 6 and len(values) % 2 == 0:  # a polygon
                box = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
            else:
                require(len(values) in (4, 5), f"'{line}' is not 'class x y width height'")
                x, y, w, h = values[:4]
                box = x - w / 2, y - h / 2, x + w / 2, y + h / 2
            instances.append(
                Instance(names[int(label)], (box[0] * width, box[1] * height, box[2] * width, box[3] * height))
            )
        return _sample(root, photo, instances, (height, width))

    samples = read_each(photos.paths, sample, faults)
    return _split("yolo", samples, list(map(_folder, samples)), faults)


class _Photos:
    """Finds the photo that an annotation means, since the paths written in annotations are often stale."""

    def __init__(self, root: Path) -> None:
        require_folder(root)
        self.root, self.paths = (
            root,
            [path for path in find_images(root) if not path.parent.name.startswith("Segmentation")],
        )
        self.folders = {path.parent for path in self.paths}
        self.by_stem: dict[str, list[Path]] = defaultdict(list)
        for path in self.paths:
            self.by_stem[_composed(path.stem)].append(path)

    def beside(self, annotation: Path, name: str | None = None) -> Path:
        """Of the photos called `name`, or else called as the annotation is, the one whose folders agree most."""
        written = PureWindowsPath(name or annotation.name)  # which takes both kinds of slash
        if name and (exact := self.root / written.as_posix()) in self.by_stem[_composed(written.stem)]:
            return exact
        named = self.by_stem[_composed(written.stem)]
        # A lost photo's namesake in another folder must not get its boxes.
        if name and len(written.parts) > 1 and (folder := self.root / written.parent.as_posix()) in self.folders:
            named = [path for path in named if path.parent == folder]
        elif not name:
            named = [
                path for path in named if path.parent == annotation.parent or not path.with_suffix(".xml").exists()
            ]
        named = [path for path in named if _composed(path.name) == _composed(written.name)] or named
        require(named, "there is no photo of that name")
        words = {*annotation.parent.parts, *_SPLITS.findall(annotation.stem.lower())}

        def rank(path: Path) -> tuple[bool, bool, int]:
            shared = words & {*path.parent.parts, *_SPLITS.findall(path.parent.name.lower())}
            return (
                path.parts[-len(written.parts) : -1] == written.parts[:-1],
                path.parent == annotation.parent,
                len(shared),
            )

        ranks = list(map(rank, named))
        best = [path for path, own in zip(named, ranks, strict=True) if own == max(ranks)]
        require(len(best) == 1, f"it could mean {best[0]} or {best[-1]}")
        return best[0]


def _composed(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def _sample(root: Path, photo: Path, instances: Sequence[Instance], stated: Size | None) -> Sample:
    (height, width), turn = _size_and_turn(photo, stated)
    if instances and stated is not None and min(stated) > 0 and stated != (height, width) and turn == 1:
        actual = f"{photo} has {width} x {height} when upright"
        raise InputError(f"its boxes are for {stated[1]} x {stated[0]} pixels, but {actual}")

    def clipped(box: Box) -> Box:
        x1, y1, x2, y2 = box if turn == 1 else (box[1], box[0], box[3], box[2])
        require(x1 <= x2 and y1 <= y2 and math.isfinite(sum(box)), f"the box {list(box)} is inverted or not finite")
        x1, x2 = (width - x2, width - x1) if turn in (6, 7) else (x1, x2)
        y1, y2 = (height - y2, height - y1) if turn in (7, 8) else (y1, y2)
        beyond = max(-x1 / width, -y1 / height, x2 / width - 1, y2 / height - 1)
        inside = beyond <= _OVERSHOOT and x1 < width and y1 < height
        require(inside, f"the box {list(box)} lies beyond the photo's {width} x {height} pixels")
        return max(x1, 0), max(y1, 0), min(max(x2, x1 + 1, 1), width), min(max(y2, y1 + 1, 1), height)

    return Sample.with_boxes(
        photo, photo.relative_to(root).as_posix(), [replace(i, box=clipped(i.box)) for i in instances]
    )


def _size_and_turn(photo: Path, stated: Size | None) -> tuple[Size, int]:
    """The upright size, and the EXIF orientation that an annotation needs: 1, unless it states the size on its side."""
    size, orientation = size_and_orientation(photo)
    return size, orientation if stated != size and stated == size[::-1] else 1


def _coco_sample(photos: _Photos, path: Path, names: dict[Any, str], entries: dict[str, Any], name: str) -> Sample:
    (image, objects), instances = entries[name], []
    for own in objects:
        (x, y, w, h), score = map(float, own["bbox"]), None if own.get("score") is None else float(own["score"])
        crowd = own.get("iscrowd") not in (None, 0, "0")
        instances.append(Instance(names[str(own["category_id"])], (x, y, x + w, y + h), difficult=crowd, score=score))
    stated = round(float(image.get("height") or 0)), round(float(image.get("width") or 0))
    sample = _sample(photos.root, photos.beside(path, name), instances, stated)
    outlines = [own.get("segmentation") for own in objects]
    return replace(sample, masks=partial(_coco_masks, sample.path, outlines, stated)) if any(outlines) else sample


def _coco_masks(photo: Path, outlines: Sequence[Any], stated: Size) -> Tensor:
    size, turn = _size_and_turn(photo, stated)
    height, width = size if turn == 1 else stated
    masks = np.zeros((len(outlines), height, width), np.int8)
    for mask, own in zip(masks, outlines, strict=True):
        try:
            if isinstance(own, dict):
                mask[:] = coco_masks.decode(
                    coco_masks.frPyObjects(own, height, width) if isinstance(own["counts"], list) else own
                )
            elif polygons := [polygon for polygon in own or () if len(polygon) >= 6]:
                mask[:] = coco_masks.decode(coco_masks.merge(coco_masks.frPyObjects(polygons, height, width)))
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"a segmentation of {photo} cannot be read: {error}") from error
    return torch.from_numpy(masks) if turn == 1 else torch.from_numpy(masks).mT.flip(_FLIPS[turn])


def _yolo_names(root: Path) -> dict[int, str]:
    def lists() -> Iterator[Any]:
        for path in find_files(root, {".yaml", ".yml"}):
            try:
                content = yaml.load(path.read_bytes(), yaml.BaseLoader)  # all text, so that a class can be "no"
            except yaml.YAMLError as error:
                raise InputError(f"cannot read {path}: {error}") from error
            if isinstance(content, dict) and isinstance(content.get("names"), list | dict):
                yield content["names"]
        for path in find_files(root, {".names", ".txt", ".labels"}):
            if path.suffix != ".txt" or path.name == "classes.txt":
                yield read_lines(path)

    found = [
        {int(k): str(name) for k, name in (own.items() if isinstance(own, dict) else enumerate(own)) if name != ""}
        for own in lists()
    ]
    require(found, f"{root} needs the classes' names, in data.yaml, classes.txt or obj.names")
    require(all(own == found[0] for own in found), f"the lists of class names in {root} disagree")
    return found[0]


def _folder(sample: Sample) -> str:
    return sample.file_name.rpartition("/")[0]


def _split(name: str, samples: list[Sample], places: list[str], faults: list[str]) -> Dataset:
    """Photos whose folder or COCO file is named test are the test set; without any, val is. The others train."""
    words = [set(_SPLITS.findall(place.lower())) for place in places]
    wanted = {"test"} if any("test" in own for own in words) else {"val", "valid", "validation"}
    train, test = (
        [s for s, own in zip(samples, words, strict=True) if bool(own & wanted) == side] for side in (False, True)
    )
    return Dataset(name, train or test, test if train else [], faults=tuple(faults))
