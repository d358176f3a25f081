"""Finding the photo that an annotation or a list means. The paths written in those are often stale."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from dpm_torch.data.images import SUFFIXES, looks_like_label_map
from dpm_torch.data.listing import Listing
from dpm_torch.data.readers.names import Folders, caseless, place, words
from dpm_torch.data.samples import composed
from dpm_torch.errors import InputError

SAME_FOLDER, SAME_PLACE, ELSEWHERE = range(3)  # how far from where an annotation says its photo was found

_LABEL_MAP_WORDS = frozenset(
    "ann annotation annotations gt label labels mask masks seg segmentation segmentations trimap trimaps truth".split()  # noqa: SIM905
)
_LOSSLESS = frozenset({".bmp", ".gif", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff"})
_PICTURES_SAMPLED = 5


class Match(NamedTuple):
    """The photos that fit a name equally well. Of two annotations of one photo, that with the lower `doubt` is its."""

    photos: list[Path]
    doubt: tuple[bool, int]  # whether the suffix differs from the written one, and the distance

    def only(self, written_name: str = "") -> Path:
        """The one photo. Among several, a label map is passed over, and then a `written_name` decides."""
        photos = self.photos
        if not photos:
            raise InputError("there is no photo of that name")
        if len(photos) > 1:
            photos = [path for path in photos if not _is_label_map(path)] or photos
            photos = [path for path in photos if caseless(path.name) == caseless(written_name)] or photos
        if len(photos) > 1:
            advice = "Rename one, or give the photos' folder as dataset.root= and theirs as dataset.annotations="
            raise InputError(f"it could mean {photos[0]} or {photos[-1]}. {advice}")
        return photos[0]


class PhotoIndex:
    """A listing's photos by name. Case, and how accents are stored, count only where they tell photos apart."""

    def __init__(self, listing: Listing) -> None:
        self.places: dict[Path, tuple[str, ...]] = {}
        self.by_name: dict[str, list[Path]] = defaultdict(list)
        self.by_folder: dict[tuple[str, Folders], list[Path]] = defaultdict(list)
        self.by_place: dict[tuple[str, tuple[str, ...]], list[Path]] = defaultdict(list)
        self.by_word: dict[tuple[str, str], list[Path]] = defaultdict(list)
        for path in listing.photos():
            folders = listing.folders(path)
            self.places[path] = place(folders)
            for key in caseless(path.name), caseless(path.stem):
                self.by_name[key].append(path)
                self.by_folder[key, folders].append(path)
                self.by_place[key, place(folders)].append(path)
                for word in set(place(folders)):
                    self.by_word[key, word].append(path)
        self.known_places = set(self.places.values())

    def find(self, written: str, near: Folders = (), title: str = "") -> Match:
        """The photo called `written`, with or without folders and suffix, by a file in the folder `near`.

        That file's own `title`, such as `instances_val2017`, may say where its photos lie.
        """
        path = PureWindowsPath(written)  # which takes both kinds of slash
        folders, name = path.parent.parts, path.name
        has_other_suffix = path.suffix.lower() in SUFFIXES and caseless(name) not in self.by_name
        if has_other_suffix:
            name = path.stem
        photos, distance = self._nearest(caseless(name), folders, near, title)
        exact = [photo for photo in photos if composed(name) in (composed(photo.name), composed(photo.stem))]
        return Match(exact or photos, (has_other_suffix, distance))

    def _nearest(self, key: str, folders: Folders, near: Folders, title: str) -> tuple[list[Path], int]:
        titled = place((*near, title, *folders))
        if title and titled != place((*near, *folders)) and (photos := self.by_place.get((key, titled))):
            return photos, SAME_PLACE
        tails = [folders[start:] for start in range(len(folders))] or [()]  # a stale path may end rightly
        for tail in tails:
            for base in (near, near[:-1], ()) if tail else (near,):
                if photos := self.by_folder.get((key, base + tail)):
                    return photos, SAME_FOLDER
        where = place((*near, *folders))
        if photos := self.by_place.get((key, where)):
            return photos, SAME_PLACE
        shared_words = {word for word in titled if (key, word) in self.by_word}
        photos = min((self.by_word[key, word] for word in shared_words), key=len, default=self.by_name.get(key, []))
        photos = [path for path in photos if shared_words <= set(self.places[path])] or self.by_name.get(key, [])
        for stated in where, place(folders):
            if stated and stated in self.known_places:  # the photo is lost, and its namesakes must not stand in
                return [path for path in photos if self.places[path][: len(stated)] == stated], ELSEWHERE
        return photos, ELSEWHERE


def pass_over_label_maps(listing: Listing) -> None:
    """Leave out the folders of masks. Their name says so, their pictures have few values, and other photos' names."""
    by_folder: dict[Path, list[Path]] = defaultdict(list)
    for path in listing.photos():
        by_folder[path.parent].append(path)
    suspects = [
        folder
        for folder, paths in by_folder.items()
        if _LABEL_MAP_WORDS.intersection(word for name in listing.folders(paths[0]) for word in words(name))
        and all(map(_is_label_map, paths[:: -(-len(paths) // _PICTURES_SAMPLED)]))
    ]
    pictures = {folder: by_folder.pop(folder) for folder in suspects}
    subjects = {_subject(path) for paths in by_folder.values() for path in paths} if pictures else set()
    for paths in pictures.values():
        if any(_subject(path) in subjects for path in paths):
            listing.pass_over(paths, "masks or label maps")


def _subject(path: Path) -> Sequence[str]:
    """What `a.jpg` and `a_mask.png` have in common."""
    return tuple(word for word in words(path.stem) if word not in _LABEL_MAP_WORDS)


def _is_label_map(path: Path) -> bool:
    return path.suffix.lower() in _LOSSLESS and looks_like_label_map(path)
