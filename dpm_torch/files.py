"""Writing files so that a reader never sees half of one."""

import secrets
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` in one step. If writing fails, whatever was there stays."""
    draft = path.with_name(f".{secrets.token_hex(16)}.tmp")  # process numbers repeat among machines that share a disk
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror or error}") from error
    finally:
        if draft.exists():
            draft.unlink()
