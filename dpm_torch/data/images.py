"""Decoding photos."""

import functools
import hashlib
import math
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from dpm_torch.errors import InputError

SUFFIXES = frozenset(
    ".apng .avif .bmp .dib .gif .heic .heif .hif .j2k .jfif .jp2 .jpe .jpeg .jpf .jpg .jpx .mpo .pbm .pcx .pfm .pgm "  # noqa: SIM905
    ".png .pnm .ppm .psd .qoi .sgi .tga .tif .tiff .webp".split()
)
UNREADABLE_SUFFIXES = frozenset(  # cameras' raw formats, and others that neither Pillow nor libheif reads
    ".3fr .arw .cr2 .cr3 .crw .dcm .dng .erf .exr .hdr .iiq .jxl .jxr .kdc .mrw .nef .nrw .orf .pef .raf .raw .rw2 "  # noqa: SIM905
    ".rwl .sr2 .srf .srw .svg .x3f .xcf".split()
)

_HEIC_BRANDS = re.compile(rb"....ftyp(?:....){0,8}?(?:hei[cxms]|hev[cx])", re.DOTALL)
_HEIC_SIZES = re.compile(rb"\0\0\0\x14ispe\0{4}(.{8})", re.DOTALL)
_HEIC_HEADER_BYTES = 65536
_MOST_PIXELS = 178_956_970  # Pillow's own limit

_TO_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DECODING_ERRORS = OSError, SyntaxError, ValueError, EOFError, ImportError, RuntimeError, Image.DecompressionBombError
_SENSOR_BITS = 8, 10, 12, 14, 16
_MOST_LABEL_VALUES = 32


def read_image(path: str | PathLike[str]) -> Tensor:
    """A photo as uint8 (3, H, W), turned upright by its EXIF tag. Transparent pixels are laid on white."""
    return read_reduced(Path(path), max)[0]


