"""Data sets that are one folder a class."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from dpm_torch.data.images import UNREADABLE_SUFFIXES
from dpm_torch.data.listing import Listing
from dpm_torch.data.readers.box_sets import training_and_test
from dpm_torch.data.readers.lists import StatedSplits
from dpm_torch.data.readers.names import TRAIN, Folders, caseless, place, plain_split, splits_among
from dpm_torch.data.readers.pairing import PhotoIndex, pass_over_label_maps
from dpm_torch.data.readers.settings import DatasetSettings
from dpm_torch.data.samples import Dataset, Sample
from dpm_torch.errors import InputError, require, require_folder

Paths = Mapping[Path, Folders]  # each photo's folders, from some level down
Placed = dict[Path, tuple[str, str]]  # each photo's split and class

_CLASS = "class"  # stands for a split, where a class's folder lies beside splits
_UNLABELLED = {"inference", "pred", "predict", "prediction", "predictions", "unlabeled", "unlabelled", "unsorted"}


def read_folders(settings: DatasetSettings) -> Dataset:
    """The root holds class folders, or splits that hold them, or class folders that hold splits."""
    root = settings.root_path
    require_folder(root)
    listing = Listing(root)
    pass_over_label_maps(listing)
    # Pictures that cannot be read are placed too, or a class that has no others would vanish.
    unreadable = set(listing.with_suffix(UNREADABLE_SUFFIXES))
    pictures = sorted([*listing.photos(), *unreadable])
    placed = _place({path: listing.folders(path) for path in pictures}, settings.split_folders, root)
    require(placed, f"{root} should hold one folder of photos for each class, but none has any")
    lost = {label for _, label in placed.values()} - {placed[path][1] for path in placed if path not in unreadable}
    faults = tuple(f"the class {label} has only pictures in formats that cannot be read" for label in sorted(lost))

    stated = StatedSplits(listing, PhotoIndex(listing))
    stated.add_lists_named_for_splits(listing, listing.with_suffix({".txt"}))
    listed, left_out = stated.splits(), stated.left_out(placed)
    listing.pass_over(sorted(left_out - unreadable), "photos that no split names")
    parts: dict[str, list[Sample]] = defaultdict(list)
    spellings = _spellings(placed)
    for path, (split, label) in placed.items():
        if path not in unreadable and path not in left_out:
            parts[listed.get(path, split)].append(Sample(path, listing.name(path), (spellings[label],)))
    train, test = training_and_test(parts)
    if unknown := sorted({sample.label for sample in test} - {sample.label for sample in train}):
        raise InputError(f"the test set in {root} has classes that the training set lacks: {', '.join(unknown)}")
    listing.use(sample.path for sample in train + test)
    passed_over = listing.account("photos outside the classes' folders")
    return Dataset(settings.name, train, test, faults=faults, passed_over=passed_over, remarks=tuple(stated.remarks))


def _place(paths: Paths, by_name: bool | None, root: Path) -> Placed:
    """Find the levels at which the splits and the classes are named."""
    groups = _by_first_folder(paths)
    splits = _split_folders(groups, by_name, root)
    placed: Placed = {}
    for name, split in splits.items():
        if split == _CLASS:
            placed |= dict.fromkeys(groups[name], (TRAIN, name))
            continue
        for label, photos in _by_first_folder(_unwrapped(groups[name], name)).items():
            if split == TRAIN or not _UNLABELLED.intersection(place((label,))):
                placed |= dict.fromkeys(photos, (split, label))
    if splits:
        return placed
    if len(groups) == 1:  # an archive's own folder, or `images`
        [(name, inner)] = groups.items()
        inner_groups = _by_first_folder(inner)
        is_wrapper = not place((name,)) or splits_among(inner_groups) or len(inner_groups) == 1
        placed = _place(inner, by_name, root / name) if is_wrapper and all(inner.values()) else {}
        if len(set(placed.values())) > 1:
            return placed
    placed = {}
    for name, inner in groups.items():
        inner_splits = splits_among(_by_first_folder(inner)) if by_name is not False else {}
        for path, folders in inner.items():
            placed[path] = inner_splits.get(folders[0], TRAIN) if folders else TRAIN, name
    return placed


def _split_folders(groups: Mapping[str, Paths], by_name: bool | None, root: Path) -> dict[str, str]:
    """The split of each of some folders side by side; none if they are classes. `train` is also a vehicle."""
    paired = splits_among(groups)
    named = {name: split for name in groups if (split := plain_split(name))} | paired
    if by_name is False or not named:
        return {}
    classes = {name: {caseless(inner) for inner in _by_first_folder(_unwrapped(groups[name], name))} for name in groups}
    training = [name for name in named if named[name] == TRAIN]
    trained = set[str]().union(*(classes[name] for name in training))
    others = [name for name in groups if name not in named and not _UNLABELLED.intersection(place((name,)))]
    if by_name:
        return named | {name: TRAIN for name in others if classes[name]}
    if not trained:
        flat = f"{root} has splits, but not one folder of photos for each class in them"
        advice = "If they are classes, set dataset.split_folders=false"
        require(others or not training or len(named) < 2, f"{flat}. {advice}")
        held_out = [name for name in named if classes[name] and classes[name] <= set(map(caseless, others))]
        if held_out:  # `test/` beside the classes' own folders
            return {name: named[name] for name in held_out} | dict.fromkeys(others, _CLASS)
        return {} if others or not all(classes.values()) else named
    if not others or paired:
        return named
    if not any(classes[name] & trained for name in others):
        return {}
    raise InputError(
        f"{root / training[0]} could be a split, or a class beside {root / others[0]}. "
        "Decide with dataset.split_folders=true or dataset.split_folders=false"
    )


def _by_first_folder(paths: Paths) -> dict[str, Paths]:
    groups: dict[str, dict[Path, Folders]] = defaultdict(dict)
    for path, folders in paths.items():
        if folders:
            groups[folders[0]][path] = folders[1:]
    return dict(groups)


def _unwrapped(paths: Paths, name: str) -> Paths:
    """A split's photos, without a lone folder that repeats the split's name or is called `images`."""
    groups = _by_first_folder(paths)
    if len(groups) == 1 and place(tuple(groups)) in ((), place((name,))):
        return next(iter(groups.values()))
    return paths


def _spellings(placed: Placed) -> dict[str, str]:
    """Each class's name as the training photos' folder has it. Another split's may differ in case or accents."""
    trained = {label for split, label in placed.values() if split == TRAIN}
    usual = {caseless(label): label for label in sorted(trained)}
    return {label: label if label in trained else usual.get(caseless(label), label) for _, label in placed.values()}
