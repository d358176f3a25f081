"""A photo with what a model found in it."""

from collections.abc import Sequence

from PIL import Image, ImageColor, ImageDraw

from dpm_torch.data.images import read_small
from dpm_torch.data.writers import Detections, decoded

_COLOURS = "#ff3b30", "#00b0ff", "#ffcc00", "#34c759", "#ff6fd8", "#ff9500", "#00e5cc", "#b388ff"
_MASK_OPACITY, _PART_OPACITY = 110, 170


def draw_detections(photo: Detections, rows: Sequence[int], side: int, classes: Sequence[str] = ()) -> Image.Image:
    """Some rows' masks, parts and boxes, at most `side` pixels across. With `classes`, each has a caption."""
    picture = read_small(photo.path, side)
    scale, width = picture.width / photo.size[1], max(round(max(picture.size) / 300), 2)
    pen, coloured = ImageDraw.Draw(picture, "RGBA"), [(row, _COLOURS[n % len(_COLOURS)]) for n, row in enumerate(rows)]

    def frame(box: Sequence[float], colour: str | tuple[int, ...], width: int) -> None:
        x1, y1, x2, y2 = (round(value * scale) for value in box)
        pen.rectangle((x1, y1, max(x2 - 1, x1), max(y2 - 1, y1)), outline=colour, width=width)

    for row, colour in coloured[::-1] if photo.masks else ():
        mask = Image.fromarray(decoded(photo.masks[row]) * _MASK_OPACITY).resize(picture.size, Image.Resampling.BOX)
        picture.paste(colour, (0, 0, *picture.size), mask)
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
