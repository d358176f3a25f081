"""What the VOC, COCO and YOLO readers share: from annotations that have found their photos to a data set."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from torch import Tensor

from dpm_torch.data.images import size_and_orientation
from dpm_torch.data.listing import Listing
from dpm_torch.data.readers.lists import StatedSplits
from dpm_torch.data.readers.names import TEST, TRAIN, VAL, Folders, splits_of_folders
from dpm_torch.data.readers.pairing import ELSEWHERE, PhotoIndex, pass_over_label_maps
from dpm_torch.data.readers.settings import DatasetSettings
from dpm_torch.data.samples import Box, Dataset, Instance, Sample, read_each
from dpm_torch.errors import InputError, require, require_folder
from dpm_torch.ops.resampling import Size

_OVERSHOOT = 0.1  # of the photo's side: a box that reaches further beyond it belongs to another photo or size
# By EXIF orientation: whether x and y run backwards, once a photo that is stored on its side has been transposed.
_REVERSED = {2: (1, 0), 3: (1, 1), 4: (0, 1), 6: (1, 0), 7: (1, 1), 8: (0, 1)}


@dataclass(frozen=True)
class Annotation:
    """What a file says of one photo."""

    source: Path
    photo: Path
    instances: tuple[Instance, ...]
    folders: Folders = ()  # of the source
    doubt: tuple[bool, int] = (False, 0)  # see `Match`
    stated_size: Size | None = None
    normalised: bool = False  # the boxes are shares of the photo's sides
    model_labelled: bool = False
    masks: Callable[[Size], Tensor] | None = None  # (n, H, W), on a picture of a given size

    def __str__(self) -> str:
        return f"{self.source} (for {self.photo})"


class BoxSet:
    """The files of a set of boxes, and what has been learned of them so far."""

    def __init__(self, settings: DatasetSettings, annotations_folder: Path | None) -> None:
        require_folder(settings.root_path)
        self.settings = settings
        self.listing = Listing(settings.root_path)
        self.annotation_files = self.listing if annotations_folder is None else Listing(annotations_folder)
        pass_over_label_maps(self.listing)
        self.faults: list[str] = []
        self.remarks: list[str] = []

    @cached_property
    def index(self) -> PhotoIndex:
        """Of the photos that have not been passed over when it is first asked for."""
        return PhotoIndex(self.listing)

    @cached_property
    def stated(self) -> StatedSplits:
        return StatedSplits(self.listing, self.index)

    def use(self, path: Path) -> None:
        """Count a file as read."""
        self.listing.use([path])
        self.annotation_files.use([path])

    def dataset(self, annotations: Sequence[Annotation]) -> Dataset:
        """The set, with its boxes upright and its photos in their splits."""
        annotations = self._one_for_each_photo(annotations)
        left_out = self.stated.left_out(annotation.photo for annotation in annotations)
        self.listing.pass_over(sorted(left_out), "photos that no split names")
        annotations = [annotation for annotation in annotations if annotation.photo not in left_out]
        frames = dict(read_each(annotations, lambda annotation: (annotation.photo, _frame(annotation)), self.faults))
        annotations = [annotation for annotation in annotations if annotation.photo in frames]
        samples = read_each(annotations, partial(self._sample, frames, self._usual_frame(frames)), self.faults)

        splits = self._splits(annotations)
        parts = {name: [s for s in samples if splits.get(s.path, TRAIN) == name] for name in (TRAIN, VAL, TEST)}
        for name in TEST, VAL:
            if not any(sample.instances for sample in parts[name]):  # as contests hand them out
                self.listing.pass_over((sample.path for sample in parts[name]), f"{name} photos, none with a label")
                parts[name] = []
        train, test = training_and_test(parts)
        self.listing.use(sample.path for sample in train + test)
        passed_over = self.listing.account()
        remarks = *self.stated.remarks, *self.remarks
        faults = tuple(sorted(self.faults))
        return Dataset(self.settings.name, train, test, faults=faults, passed_over=passed_over, remarks=remarks)

    def _one_for_each_photo(self, annotations: Sequence[Annotation]) -> list[Annotation]:
        """Of several annotations of one photo, the nearest counts. The others' own photos are lost."""
        rivals: dict[Path, list[Annotation]] = defaultdict(list)
        for annotation in annotations:
            rivals[annotation.photo].append(annotation)
        chosen = []
        for photo, candidates in rivals.items():
            nearest, *others = sorted(candidates, key=lambda annotation: annotation.doubt)
            is_contested = False
            for other in others:
                advice = "Choose one file or folder with dataset.annotations="
                if other.doubt > nearest.doubt and (other.doubt[0] or other.doubt[1] == ELSEWHERE):
                    owner = f"{photo} has {nearest.source}"
                    self.faults.append(f"{other.source}: there is no photo of that name, since {owner}. {advice}")
                elif set(other.instances) != set(nearest.instances):
                    self.faults.append(f"{nearest.source} and {other.source} give {photo} different boxes. {advice}")
                    is_contested = True
            if not is_contested:
                chosen.append(nearest)
        return chosen

    def _usual_frame(self, frames: Mapping[Path, str | None]) -> str | dict[str, Path]:
        """The picture that the set's boxes were drawn on. If its photos disagree, an example of each kind."""
        examples = {frame: photo for photo, frame in frames.items() if frame}
        if self.settings.boxes_on:
            return self.settings.boxes_on
        if list(examples) == ["stored"]:
            self.remarks.append(
                f"the boxes were drawn on the photos as they are stored, as the size of {examples['stored']} shows. "
                "All are turned with their photos."
            )
        return examples if len(examples) > 1 else next(iter(examples), "upright")

    def _sample(
        self, frames: Mapping[Path, str | None], usual: str | dict[str, Path], annotation: Annotation
    ) -> Sample:
        size, orientation = size_and_orientation(annotation.photo)
        frame = frames[annotation.photo] or usual
        if isinstance(frame, dict) and orientation != 1 and annotation.instances:
            raise InputError(
                f"its photo is turned, and the set has boxes both on the upright picture ({frame['upright']}) and on "
                f"the stored one ({frame['stored']}). Decide with dataset.boxes_on=upright or dataset.boxes_on=stored"
            )
        turn = orientation if frame == "stored" else 1
        drawn_size = (size[1], size[0]) if turn >= 5 else size
        instances = []
        for instance in annotation.instances:
            box = _in_pixels(instance.box, drawn_size) if annotation.normalised else instance.box
            instances.append(replace(instance, box=_turned(_clipped(box, drawn_size), turn, size)))
        sample = Sample.with_boxes(annotation.photo, self.listing.name(annotation.photo), instances)
        masks = partial(_turned_masks, annotation.masks, drawn_size, turn) if annotation.masks else None
        return replace(sample, masks=masks, model_labelled=sample.model_labelled or annotation.model_labelled)

    def _splits(self, annotations: Sequence[Annotation]) -> Mapping[Path, str]:
        """What the format states, or else what the photos' folders say, or else the annotations'."""
        stated, by_name = self.stated.splits(), self.settings.split_folders
        classes = {instance.name for annotation in annotations for instance in annotation.instances}
        photo_folders = {annotation.photo: self.listing.folders(annotation.photo) for annotation in annotations}
        source_folders = {annotation.photo: annotation.folders for annotation in annotations}
        for folders in photo_folders, source_folders:
            if splits := splits_of_folders(folders.values(), classes, by_name):
                return {photo: splits[path] for photo, path in folders.items() if path in splits} | dict(stated)
        return stated


