"""Reading photos, and finding them in folders."""

import hashlib
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from dpm_torch.errors import InputError
from dpm_torch.files import write_atomically

SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)


MARKER = ".dpm_torch"  # in a folder that a job wrote, whose files are not the user's data

# Pillow refuses more than 179 megapixels before it decodes any, and would warn from half of that.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


@contextmanager
def _opened(path: str | PathLike[str]) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as file:
            yield file
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the photo {path}: {getattr(error, 'strerror', None) or error}") from error


def _upright_rgb(file: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip instead of scale
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def read_image(path: str | PathLike[str]) -> Tensor:
    """A photo as uint8 (3, H, W), turned upright by its EXIF tag. Transparent pixels are laid on white."""
    with _opened(path) as file:
        return torch.from_numpy(np.stack([np.asarray(band) for band in _upright_rgb(file).split()]))


def read_small(path: Path, side: int) -> Image.Image:
    """The same picture, at most `side` pixels across. A large JPEG is not decoded in full."""
    with _opened(path) as file:
        file.draft(None, (side, side))
        (image := _upright_rgb(file)).thumbnail((side, side))
        return image


def size_and_orientation(path: Path) -> tuple[tuple[int, int], int]:
    """The (height, width) that `read_image` gives, and its EXIF orientation if it is stored on its side, or else 1."""
    with _opened(path) as file:
        orientation = file.getexif().get(ExifTags.Base.Orientation)
        return (file.size, orientation) if orientation in (5, 6, 7, 8) else ((file.height, file.width), 1)


def upright_size(path: Path) -> tuple[int, int]:
    return size_and_orientation(path)[0]


def read_indices(path: Path) -> np.ndarray:
    """The (H, W) grey levels or palette indices of a picture of labels."""
    with _opened(path) as file:
        return np.array(file.getchannel(0), np.uint8)


def photo_fault(path: Path) -> str | None:
    """Why a photo cannot be used, if it is missing, cut short, too large or no photo."""
    try:
        with _opened(path) as file:
            file.draft("L", (1, 1))  # a JPEG is read to its end, but decoded at an eighth of its size
            file.load()
    except InputError as error:
        return str(error)
    return None


def fingerprint(path: Path) -> int:
    """A signed 64-bit hash of a file's content."""
    return int.from_bytes(hashlib.sha256(path.read_bytes()).digest()[:8], signed=True)


def mark(folder: Path) -> Path:
    """Make a folder, and say that a job wrote it."""
    write_atomically(folder / MARKER, b"")
    return folder


def is_stray(path: Path) -> bool:
    """Whether a file or folder is hidden, or was left by an operating system or by one of our jobs."""
    left = path.name in {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
    return path.name.startswith(".") or left or (path.is_dir() and (path / MARKER).exists())


def find_images(folder: Path) -> list[Path]:
    """The photos at any depth below a folder, sorted."""
    return find_files(folder, SUFFIXES)


def find_files(folder: Path, suffixes: Collection[str]) -> list[Path]:
    found = []
    for path in sorted(folder.iterdir()):
        if is_stray(path):
            continue
        if path.is_dir():
            found += find_files(path, suffixes)
        elif path.suffix.lower() in suffixes:
            found.append(path)
    return found
