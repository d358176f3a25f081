"""Reading photos, and finding them in folders."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from dpm_torch.errors import InputError, require_none

SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)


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


def upright_size(path: Path) -> tuple[int, int]:
    """The (height, width) that `read_image` gives."""
    with _opened(path) as file:
        return file.size if file.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8) else (file.height, file.width)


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
    require_none(failures, f"{len(failures):,} of {len(paths):,} photos cannot be used:")


def fingerprint(path: Path) -> int:
    """A signed 64-bit hash of a file's content."""
    return int.from_bytes(hashlib.sha256(path.read_bytes()).digest()[:8], signed=True)


def is_stray(name: str) -> bool:
    """Whether a file or folder is hidden, or was left by an operating system."""
    return name.startswith(".") or name in {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}


def find_images(folder: Path) -> list[Path]:
    """The photos at any depth below a folder, sorted."""
    return find_files(folder, SUFFIXES)


def find_files(folder: Path, suffixes: Collection[str]) -> list[Path]:
    found = []
    for path in sorted(folder.iterdir()):
        if is_stray(path.name):
            continue
        if path.is_dir():
            found += find_files(path, suffixes)
        elif path.suffix.lower() in suffixes:
            found.append(path)
    return found
