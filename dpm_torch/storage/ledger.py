"""The record of what jobs wrote in a folder, by which their files are told from people's."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from dpm_torch.files import write_atomically

LEDGER = ".dpm_torch"
WHOLE_FOLDER = "."  # the entry of a folder that held nothing before its first job

_FOLDER = "folder"  # stands for the checksum of an entry that is a folder


class Ledger:
    """The hidden file `.dpm_torch`: a JSON line of name and SHA-256 for each file that a job wrote below `folder`.

    A line is added before its file is written, so a kill leaves no file of a job's that the ledger does not know.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / LEDGER
        self.checksums: dict[str, set[str]] = {}
        lines = self.path.read_bytes().splitlines() if self.path.is_file() else []
        for line in lines:
            with contextlib.suppress(ValueError, TypeError):  # a blank line, or one that a kill cut short
                name, checksum = json.loads(line)
                if ".." not in PurePosixPath(name).parts:
                    self.checksums.setdefault(name, set()).add(checksum)

    @property
    def covers_whole_folder(self) -> bool:
        """Whether jobs made the folder. An empty ledger says so too."""
        return WHOLE_FOLDER in self.checksums or (not self.checksums and self.path.is_file())

    def files(self) -> list[str]:
        """The names of the recorded files, with forward slashes."""
        return [name for name, checksums in self.checksums.items() if _FOLDER not in checksums]

    def is_unchanged(self, name: str) -> bool:
        """Whether a file is there, and is exactly what a job wrote."""
        path = self.folder / name
        if name not in self.checksums or not path.is_file() or path.is_symlink():
            return False
        return hashlib.sha256(path.read_bytes()).hexdigest() in self.checksums[name]

    def add_file(self, name: str, content: bytes, durable: bool) -> None:
        self._append(name, hashlib.sha256(content).hexdigest(), durable)

    def add_folder(self, name: str) -> None:
        self._append(name, _FOLDER, durable=False)

    def compact(self) -> None:
        """Forget the files that are gone."""
        self.checksums = {name: known for name, known in self.checksums.items() if (self.folder / name).exists()}
        entries = [(name, checksum) for name, known in self.checksums.items() for checksum in sorted(known)]
        write_atomically(self.path, _lines(entries))

    def _append(self, name: str, checksum: str, durable: bool) -> None:
        if checksum in self.checksums.setdefault(name, set()):
            return
        try:
            with self.path.open("ab") as file:
                file.write(_lines([(name, checksum)]))
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            raise OSError(error.errno, f"cannot write {self.path}: {error.strerror}") from error
        self.checksums[name].add(checksum)


def _lines(entries: Iterable[tuple[str, str]]) -> bytes:
    """Each starts a line of its own, even after one that was cut short."""
    return "".join(f"\n{json.dumps(entry)}" for entry in entries).encode()
