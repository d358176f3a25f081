"""Writing files so that a reader never sees half of one."""

import os
import re
import secrets
from pathlib import Path

DRAFT_NAME = re.compile(r"\.[0-9a-f]{32}\.tmp")


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    """Replace `path` in one step. If writing fails, whatever was there stays.

    A `durable` file is on the disk before it gets its name, so that a power cut cannot leave it empty. That takes
    milliseconds, which is too long for files that come by the thousand and can be made again.
    """
    draft = path.with_name(f".{secrets.token_hex(16)}.tmp")  # process numbers repeat among machines that share a disk
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror or error}") from error
    finally:
        if os.path.lexists(draft):
            draft.unlink()
