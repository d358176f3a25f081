"""A user's own boxes as YOLO's text files, as Ultralytics, Darknet, labelImg, CVAT and Roboflow lay them out."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from dpm_torch.data.images import SUFFIXES
from dpm_torch.data.listing import Listing
from dpm_torch.data.readers.box_sets import Annotation, BoxSet
from dpm_torch.data.readers.lists import read_lines
from dpm_torch.data.readers.names import TRAIN, place, plain_split, split_name
from dpm_torch.data.readers.pairing import ELSEWHERE, Match
from dpm_torch.data.readers.settings import DatasetSettings
from dpm_torch.data.readers.yolo_rows import RowFormat, Values
from dpm_torch.data.samples import MODEL_LABELLED, Dataset, Instance, read_each
from dpm_torch.errors import InputError, require

_RUN_KINDS = {"classify", "detect", "obb", "pose", "predict", "predict-seg", "segment", "track", "train", "val"}
_NEGATIVE_WORDS = {"background", "backgrounds", "bg", "empty", "neg", "negative", "negatives", "no", "none"}
_MOST_CLASSES = 100_000
_NAME_FILES = {"classes.txt", "labels.txt", "names.txt"}


@dataclass(frozen=True)
class _Description:
    """A `data.yaml` or an `obj.data`. All its values are text, so that a class can be called `no`."""

    path: Path
    values: dict[str, Any]

    @property
    def names(self) -> dict[int, str] | None:
        names = self.values.get("names")
        if not isinstance(names, list | dict):
            return None
        return {int(k): str(name) for k, name in (names.items() if isinstance(names, dict) else enumerate(names))}


def read_yolo(settings: DatasetSettings) -> Dataset:
    """The photos that `data.yaml` or the lists name, or else all, each with the .txt file of its name.

    The annotations may be a folder elsewhere, or the one `data.yaml` that counts.
    """
    given = settings.annotations_path
    chosen = given if given and given.is_file() else None
    is_elsewhere = chosen and not chosen.resolve().is_relative_to(settings.root_path.resolve())
    box_set = BoxSet(settings, (chosen.parent if is_elsewhere else None) if chosen else given)
    listings = list(dict.fromkeys([box_set.annotation_files, box_set.listing]))
    for listing in listings:
        listing.pass_over(_files_of_runs(listing), "left by Ultralytics' runs")

    descriptions = (_describe(box_set, [chosen] if chosen else _description_files(listing)) for listing in listings)
    description = next(filter(None, descriptions), None)
    require(description or not chosen, f"dataset.annotations={chosen} has neither names nor nc")
    names = (description.names if chosen and description else None) or _class_names(box_set, listings, description)
    files = box_set.annotation_files
    matches = {path: box_set.index.find(path.stem, files.folders(path)) for path in files.with_suffix({".txt"})}
    if not (description and _add_described_splits(box_set, description)):
        box_set.stated.add_lists_named_for_splits(files, [path for path in matches if not matches[path].photos])
    files.pass_over((path for path in matches if not matches[path].photos), "text files without a photo of their name")
    matches = _label_files(files, matches)
    require(matches, f"no .txt file in {files.root} has the name of a photo in {box_set.listing.root}")

    annotations = _read_labels(box_set, matches, names, description)
    labelled = {photo for match in matches.values() for photo in match.photos}
    model_labelled = any(annotation.model_labelled for annotation in annotations)
    annotations += [Annotation(p, p, (), model_labelled=model_labelled) for p in _negatives(box_set, labelled)]
    return box_set.dataset(sorted(annotations, key=lambda annotation: annotation.photo))


def _files_of_runs(listing: Listing) -> Iterator[Path]:
    for path in listing.files:
        if any(outer == "runs" and inner in _RUN_KINDS for outer, inner in itertools.pairwise(listing.folders(path))):
            yield path


def _description_files(listing: Listing) -> list[Path]:
    return listing.with_suffix({".yaml", ".yml", ".data"})


def _describe(box_set: BoxSet, paths: list[Path]) -> _Description | None:
    """The outermost of the files that describe a data set. Several that differ are refused."""
    found = list(filter(None, map(_read_description, paths)))
    found = [description for description in found if description.path.suffix != ".data"] or found
    if not found:
        return None
    first = min(found, key=lambda description: len(description.path.parts))
    peers = [description for description in found if len(description.path.parts) == len(first.path.parts)]
    for peer in peers:
        agrees = peer.values == first.values if peer.path.parent == first.path.parent else peer.names == first.names
        require(agrees, f"{first.path} and {peer.path} disagree. Choose one with dataset.annotations=")
        box_set.use(peer.path)
    if any(peer.path.parent != first.path.parent for peer in peers):  # sets side by side, whose folders must speak
        return _Description(first.path, {key: value for key, value in first.values.items() if not plain_split(key)})
    return first


def _read_description(path: Path) -> _Description | None:
    """None for a file of another kind, such as a network's or a run's settings."""
    if path.suffix.lower() == ".data":
        pairs = (line.partition("=") for line in read_lines(path))
        values = {key.strip(): value.strip() for key, _, value in pairs}
        return _Description(path, values) if "classes" in values else None
    try:
        values = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"cannot read {path}: {error}") from error
    is_description = isinstance(values, dict) and {"names", "nc"} & set(values) and "backbone" not in values
    return _Description(path, values) if is_description else None


def _class_names(box_set: BoxSet, listings: list[Listing], description: _Description | None) -> dict[int, str]:
    """From all lists of names, which must agree as far as each goes. A bare count gives `class_0`, `class_1`, ..."""
    found = {description.path: description.names} if description and description.names else {}
    for listing in listings:
        for path in listing.with_suffix({".names", ".labels", ".txt"}):
            if path.suffix.lower() != ".txt" or (path.name.lower() in _NAME_FILES and not _has_photo(path)):
                found[path] = {number: name for number, name in enumerate(read_lines(path)) if name}
                box_set.use(path)
                listing.pass_over([path], "class names")
        if found:
            break
    names: dict[int, str] = {}
    sources: dict[int, Path] = {}
    for path, listed in found.items():
        for number, name in listed.items():
            source = sources.setdefault(number, path)
            advice = "Remove one, or choose a data.yaml with dataset.annotations="
            require(names.setdefault(number, name) == name, f"{source} and {path} disagree on class {number}. {advice}")
    if not names and description and (count := description.values.get("nc", description.values.get("classes"))):
        require(str(count).isdigit() and int(count) <= _MOST_CLASSES, f"{description.path} has {count} classes")
        names = {number: f"class_{number}" for number in range(int(count))}
    require(names, f"{listings[0].root} needs the classes' names, in data.yaml, classes.txt or obj.names")
    return names


def _has_photo(path: Path) -> bool:
    return any(path.with_suffix(suffix).exists() for suffix in SUFFIXES)


def _add_described_splits(box_set: BoxSet, description: _Description) -> bool:
    """Take the folders and lists that a description gives for train, val and test. Returns whether it has any."""
    listing, stated = box_set.listing, box_set.stated
    entries = [
        (split, entry)
        for key, value in description.values.items()
        if (split := plain_split(key))
        for entry in (value if isinstance(value, list) else [value])
        if isinstance(entry, str) and entry not in ("", "null", "~", "None")
    ]
    for split, entry in entries:
        path = _locate(entry, description, listing.root)
        if path is None:
            advice = "Mend it, or give the folder that holds them as dataset.root="
            missing = f"{description.path} has its {split} photos in {entry}, which is not in {listing.root}"
            require(split != TRAIN, f"{missing}. {advice}")
            stated.remarks.append(missing)
        elif path.is_file():
            stated.add_list(path, listing.folders(path), split)
        else:
            depth = len(path.parts)
            stated.members[split].update(photo for photo in listing.photos() if photo.parts[:depth] == path.parts)
    if stated.members[TRAIN]:
        stated.complete.add(listing.root)
    return bool(entries)


def _locate(entry: str, description: _Description, root: Path) -> Path | None:
    """A folder or list below the root. Its path may start on another machine, but keeps the name of its split."""
    written = PureWindowsPath(str(description.values.get("path", "")), entry)
    parts = [part for part in written.parts[bool(written.anchor) :] if part != ".."]
    bases = [description.path.parent, root] if description.path.is_relative_to(root) else [root]
    entry_start = len(parts) - len([part for part in PureWindowsPath(entry).parts if part != ".."])
    last_start = next((n for n, part in enumerate(parts) if n >= entry_start and split_name(part)), len(parts) - 1)
    for start, base in itertools.product(range(max(last_start, entry_start, 0) + 1), bases):
        path = base
        for part in parts[start:]:  # Windows and macOS do not mind the case
            spellings = (child for child in path.iterdir() if child.name.lower() == part.lower())
            path = path / part if (path / part).exists() or not path.is_dir() else next(spellings, path / part)
        if path.exists():
            return path
    return None


def _label_files(files: Listing, matches: Mapping[Path, Match]) -> dict[Path, Match]:
    """Of some text files and their photos, those that are labels.

    Far from their photos, notes are not; nor is a folder of backups or predictions, whose photos have nearer files.
    """
    labelled = {photo for match in matches.values() if match.doubt[1] < ELSEWHERE for photo in match.photos}
    far = [path for path, match in matches.items() if match.photos and match.doubt[1] == ELSEWHERE]
    copies = {path.parent for path in far if labelled.issuperset(matches[path].photos)}
    others = {path for path in far if path.parent in copies or not _starts_with_number(path)}
    files.pass_over(sorted(others), "text files outside the labels' folders")
    return {path: match for path, match in matches.items() if match.photos and path not in others}


def _starts_with_number(path: Path) -> bool:
    """Or is empty, in UTF-8 or UTF-16."""
    content = path.read_bytes().replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    return not content or content[:1].isdigit()


def _read_labels(
    box_set: BoxSet, matches: Mapping[Path, Match], names: Mapping[int, str], description: _Description | None
) -> list[Annotation]:
    files, stated = box_set.annotation_files, description.values if description else {}
    left_out = box_set.stated.left_out(photo for match in matches.values() for photo in match.photos)
    box_set.listing.pass_over(sorted(left_out), "photos that no split names")
    files.pass_over((path for path in matches if left_out.issuperset(matches[path].photos)), "labels of such photos")
    paths = [path for path in matches if not left_out.issuperset(matches[path].photos)]
    rows = dict(read_each(paths, lambda path: (path, _read_rows(path)), box_set.faults))
    try:
        row_format = RowFormat.of(
            [values for listed in rows.values() for _, values in listed],
            [int(number) for number in stated.get("kpt_shape", [])],
            stated.get("task") in ("segment", "obb"),
        )
    except (ValueError, LookupError) as error:
        raise InputError(f"cannot read the labels in {files.root}, such as {paths[0]}: {error}") from error

    def annotation(path: Path) -> Annotation:
        box_set.use(path)
        instances, model_labelled = [], stated.get("description") == MODEL_LABELLED
        for label, values in rows[path]:
            require(label in names, f"the class {label:g} has no name")
            row = row_format.read(values)
            instances.append(Instance(names[int(label)], row.box, score=row.score))
            model_labelled |= row.model_labelled
        match = matches[path]._replace(photos=[photo for photo in matches[path].photos if photo not in left_out])
        return Annotation(
            source=path,
            photo=match.only(),
            instances=tuple(instances),
            folders=files.folders(path),
            doubt=match.doubt,
            normalised=True,
            model_labelled=model_labelled,
        )

    return read_each(rows, annotation, box_set.faults)


def _read_rows(path: Path) -> list[tuple[float, Values]]:
    """Each distinct row's class and further values. A comma within a number is its decimal mark."""
    rows = []
    for number, line in enumerate(read_lines(path), 1):
        try:
            values = [float(value.replace(",", ".")) for value in line.partition("#")[0].split()]
        except ValueError as error:
            raise InputError(f"line {number}, '{line[:80]}', is not 'class x y width height'") from error
        if values:
            rows.append((values[0], tuple(values[1:])))
    return list(dict.fromkeys(rows))


def _negatives(box_set: BoxSet, labelled: set[Path]) -> list[Path]:
    """The photos without a label file that are known to show nothing.

    Those are the ones that a split names, that lie among labelled ones, or whose folder is called `background` or so.
    A whole folder without labels has more likely not been labelled yet.
    """
    listing = box_set.listing
    named = set[Path]().union(*box_set.stated.members.values())
    labelled_folders = {photo.parent for photo in labelled}
    return [
        photo
        for photo in listing.photos()
        if photo not in labelled
        and (photo in named or photo.parent in labelled_folders or _NEGATIVE_WORDS & set(place(listing.folders(photo))))
    ]
