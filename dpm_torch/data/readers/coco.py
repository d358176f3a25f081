"""A user's own boxes as COCO's JSON, as its authors, CVAT, Label Studio and Roboflow save them."""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pycocotools import mask as coco_masks
from torch import Tensor

from dpm_torch.data.readers.box_sets import Annotation, BoxSet
from dpm_torch.data.readers.names import VAL, Folders, place, plain_split, splits_among
from dpm_torch.data.readers.settings import DatasetSettings
from dpm_torch.data.samples import MODEL_LABELLED, Box, Dataset, Instance, read_each
from dpm_torch.errors import InputError, require
from dpm_torch.ops.resampling import Size

Entry = dict[str, Any]


@dataclass(frozen=True)
class _CocoFile:
    path: Path
    folders: Folders
    images: dict[str, Entry]  # by file name
    objects: dict[str, list[Entry]]  # likewise
    class_names: dict[str, str]  # by id
    model_labelled: bool

    @property
    def entries(self) -> list[Entry]:
        return [entry for entries in self.objects.values() for entry in entries]

    @property
    def is_companion(self) -> bool:
        """Whether it is one of those that COCO has beside its instances, for the same photos."""
        is_named_so = self.path.name.startswith(("stuff_", "person_keypoints_"))
        return is_named_so or any(entry.get("keypoints") for entry in self.entries)


def read_coco(settings: DatasetSettings) -> Dataset:
    """The COCO files below the root, or else the given file or folder."""
    given = settings.annotations_path
    box_set = BoxSet(settings, given if given and given.is_dir() else None)
    files = [_read_given_file(box_set, given)] if given and given.is_file() else _find_files(box_set)
    require(files, f"there is no COCO file with photos in {box_set.annotation_files.root}")
    splits = _splits_of(files)

    annotations: list[Annotation] = []
    unsplit_sources: dict[Path, Path] = {}
    for file in files:
        box_set.use(file.path)
        found = _read_annotations(box_set, file)
        annotations += found
        if file.path.stem in splits:
            box_set.stated.members[splits[file.path.stem]].update(annotation.photo for annotation in found)
            continue
        for annotation in found:
            other = unsplit_sources.setdefault(annotation.photo, file.path)
            twice = f"{other} and {file.path} both list {annotation.photo}. Choose one with dataset.annotations="
            require(other.parent != file.path.parent or other == file.path, twice)
    return box_set.dataset(annotations)


def _splits_of(files: Sequence[_CocoFile]) -> dict[str, str]:
    """The split of each file name that has one. `test` needs no `train` beside it, but `valid` may be a subject."""
    stems = {file.path.stem for file in files}
    classes = {name for file in files for name in file.class_names.values()}
    plain = {stem: split for stem in stems - classes if (split := plain_split(stem))}
    others_have_subjects = any(place((stem,)) for stem in stems - set(plain))
    lone = {stem: split for stem, split in plain.items() if split != VAL or not others_have_subjects}
    return (lone if len(stems) > 1 else {}) | splits_among(stems)


def _read_given_file(box_set: BoxSet, path: Path) -> _CocoFile:
    is_inside = path.is_relative_to(box_set.listing.root)
    file = _parse(path, box_set.listing.folders(path) if is_inside else ())
    if file is None:
        raise InputError(f"{path} is no COCO data set with boxes: that has images, annotations and categories")
    return file


def _find_files(box_set: BoxSet) -> list[_CocoFile]:
    """The files that have boxes. One that a job wrote counts only where there is no other."""
    listing = box_set.annotation_files
    for paths in listing.with_suffix({".json"}), [path for path in listing.job_files if path.suffix == ".json"]:
        parsed = {path: _parse(path, listing.folders(path)) for path in paths}
        listing.pass_over((path for path, file in parsed.items() if file is None), "JSON files without COCO's boxes")
        if files := list(filter(None, parsed.values())):
            break
    covered = {name for file in files if not file.is_companion for name in file.images}
    repeats = [file.path for file in files if file.is_companion and covered.issuperset(file.images)]
    listing.pass_over(repeats, "keypoints or stuff, of photos whose objects are in another file")
    return [file for file in files if file.path not in repeats]


def _parse(path: Path, folders: Folders) -> _CocoFile | None:
    """None for JSON of another kind: captions, panoptic segments, or a tool's own notes."""
    try:
        text = path.read_bytes()
        content = json.loads(text) if text.strip() else None
        if not isinstance(content, dict) or not {"images", "annotations"} <= set(content):
            return None
        entries = content["annotations"]
        if entries and all("caption" in entry or "segments_info" in entry for entry in entries if "bbox" not in entry):
            entries = [entry for entry in entries if "bbox" in entry]
            if not entries:
                return None
        for key in "id", "file_name":
            repeated = [value for value, n in Counter(str(image[key]) for image in content["images"]).items() if n > 1]
            require(not repeated, f"the images' {key} {repeated[:5]} occurs twice")
        file_names = {str(image["id"]): str(image["file_name"]) for image in content["images"]}
        unlisted = sorted({str(entry["image_id"]) for entry in entries} - set(file_names))
        require(not unlisted, f"it has boxes for the image ids {unlisted[:5]}, which it does not list")
        objects = defaultdict(list)
        for entry in entries:
            objects[file_names[str(entry["image_id"])]].append(entry)
        images = {str(image["file_name"]): image for image in content["images"]}
        named = [category for category in content["categories"] if category["name"] not in (None, "")]
        class_names = {str(category["id"]): str(category["name"]).strip() for category in named}
        model_labelled = MODEL_LABELLED in str(content.get("info")) or any(map(_has_score, entries))
        return _CocoFile(path, folders, images, objects, class_names, model_labelled)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"cannot read {path} as a COCO data set: {type(error).__name__}: {error}") from error