def read_reduced(path: Path, needed_side: Callable[[tuple[int, int]], int]) -> tuple[Tensor, tuple[int, int]]:
    """`read_image`, and the photo's (height, width).

    The image is smaller by a whole factor, where its long side keeps `needed_side(size)`. A JPEG is decoded so.
    """
    with _opened(path) as file:
        size = _upright_size(file)
        reduction = max(size) // needed_side(size)
        if reduction > 1:
            file.draft(None, (max(file.width // reduction, 1), max(file.height // reduction, 1)))
        orientation = _orientation_after_loading(file)
        picture = _as_rgb(file)
        if (remaining := max(picture.size) // needed_side(size)) > 1:
            picture = picture.reduce(remaining)
        height, width = picture.size if orientation >= 5 else picture.size[::-1]
        pixels = np.empty((3, height, width), np.uint8)
        for channel in range(3):  # one at a time, which halves the memory that a large photo takes
            pixels[channel] = np.asarray(_upright(picture.getchannel(channel), orientation))
        return torch.from_numpy(pixels), size


def read_small(path: Path, side: int) -> Image.Image:
    """The same picture, at most `side` pixels across. A large JPEG is not decoded in full."""
    with _opened(path) as file:
        file.draft(None, (side, side))
        orientation = _orientation_after_loading(file)
        return _upright(fitted(_as_rgb(file), side), orientation)


def fitted(picture: Image.Image, side: int) -> Image.Image:
    """A copy that is at most `side` pixels across, and at least one."""
    scale = min(side / max(picture.size), 1)
    width, height = (max(round(length * scale), 1) for length in picture.size)
    return picture.resize((width, height), reducing_gap=2)


def size_and_orientation(path: Path) -> tuple[tuple[int, int], int]:
    """The (height, width) that `read_image` gives, and the EXIF orientation by which it turns the photo."""
    return _size_and_orientation(path, path.stat().st_mtime_ns if path.exists() else 0)


@functools.lru_cache(maxsize=100_000)  # a HEIC or PNG photo must be decoded to be measured
def _size_and_orientation(path: Path, modified: int) -> tuple[tuple[int, int], int]:
    with _opened(path) as file:
        return _upright_size(file), _orientation(file)


def upright_size(path: Path) -> tuple[int, int]:
    return size_and_orientation(path)[0]


def stated_size(path: Path) -> tuple[int, int]:
    """Roughly the size of a photo, in either order, from its header alone. Zeros if it cannot be read."""
    try:
        with path.open("rb") as stream:
            header = stream.read(_HEIC_HEADER_BYTES)
        if _HEIC_BRANDS.match(header):
            return _heic_size(header)
        with _opened(path) as file:  # to find a PNG's orientation, Pillow would decode it
            return file.height, file.width
    except (OSError, InputError):
        return 0, 0


def read_indices(path: Path) -> np.ndarray:
    """The (H, W) grey levels or palette indices of a picture of labels."""
    with _opened(path) as file:
        return np.array(file.getchannel(0), np.uint8)


def looks_like_label_map(path: Path) -> bool:
    """Whether a picture has as few values as a mask has. A colour picture of just one is a blank photo."""
    try:
        with _opened(path) as file:
            values = (file.convert("I") if file.mode.startswith("I") else file).getcolors(_MOST_LABEL_VALUES)
            return values is not None and (len(values) > 1 or file.mode != "RGB")
    except InputError:
        return False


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


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with path.open("rb") as stream:
            is_heic = _HEIC_BRANDS.match(stream.read(48))
            # Given a path, Pillow would map an uncompressed TIFF into memory, with the wrong sides if it is turned.
            with _decode_heic(path) if is_heic else Image.open(stream) as file:
                yield file
    except MemoryError as error:
        raise InputError(f"cannot read the photo {path}: there is not enough memory") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"cannot read the photo {path}: it is in no format that Pillow knows") from error
    except _DECODING_ERRORS as error:
        raise InputError(f"cannot read the photo {path}: {getattr(error, 'strerror', None) or error}") from error


def _decode_heic(path: Path) -> Image.Image:
    """The first picture of a HEIC file. libheif turns it upright."""
    from torchcodec.decoders import decode_heic  # only needed here

    content = path.read_bytes()
    if (count := math.prod(_heic_size(content))) > _MOST_PIXELS:
        raise ValueError(f"its size ({count} pixels) exceeds limit of {_MOST_PIXELS} pixels")
    pixels = decode_heic(content, mode="UNCHANGED")
    first = pixels[0] if pixels.ndim == 4 else pixels
    return Image.fromarray(first.permute(1, 2, 0).squeeze(2).numpy())


def _heic_size(content: bytes) -> tuple[int, int]:
    """That of the largest picture that a HEIC file declares."""
    sizes = [struct.unpack(">II", sides) for sides in _HEIC_SIZES.findall(content[:_HEIC_HEADER_BYTES])]
    return max(sizes, key=math.prod, default=(0, 0))


def _orientation(file: Image.Image) -> int:
    orientation = file.getexif().get(ExifTags.Base.Orientation)
    return orientation if orientation in _TO_UPRIGHT else 1


def _upright_size(file: Image.Image) -> tuple[int, int]:
    is_on_its_side = _orientation(file) >= 5 and file.format != "TIFF"  # Pillow gives a TIFF's upright size
    return (file.width, file.height) if is_on_its_side else (file.height, file.width)


def _orientation_after_loading(file: Image.Image) -> int:
    """Decode the file, and return the turn that is still to be made. Pillow turns a TIFF by itself."""
    file.load()
    return 1 if file.format == "TIFF" else _orientation(file)


def _upright(picture: Image.Image, orientation: int) -> Image.Image:
    return picture if orientation == 1 else picture.transpose(_TO_UPRIGHT[orientation])


def _as_rgb(file: Image.Image) -> Image.Image:
    picture = file
    if file.mode == "F" or file.mode.startswith("I"):  # which `convert` would clip
        picture = Image.fromarray(_as_8_bits(np.asarray(file)))
    elif file.mode == "RGB" and 16 in getattr(file, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, ()):
        picture = Image.fromarray(_as_8_bits(np.asarray(file).astype(np.uint16) << 8))  # Pillow keeps the upper byte
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _as_8_bits(levels: np.ndarray) -> np.ndarray:
    """Scale deep pixels by the range that they use, since a file does not state it.

    That is 0 to 1 for floats, or else the fewest bits of a usual sensor that hold them, or else their own extremes.
    """
    known = levels[np.isfinite(levels)] if levels.dtype.kind == "f" else levels
    darkest, brightest = (float(known.min()), float(known.max())) if known.size else (0.0, 0.0)
    if darkest < 0 or brightest >= 2 ** _SENSOR_BITS[-1]:
        scale, offset = 255 / ((brightest - darkest) or 1), darkest
    elif levels.dtype.kind == "f":
        scale, offset = 255 / (255 if 32 < brightest <= 255 else max(brightest, 1)), 0
    else:
        bits = next(bits for bits in _SENSOR_BITS if brightest < 2**bits)
        return (levels >> (bits - 8)).astype(np.uint8)
    return np.nan_to_num((levels.astype(np.float32) - offset) * scale).round().clip(0, 255).astype(np.uint8)
