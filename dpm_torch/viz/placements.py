"""Boxes on photos."""

from collections.abc import Mapping, Sequence

import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, to_pil_image


def draw_placement(image: Tensor, box: Tensor, parts: Tensor, caption: str) -> Tensor:
    """A photo with its (4,) root box in red and (P, 4) parts in yellow, as in Pandey and Lazebnik's Figure 1."""
    return draw_boxes(image, [{"yellow": parts, "red": box[None]}], caption, 256)[0]


def draw_boxes(image: Tensor, drawings: Sequence[Mapping[str, Tensor]], caption: str, side: int) -> list[Tensor]:
    """For each drawing, which maps colours to (N, 4) boxes, a square tile of a (3, H, W) photo above a caption."""
    size = [max(round(length * side / max(image.shape[1:])), 1) for length in (image.shape[2], image.shape[1])]
    step = max(min(image.shape[1:]) // (4 * side), 1)
    small = to_pil_image(image[:, ::step, ::step]).resize(size)
    scale = torch.tensor([small.width / image.shape[2], small.height / image.shape[1]] * 2)
    tiles = []
    for drawing in drawings:
        pen = ImageDraw.Draw(photo := small.copy())
        for colour, boxes in drawing.items():
            for x1, y1, x2, y2 in (boxes.cpu() * scale).round().tolist():
                pen.rectangle((x1, y1, max(x2 - 1, x1), max(y2 - 1, y1)), outline=colour, width=2)
        tile = Image.new("RGB", (side + 4, side + 22), "white")
        tile.paste(photo, (2 + (side - photo.width) // 2, 2 + side - photo.height))
        ImageDraw.Draw(tile).text((4, side + 4), caption, "black", font_size=13)
        tiles.append(pil_to_tensor(tile))
    return tiles
