"""Placements on photos, as in Pandey and Lazebnik's Figures 1 and 2: the root in red, its parts in yellow."""

import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

TILE = 256


def draw_placement(image: Tensor, box: Tensor, parts: Tensor, caption: str) -> Tensor:
    """A square tile of a (3, H, W) photo, with its (4,) root box and (P, 4) part boxes, above a caption."""
    photo = ImageOps.contain(to_pil_image(image), (TILE, TILE))
    scale = torch.tensor([photo.width / image.shape[2], photo.height / image.shape[1]] * 2)
    pen = ImageDraw.Draw(photo)
    for boxes, colour in ((parts, "yellow"), (box[None], "red")):
        for x1, y1, x2, y2 in (boxes.cpu() * scale).round().tolist():
            pen.rectangle((x1, y1, max(x2 - 1, x1), max(y2 - 1, y1)), outline=colour, width=2)
    tile = Image.new("RGB", (TILE + 4, TILE + 22), "white")
    tile.paste(photo, (2 + (TILE - photo.width) // 2, 2 + TILE - photo.height))
    ImageDraw.Draw(tile).text((4, TILE + 4), caption, "black", font_size=13)
    return pil_to_tensor(tile)