def training_and_test(parts: Mapping[str, list[Sample]]) -> tuple[list[Sample], list[Sample]]:
    """The last of train, val and test that has photos is the test set, unless it is the only one. The others train."""
    filled = [parts[name] for name in (TRAIN, VAL, TEST) if parts.get(name)]
    test = filled.pop() if len(filled) > 1 else []
    return [sample for part in filled for sample in part], test


def _frame(annotation: Annotation) -> str | None:
    """Whether the boxes were drawn on the `upright` or the `stored` picture, where the annotation shows it."""
    (height, width), orientation = size_and_orientation(annotation.photo)
    sizes = {"upright": (height, width)}
    if orientation >= 5 and height != width:
        sizes["stored"] = width, height
    stated = annotation.stated_size
    if stated is not None and min(stated) > 0:
        fitting = [frame for frame, size in sizes.items() if size == stated]
        actual = f"{annotation.photo} has {width} x {height} when upright"
        require(
            fitting or not annotation.instances, f"its boxes are for {stated[1]} x {stated[0]} pixels, but {actual}"
        )
    elif annotation.normalised:
        return None
    else:
        fitting = [frame for frame, size in sizes.items() if all(_fits(i.box, size) for i in annotation.instances)]
    return fitting[0] if len(sizes) == 2 and len(fitting) == 1 else None


def _in_pixels(box: Box, size: Size) -> Box:
    height, width = size
    return box[0] * width, box[1] * height, box[2] * width, box[3] * height


def _fits(box: Box, size: Size) -> bool:
    (x1, y1, x2, y2), (height, width) = box, size
    beyond = max(-x1 / width, -y1 / height, x2 / width - 1, y2 / height - 1)
    return beyond <= _OVERSHOOT and x1 < width and y1 < height


def _clipped(box: Box, size: Size) -> Box:
    (x1, y1, x2, y2), (height, width) = box, size
    require(x1 <= x2 and y1 <= y2 and math.isfinite(sum(box)), f"the box {list(box)} is inverted or not finite")
    require(_fits(box, size), f"the box {list(box)} lies beyond the photo's {width} x {height} pixels")
    return max(x1, 0), max(y1, 0), min(max(x2, x1 + 1, 1), width), min(max(y2, y1 + 1, 1), height)


def _turned(box: Box, orientation: int, upright_size: Size) -> Box:
    """A box on the stored picture, on the upright one."""
    height, width = upright_size
    x1, y1, x2, y2 = (box[1], box[0], box[3], box[2]) if orientation >= 5 else box
    reverses_x, reverses_y = _REVERSED.get(orientation, (0, 0))
    if reverses_x:
        x1, x2 = width - x2, width - x1
    if reverses_y:
        y1, y2 = height - y2, height - y1
    return x1, y1, x2, y2


def _turned_masks(draw: Callable[[Size], Tensor], drawn_size: Size, orientation: int) -> Tensor:
    masks = draw(drawn_size)
    if orientation >= 5:
        masks = masks.mT
    reverses_x, reverses_y = _REVERSED.get(orientation, (0, 0))
    return masks.flip([2] * reverses_x + [1] * reverses_y)
