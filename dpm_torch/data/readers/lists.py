"""The text files that list a split's photos."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dpm_torch.data.listing import Listing
from dpm_torch.data.readers.names import TEST, TRAIN, VAL, Folders, plain_split
from dpm_torch.data.readers.pairing import PhotoIndex
from dpm_torch.errors import InputError


def read_lines(path: Path) -> list[str]:
    """Every line of a Unicode text, stripped; blank ones too, so that they can be numbered."""
    try:
        content = path.read_bytes()
        return [line.strip() for line in content.decode(json.detect_encoding(content)).splitlines()]
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {path} as UTF-8 text: {error}") from error


@dataclass
class StatedSplits:
    """What a data set's own files say of its photos' splits."""

    listing: Listing
    index: PhotoIndex
    members: dict[str, set[Path]] = field(default_factory=lambda: {TRAIN: set(), VAL: set(), TEST: set()})
    complete: set[Path] = field(default_factory=set)  # the folders whose training photos are all named
    remarks: list[str] = field(default_factory=list)

    def add_list(self, path: Path, near: Folders, split: str) -> None:
        """Take a list in the folder `near`. A line has a photo's name or path, and perhaps further columns."""
        lines = [line for line in read_lines(path) if line and not line.startswith("#")]
        found = [self._listed(line, near) for line in lines]
        photos = {photo for candidates in found for photo in candidates}
        if not photos:
            self.listing.pass_over([path], "lists that name none of the photos")
            return
        self.listing.use([path])
        self.members[split] |= photos
        if split == TRAIN:
            folders = {self.listing.root.joinpath(*near), *(photo.parent for photo in photos)}
            self.complete.add(Path(os.path.commonpath(folders)))
        if missing := [line for line, candidates in zip(lines, found, strict=True) if not candidates]:
            self.remarks.append(f"{path} names {len(missing):,} photo(s) that are not there, such as {missing[0]}")

    def add_lists_named_for_splits(self, files: Listing, candidates: Iterable[Path]) -> None:
        """Take `train.txt`, `Test.txt` and the like. Beside `ImageSets/Main`, VOC's other tasks' do not count."""
        lists = {path: split for path in candidates if (split := plain_split(path.stem))}
        with_main = {path.parents[1] for path in lists if path.parent.name.lower() == "main"}
        for path, split in lists.items():
            if path.parent.name.lower() == "main" or not with_main & {path.parent, path.parent.parent}:
                self.add_list(path, files.folders(path), split)

    def splits(self) -> Mapping[Path, str]:
        """Each named photo's split. One that is named twice is held out, unless that leaves none to train on."""
        train, val, test = (self.members[split] for split in (TRAIN, VAL, TEST))
        val, test = (set() if train and train <= held else held for held in (val, test))
        return dict.fromkeys(train, TRAIN) | dict.fromkeys(val, VAL) | dict.fromkeys(test, TEST)

    def left_out(self, photos: Iterable[Path]) -> set[Path]:
        """The photos that no split names, though their folder's training photos are listed."""
        unnamed = set(photos).difference(*self.members.values()) if self.complete else set()
        return {photo for photo in unnamed if not self.complete.isdisjoint(photo.parents)}

    def _listed(self, line: str, near: Folders) -> list[Path]:
        """A name may hold spaces, so the columns after it are dropped one by one."""
        while not (photos := self.index.find(line.strip('"'), near).photos):
            shorter = line.replace(",", " ").rsplit(maxsplit=1)
            if len(shorter) < 2:
                break
            line = line[: len(shorter[0])]
        return photos
