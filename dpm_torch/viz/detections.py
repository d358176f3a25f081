"""A photo with what a model found in it."""

import functools
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageColor, ImageDraw
from torch import Tensor

from dpm_torch.data.images import fitted, read_small
from dpm_torch.data.writers import Detections

_COLOURS = "#ff3b30", "#00b0ff", "#ffcc00", "#34c759", "#ff6fd8", "#ff9500", "#00e5cc", "#b388ff"
_MASK_OPACITY, _PART_OPACITY = 110, 170


def preview(image: Tensor, side: int) -> bytes:
    """A uint8 (3, H, W) image as a JPEG of one to two times `side` pixels across, or less if it has no more."""
    step = max(max(image.shape) // side, 1)
    bands = [Image.fromarray(band.numpy()).reduce(step) for band in image]
    Image.merge("RGB", bands).save(content := io.BytesIO(), "JPEG", quality=92)
    return content.getvalue()


def draw_detections(photo: Detections, rows: Sequence[int], side: int, classes: Sequence[str] = ()) -> Image.Image:
    """Some rows' masks, parts and boxes, at most `side` pixels across. With `classes`, each has a caption."""
    picture = _picture(photo, side)
    scale, width = max(picture.size) / max(photo.size), max(round(max(picture.size) / 300), 2)
    pen, coloured = ImageDraw.Draw(picture, "RGBA"), [(row, _COLOURS[n % len(_COLOURS)]) for n, row in enumerate(rows)]

    def frame(box: Sequence[float], colour: str | tuple[int, ...], width: int) -> None:
        x1, y1, x2, y2 = (round(value * scale) for value in box)
        pen.rectangle((x1, y1, max(x2 - 1, x1), max(y2 - 1, y1)), outline=colour, width=width)

    for row, colour in coloured[::-1] if photo.masks else ():
        columns = photo.masks[row].pixels((picture.height, picture.width)).T.view(np.uint8)
        mask = Image.fromarray(columns * _MASK_OPACITY).transpose(Image.Transpose.TRANSPOSE)
        if box := mask.getbbox():
            picture.paste(colour, box, mask.crop(box))
    for row, colour in coloured[::-1]:
        parts = photo.found["parts"][row] if "parts" in photo.found else ()
        for part in (own.tolist() for own in parts if own.isfinite().all()):
            frame(part, (*ImageColor.getrgb("white"), _PART_OPACITY), width // 2)
        if "boxes" in photo.found:
            frame(photo.found["boxes"][row].tolist(), colour, width)
    for row, colour in coloured[::-1] if classes else ():
        caption = f"{classes[int(photo.found['labels'][row])]} {float(photo.found['scores'][row]):.2f}"
        x, y = (photo.found["boxes"][row, :2] * scale + width).tolist()
        left, top, right, bottom = pen.textbbox((x, y), caption, font_size=7 * width)
        pen.rectangle((left - width, y - width, right + width, max(bottom, top) + width), colour)
        pen.text((x, y), caption, "black", font_size=7 * width)
    return picture


def _picture(photo: Detections, side: int) -> Image.Image:
    return read_small(photo.path, side) if photo.preview is None else _decoded(photo.preview, side).copy()


@functools.lru_cache(maxsize=4)  # a report shows a photo once for each of its results
def _decoded(preview: bytes, side: int) -> Image.Image:
    with Image.open(io.BytesIO(preview)) as file:
        file.draft(None, (side, side))
        return fitted(file, side)
