"""The cache on disk, which any number of runs may share: tensors under a hash of all that determines them."""

import contextlib
import hashlib
import os
import re
import time
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
from torch import Tensor

from dpm_torch.errors import Notice
from dpm_torch.files import write_atomically

Entry = dict[str, Tensor]

_LEVELS = {"pyramids": 0, "tokens": 0, "segments": 3}  # of zlib, whose checksum also reveals a damaged entry
_ENTRY_NAME = re.compile(r"\.?[0-9a-f]{32}(\.\w+)?")  # or a killed run's draft; nothing else is ever deleted
_DRAFT_SECONDS = 3600
_RECOUNT = 0.1  # of the limit is written between two looks at what other runs have added


def digest(*parts: object) -> str:
    """A key for bytes, tensors, and values with a stable `repr`."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            state.update(repr((part.shape, part.dtype)).encode())
            state.update(part.detach().cpu().contiguous().numpy().data)
        else:
            state.update(part if isinstance(part, bytes) else repr(part).encode())
    return state.hexdigest()[:32]


class Cache:
    """Holds up to `limit` bytes. The entries that have gone longest without use make room for new ones.

    Those used since this run began stay: training goes round and round its data, and would never have a hit.
    """

    def __init__(self, folder: Path, limit: float) -> None:
        self.folder, self.limit, self.started = folder, limit, time.time()
        self.room, self.is_full = 0.0, False

    def get(self, kind: str, key: str, compute: Callable[[], Entry]) -> Entry:
        """An entry of CPU tensors. One that is missing or damaged is computed."""
        path, now = self.folder / kind / key[:2] / key, time.time()
        try:
            entry = safetensors.torch.load(zlib.decompress(path.read_bytes()))
        except (OSError, zlib.error, safetensors.SafetensorError):
            entry = compute()
            self._store(path, zlib.compress(safetensors.torch.save(entry), _LEVELS[kind]))
        with contextlib.suppress(OSError):  # it is not there, or is another user's
            os.utime(path, (now, now))
        return entry

    def _store(self, path: Path, content: bytes) -> None:
        """Keep an entry if there is room. After a failed write nothing more is kept."""
        try:
            if self._reserve(len(content)):
                write_atomically(path, content, durable=False)
        except OSError as error:
            self.room, self.is_full = 0.0, True
            warnings.warn(f"the cache takes no more, so this job may be slower: {error}", Notice, stacklevel=2)

    def _reserve(self, size: int) -> bool:
        if size > self.room and not self.is_full:
            entries = []
            for path in (file for kind in _LEVELS for file in (self.folder / kind).glob("*/*")):
                with contextlib.suppress(FileNotFoundError):
                    entries += [(path.stat(), path)] if _ENTRY_NAME.fullmatch(path.name) else []
            wanted, free = max(size, _RECOUNT * self.limit), self.limit - sum(stat.st_size for stat, _ in entries)
            for stat, path in sorted(entries, key=lambda entry: entry[0].st_mtime):
                # A recent draft is one that another run is still writing.
                if free < wanted and stat.st_mtime < self.started - _DRAFT_SECONDS * path.name.startswith("."):
                    path.unlink(missing_ok=True)
                    free += stat.st_size
            self.room, self.is_full = min(free, wanted), free < wanted
        fits = size <= self.room
        self.room -= size * fits
        return fits
