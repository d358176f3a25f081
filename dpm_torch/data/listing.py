"""The files below a folder, and an account of those that a reader passes over."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from dpm_torch.data.images import SUFFIXES, UNREADABLE_SUFFIXES
from dpm_torch.storage.ledger import LEDGER, Ledger

PassedOver = dict[str, tuple[str, ...]]  # for each reason, the names of some files; a folder's name ends in a slash

UNREADABLE = "pictures in a format that cannot be read (convert them to JPEG)"

_SYSTEM_NAMES = {
    *("__macosx", "@eadir", "#recycle", "$recycle.bin", "recycler", "system volume information", "lost+found"),
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__pycache__"),
}


class Listing:
    """The visible files at any depth below `root`, sorted, without those that jobs or operating systems left.

    Each file ends up either used or passed over for a reason, and `account` names the latter.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files: list[Path] = []
        self.job_files: list[Path] = []  # those that lie among the user's
        self.empty_folders: list[Path] = []
        self._reasons: dict[Path, str] = {}
        self._used: set[Path] = set()
        self._walk(root, set(), set())

    def with_suffix(self, suffixes: Collection[str]) -> list[Path]:
        """The files with one of some lower-case suffixes, but for those that were passed over."""
        return [path for path in self.files if path.suffix.lower() in suffixes and path not in self._reasons]

    def photos(self) -> list[Path]:
        return self.with_suffix(SUFFIXES)

    def name(self, path: Path) -> str:
        """A file's path below the root, with forward slashes."""
        return "/".join(path.parts[len(self.root.parts) :])

    def folders(self, path: Path) -> tuple[str, ...]:
        """The folders between the root and a file."""
        return path.parts[len(self.root.parts) : -1]

    def use(self, paths: Iterable[Path]) -> None:
        self._used.update(paths)

    def pass_over(self, paths: Iterable[Path], reason: str) -> None:
        """A file keeps the first reason that it is given."""
        for path in paths:
            self._reasons.setdefault(path, reason)

    def account(self, unused_photos: str = "photos without an annotation") -> PassedOver:
        """All that was not used. `unused_photos` is the reason for the photos that have no other."""
        self.pass_over(self.with_suffix(UNREADABLE_SUFFIXES), UNREADABLE)
        self.pass_over(self.photos(), unused_photos)
        self.pass_over(self.files, "files of other kinds")
        self.pass_over(self.empty_folders, "empty folders")
        names: dict[str, list[str]] = {}
        for path, reason in self._reasons.items():
            if path not in self._used:
                names.setdefault(reason, []).append(self.name(path) + "/" * path.is_dir())
        return {reason: tuple(listed) for reason, listed in names.items()}

    def _walk(self, folder: Path, job_files: set[Path], ancestors: set[tuple[int, int]]) -> None:
        status = folder.stat()
        identity = status.st_dev, status.st_ino
        if status.st_ino and identity in ancestors:
            self.pass_over([folder], "links to a folder that holds them")
            return
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
        if any(entry.name == LEDGER for entry in entries):
            ledger = Ledger(folder)
            if ledger.covers_whole_folder and folder != self.root:
                self.pass_over([folder], "written by a job")
                return
            job_files = job_files | {folder / name for name in ledger.checksums}
        if not entries and folder != self.root:
            self.empty_folders.append(folder)
        for entry in entries:
            path = folder / entry.name
            if entry.name.startswith(LEDGER):
                continue
            if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_NAMES:
                self.pass_over([path], "hidden, or left by an operating system")
            elif path in job_files:
                self.job_files.append(path)
                self.pass_over([path], "written by a job")
            elif entry.is_dir():
                self._walk(path, job_files, ancestors | {identity})
            else:
                self.files.append(path)


def find_images(folder: Path) -> list[Path]:
    """The photos at any depth below a folder, sorted."""
    return Listing(folder).photos()
