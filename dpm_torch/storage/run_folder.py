"""A job's `output_dir`: one job at a time, and no file of anyone else's replaced or deleted."""

import contextlib
import itertools
import os
import warnings
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath

from filelock import FileLock, Timeout

from dpm_torch.errors import InputError, Notice, require, require_none
from dpm_torch.files import DRAFT_NAME, write_atomically
from dpm_torch.storage.ledger import WHOLE_FOLDER, Ledger

CHECKPOINT = "checkpoint.safetensors"
RESUME = "resume"  # the folder of an unfinished training's state

_LOCK = ".dpm_torch.lock"  # The system holds the lock, and drops it when the process ends. The file means nothing.


class RunFolder:
    """A folder that this process has locked. Files are named by their paths below it, with forward slashes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.ledger = Ledger(path)
        self.written: set[str] = set()

    def reserve(self, files: Iterable[str], subfolders: Iterable[str] = ()) -> None:
        """Refuse a job whose `files` would replace someone's, or that would fill someone's `subfolders`."""
        subfolders = list(subfolders)
        for name in subfolders:
            path = self.path / name
            is_free = not path.exists() or (path.is_dir() and not any(path.glob("[!.]*")))
            advice = "Move it, or choose another output_dir."
            require(is_free or name in self.ledger.checksums, f"{path} is not a job's, and could be lost. {advice}")
        require_none(
            [str(self.path / name) for name in files if not self._is_free(name)],
            "these files were edited, or are not a job's, and this job would replace them. "
            "Move them, or choose another output_dir:",
        )
        if self.ledger.covers_whole_folder or all(path.name == _LOCK for path in self.path.iterdir()):
            self.ledger.add_folder(WHOLE_FOLDER)
        for name in subfolders:
            self.ledger.add_folder(name)

    def write(self, name: str, content: bytes, durable: bool = True) -> Path:
        """Write a file, and return its path. If someone changed it while the job ran, ours goes beside theirs."""
        wanted = PurePosixPath(name)
        spare_names = (str(wanted.with_suffix(f".new{number}{wanted.suffix}")) for number in itertools.count(1))
        free_name = next(filter(self._is_free, itertools.chain([name], spare_names)))
        if free_name != name:
            message = f"{self.path / name} was edited, and stays. This job's is {self.path / free_name}."
            warnings.warn(message, Notice, stacklevel=2)
        self.ledger.add_file(free_name, content, durable)
        write_atomically(self.path / free_name, content, durable)
        self.written.add(free_name)
        return self.path / free_name

    def remove(self, name: str) -> None:
        """Remove a file if it is as a job wrote it, and with it the folders that held nothing else."""
        if self.ledger.is_unchanged(name):
            (self.path / name).unlink()
            with contextlib.suppress(OSError):
                for parent in PurePosixPath(name).parents[:-1]:
                    (self.path / parent).rmdir()

    def remove_stale(self, names: Collection[str]) -> None:
        """Remove what earlier jobs left under some top-level `names`, and this one has not written again."""
        for name in self.ledger.files():
            if name.partition("/")[0] in names and name not in self.written:
                self.remove(name)

    def tidy(self) -> None:
        """At a job's end, remove the drafts that killed jobs left, and forget the files that are gone."""
        for draft in self.path.glob(".*.tmp"):
            if DRAFT_NAME.fullmatch(draft.name):
                draft.unlink()
        self.ledger.compact()

    def _is_free(self, name: str) -> bool:
        return not os.path.lexists(self.path / name) or self.ledger.is_unchanged(name)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[RunFolder]:
    """Make a folder if need be, and keep other jobs out of it."""
    path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path / _LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise InputError(f"another job is running in {path}. Wait for it, or choose another output_dir.") from error
    try:
        yield RunFolder(path)
    finally:
        lock.release()
