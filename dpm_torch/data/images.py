"""Reading photos, and finding them in folders."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from dpm_torch.errors import InputError

SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
_LISTED = 10


@contextmanager
def _opened(path: str | PathLike[str]) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as file:
            yield file
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the photo {path}: {getattr(error, 'strerror', None) or error}") from error


def read_image(path: str | PathLike[str]) -> Tensor:
    """A photo as uint8 (3, H, W), turned upright by its EXIF tag. Transparent pixels are laid on white."""
    with _opened(path) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip instead of scale
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1).contiguous()


def read_indices(path: Path) -> np.ndarray:
    """The (H, W) grey levels or palette indices of a picture of labels."""
    with _opened(path) as file:
        return np.array(file.getchannel(0), np.uint8)


def check_photos(paths: Sequence[Path]) -> None:
    """Raise one error for all the photos that are missing, cut short or not photos, before long work starts."""
    failures = []
    for path in paths:
        try:
            with _opened(path) as file:
                file.draft("L", (1, 1))  # a JPEG is read to its end, but decoded at an eighth of its size
                file.load()
        except InputError as error:
            failures.append(str(error))
    if failures:
        more = [f"and {len(failures) - _LISTED:,} more"] * (len(failures) > _LISTED)
        title = f"{len(failures):,} of {len(paths):,} photos cannot be used:"
        raise InputError("\n  ".join([title, *failures[:_LISTED], *more]))


def fingerprint(path: Path) -> int:
    """A signed 64-bit hash of a file's content."""
    return int.from_bytes(hashlib.sha256(path.read_bytes()).digest()[:8], signed=True)


def is_stray(name: str) -> bool:
    """Whether a file or folder is hidden, or was left by an operating system."""
    return name.startswith(".") or name in {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}


def find_images(folder: Path) -> list[Path]:
    """The photos at any depth below a folder, sorted."""
    found = []
    for path in sorted(folder.iterdir()):
        if is_stray(path.name):
            continue
        if path.is_dir():
            found += find_images(path)
        elif path.suffix.lower() in SUFFIXES:
            found.append(path)
    return found