def _read_annotations(box_set: BoxSet, file: _CocoFile) -> list[Annotation]:
    entries = file.entries
    # CVAT marks each object that was painted with a brush as a crowd, since COCO has run lengths only for those.
    all_are_painted = all(_is_marked_crowd(entry) and isinstance(entry.get("segmentation"), dict) for entry in entries)

    def is_painted(entry: Entry) -> bool:
        return isinstance(entry.get("segmentation"), dict) and (all_are_painted or "attributes" in entry)

    if painted := sum(_is_marked_crowd(entry) and is_painted(entry) for entry in entries):
        box_set.remarks.append(f"{file.path} has {painted:,} painted mask(s) with iscrowd=1. Each is one object.")

    def annotation(file_name: str) -> Annotation:
        image, objects = file.images[file_name], file.objects.get(file_name, [])
        match = box_set.index.find(file_name, file.folders, file.path.stem)
        outlines = [_outline(entry.get("segmentation")) for entry in objects]
        instances = []
        for entry, outline in zip(objects, outlines, strict=True):
            crowd = _is_marked_crowd(entry) and not is_painted(entry)
            instance = Instance(
                name=file.class_names[str(entry["category_id"])],
                box=_box(entry, outline),
                difficult=crowd,
                score=float(entry["score"]) if _has_score(entry) else None,
                crowd=crowd,
            )
            instances.append(instance)
        photo = match.only()
        return Annotation(
            source=file.path,
            photo=photo,
            instances=tuple(instances),
            folders=file.folders,
            doubt=match.doubt,
            stated_size=(round(float(image.get("height") or 0)), round(float(image.get("width") or 0))),
            model_labelled=file.model_labelled,
            masks=partial(_draw_masks, photo, outlines) if any(outlines) else None,
        )

    return read_each(file.images, annotation, box_set.faults)


def _has_score(entry: Entry) -> bool:
    return entry.get("score") is not None


def _is_marked_crowd(entry: Entry) -> bool:
    return entry.get("iscrowd") not in (None, 0, "0")


def _outline(segmentation: Any) -> Any:
    """Run lengths, or a list of polygons. Some tools save a single polygon as one flat list, or as pairs."""
    if not isinstance(segmentation, list) or not segmentation:
        return segmentation
    if not isinstance(segmentation[0], list):
        return [segmentation]
    if all(isinstance(point, list) and len(point) == 2 for point in segmentation):
        return [list(itertools.chain(*segmentation))]
    return segmentation


def _box(entry: Entry, outline: Any) -> Box:
    """The stated box, or else that of the outline."""
    if entry.get("bbox") or not outline:
        x, y, width, height = map(float, entry["bbox"])
    elif isinstance(outline, dict):
        x, y, width, height = coco_masks.toBbox(_run_lengths(outline, outline["size"])).tolist()
    else:
        points = np.concatenate(outline).astype(float).reshape(-1, 2)
        x, y = points.min(0).tolist()
        width, height = np.ptp(points, 0).tolist()
    return x, y, x + width, y + height


def _run_lengths(outline: Entry, size: Sequence[int]) -> Entry:
    """Compressed, as pycocotools decodes them."""
    height, width = size
    require(list(outline.get("size", size)) == [height, width], f"it is for {outline.get('size')}, not {list(size)}")
    if isinstance(outline["counts"], list):
        require(sum(outline["counts"]) <= height * width, "its runs are longer than the photo")
        return coco_masks.frPyObjects({"counts": outline["counts"], "size": [height, width]}, height, width)
    return {"counts": outline["counts"], "size": [height, width]}


def _draw_masks(photo: Path, outlines: Sequence[Any], size: Size) -> Tensor:
    masks = np.zeros((len(outlines), *size), np.int8)
    for mask, outline in zip(masks, outlines, strict=True):
        try:
            if isinstance(outline, dict):
                mask[:] = coco_masks.decode(_run_lengths(outline, size))
            elif polygons := [list(map(float, polygon)) for polygon in outline or () if len(polygon) >= 6]:
                mask[:] = coco_masks.decode(coco_masks.merge(coco_masks.frPyObjects(polygons, *size)))
        except (ValueError, LookupError, TypeError, OverflowError) as error:
            raise InputError(f"a segmentation of {photo} cannot be read: {error}") from error
    return torch.from_numpy(masks)
