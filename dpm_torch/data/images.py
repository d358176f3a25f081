"""Reading photos, and finding them in folders."""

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


def read_image(path: str | PathLike[str]) -> Tensor:
    """A photo as uint8 (3, H, W), turned upright by its EXIF tag. Transparent pixels are laid on white."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip instead of scale
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            pixels = np.array(image.convert("RGB"))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the photo {path}: {error}") from error
    return torch.from_numpy(pixels).permute(2, 0, 1).contiguous()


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
