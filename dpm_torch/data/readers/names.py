"""What the names of folders and files say: their words, and the splits that they stand for."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from dpm_torch.data.samples import composed

Folders = tuple[str, ...]  # the way from a root to a file

TRAIN, VAL, TEST = "train", "val", "test"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+")
_SPLIT_WORD = re.compile(
    r"(?:(?P<train>train(?:ing|val)?)|(?P<val>val(?:id(?:ation|ate)?)?|eval(?:uation)?)|(?P<test>test(?:ing)?))"
    r"(?:sets?|data|images|imgs|list)?"
)
# These say what kind of file a folder holds, and not which part of a data set.
_FILLERS = frozenset(
    "ann anno annos annot annots annotation annotations anns boxes coco data dataset default files image images img "  # noqa: SIM905
    "imgs instances jpeg jpegimages jpg json label labels list main obj photo photos pics pictures png rgb set sets "
    "split splits txt xml xmls yolo".split()
)


class SplitName(NamedTuple):
    """A name with a split's word in it. `seg_test` has the split `test`, and the rest `("seg",)`."""

    split: str
    rest: tuple[str, ...]


def caseless(name: str) -> str:
    """The same for names that differ only in case, or in how their accents are stored."""
    return composed(name).casefold()


def words(name: str) -> list[str]:
    """The lower-case words and numbers of a name.

    >>> words("JPEGImages_train2017")
    ['jpeg', 'images', 'train', '2017']
    """
    return [word.casefold() for word in _WORD.findall(composed(name))]


@functools.lru_cache(maxsize=65536)
def place(folders: Folders) -> tuple[str, ...]:
    """What a path says besides the kind of its files. A photo and its annotation have the same place.

    >>> place(("Validation", "labels")) == place(("images", "val"))
    True
    """
    return tuple(_split_of(word) or word for name in folders for word in words(name) if word not in _FILLERS)


def split_name(name: str) -> SplitName | None:
    """None for a name without a split's word, or with those of both training and test."""
    parts = place((name,))
    splits = {word for word in parts if word in (TRAIN, VAL, TEST)}
    if splits == {TRAIN, VAL}:
        splits = {TRAIN}
    if len(splits) != 1:
        return None
    return SplitName(splits.pop(), tuple(w for w in parts if w not in (TRAIN, VAL, TEST) and not w.isdigit()))


def plain_split(name: str) -> str | None:
    """The split of a name that says nothing else, as `Test`, `val2017` and `training_set` do."""
    parsed = split_name(name)
    return parsed.split if parsed and not parsed.rest else None


def splits_among(names: Collection[str]) -> dict[str, str]:
    """The split of each name that has a counterpart: one for training and one held out, and otherwise alike.

    >>> splits_among(["seg_train", "seg_test", "test-tube"]), splits_among(["valid", "invalid"])
    ({'seg_train': 'train', 'seg_test': 'test'}, {})
    """
    families: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        if parsed := split_name(name):
            families[parsed.rest][name] = parsed.split
    complete = [family for family in families.values() if {TRAIN} < set(family.values())]
    return {name: split for family in complete for name, split in family.items()}


def splits_of_folders(
    paths: Iterable[Folders], classes: Collection[str] = (), by_name: bool | None = None
) -> Mapping[Folders, str]:
    """The split of each path that leads through a split's folder. The outermost one counts.

    Folders are splits where the whole layout says so. With `by_name` true their names are enough, and with false none
    is. A folder that is called as one of the `classes`, beside others that are no splits, is a class's.
    """
    paths = set(paths)
    children: dict[Folders, set[str]] = defaultdict(set)
    for path in paths:
        for depth, name in enumerate(path):
            children[path[:depth]].add(name)
    named = {path: next(filter(None, map(plain_split, path)), None) for path in paths}
    all_are_named = None not in named.values() and {TRAIN} < set(named.values())

    @functools.cache
    def splits_below(parent: Folders) -> dict[str, str]:
        names = children[parent]
        plain = {name: split for name in names if (split := plain_split(name))}
        splits = splits_among(names)
        if by_name or all_are_named:
            return plain | splits
        if set(splits) != names and set(splits) & set(classes):
            return {}
        others = names - set(plain)
        is_beside_the_rest = (others or parent in paths) and not any(place((name,)) for name in others)
        return splits or (plain if is_beside_the_rest else {})

    found = {}
    for path in paths if by_name is not False else ():
        splits = (splits_below(path[:depth]).get(name) for depth, name in enumerate(path))
        if split := next(filter(None, splits), None):
            found[path] = split
    return found


def _split_of(word: str) -> str | None:
    match = _SPLIT_WORD.fullmatch(word)
    return match.lastgroup if match else None
