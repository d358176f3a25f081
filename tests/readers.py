"""Laying out small data sets, and reading them with their faults."""

import json
from functools import partial

from PIL import Image

from dpm_torch.data.readers import READERS
from dpm_torch.data.readers.settings import DatasetSettings

BOX = 10, 5, 50, 35
LINE = "1 0.375 0.5 0.5 0.75"


def read_set(name, root, annotations=None, **settings):
    return READERS[name](DatasetSettings(name, root, annotations, **settings))


read_coco, read_voc, read_yolo = (partial(read_set, name) for name in ("coco", "voc", "yolo"))


def xml(size=(80, 40), corners=(11, 6, 50, 35)):
    box = "".join(
        f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    )
    stated = f"<filename>stale.jpg</filename><size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>{stated}<object><name>mug</name><bndbox>{box}</bndbox></object></annotation>"


def coco(*names, **more):
    images = [{"id": 7 * row, "file_name": name, "width": 80, "height": 40} for row, name in enumerate(names)]
    boxes = [{"image_id": image["id"], "category_id": 0, "bbox": [10, 5, 40, 30]} | more for image in images]
    return "\ufeff" + json.dumps({"images": images, "annotations": boxes, "categories": [{"id": 0, "name": "mug"}]})


def laid_out(root, files):
    """None is a photo of 80 x 40 when upright, and a number is one with that EXIF orientation."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (root / name).write_text(content, "utf-8")
        elif isinstance(content, bytes):
            (root / name).write_bytes(content)
        elif isinstance(content, Image.Image):
            content.save(root / name)
        else:
            (exif := Image.Exif())[0x0112] = content or 1
            Image.new("RGB", (40, 80) if (content or 1) >= 5 else (80, 40)).save(root / name, exif=exif)
    return root
