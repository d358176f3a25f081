"""The built-in demo set: synthetic line drawings of four kinds of scene, generated from a seed.

Each kind has objects that move about from picture to picture, among clutter, so parts have something to find.
"""

import atexit
import io
import itertools
import math
import random
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from dpm_torch.data.masks import numbered_masks
from dpm_torch.data.samples import Dataset, Instance, Sample
from dpm_torch.files import write_atomically

COUNTS = {"train": 24, "test": 12}  # of each class
_VERSION = 1  # raise it whenever the pictures change

Outline = list[tuple[float, float]]


def _circle(x: float, y: float, radius: float) -> Outline:
    return [(x + radius * math.cos(k * math.pi / 10), y + radius * math.sin(k * math.pi / 10)) for k in range(20)]


def _box(x1: float, y1: float, x2: float, y2: float) -> Outline:
    return [(x1, y1), (x2, y1), (x2, y2), (x1, y2)]


# Each object is a few filled outlines within the square from -1 to 1.
_OBJECTS: dict[str, list[Outline]] = {
    "forest": [_box(-0.1, 0.5, 0.1, 1), [(-0.7, 0.6), (0.7, 0.6), (0, -0.5)], [(-0.5, -0.1), (0.5, -0.1), (0, -1)]],
    "harbour": [[(-1, 0.5), (1, 0.5), (0.6, 1), (-0.6, 1)], [(-0.1, 0.4), (0.8, 0.4), (-0.1, -1)]],
    "road": [_box(-0.5, -0.5, 0.4, 0), _box(-1, 0, 1, 0.5), _circle(-0.55, 0.55, 0.33), _circle(0.55, 0.55, 0.33)],
    "village": [_box(-0.8, -0.2, 0.8, 1), [(-1, -0.2), (1, -0.2), (0, -1)], _box(-0.2, 0.3, 0.2, 1)],
}


def draw_scene(label: str, rng: random.Random) -> Image.Image:
    """One picture of a class."""
    return _draw_with_boxes(label, rng)[0]


def _draw_with_boxes(label: str, rng: random.Random) -> tuple[Image.Image, list[Instance], list[list[Outline]]]:
    width, height = rng.choice([(256, 192), (224, 224), (192, 256), (256, 208)])

    def colour() -> tuple[int, int, int]:
        return rng.randint(40, 235), rng.randint(40, 235), rng.randint(40, 235)

    image = Image.new("RGB", (width, height), colour())
    pen = ImageDraw.Draw(image)
    pen.rectangle((0, rng.uniform(0.3, 0.6) * height, width, height), colour())
    for _ in range(14):
        x, y = rng.uniform(0, width), rng.uniform(0, height)
        pen.line((x, y, x + rng.uniform(-50, 50), y + rng.uniform(-50, 50)), colour(), 2)
    instances, objects = [], []
    for column in rng.sample([0.22, 0.5, 0.78], rng.randint(2, 3)):
        x, y, size = (column + rng.uniform(-0.08, 0.08)) * width, rng.uniform(0.3, 0.7) * height, rng.uniform(26, 36)
        facing = rng.choice([-1, 1])
        outlines = [[(x + facing * size * u, y + size * v) for u, v in outline] for outline in _OBJECTS[label]]
        for outline in outlines:
            pen.polygon(outline, colour(), "black", 2)
        xs, ys = zip(*itertools.chain(*outlines), strict=True)
        box = max(min(xs), 0), max(min(ys), 0), min(max(xs) + 1, width), min(max(ys) + 1, height)
        instances.append(Instance(label, box))
        objects.append(outlines)
    noise = np.random.default_rng(rng.getrandbits(32)).normal(0, 4, (height, width, 3))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8)), instances, objects


def _draw_masks(size: tuple[int, int], objects: list[list[Outline]]) -> Tensor:
    pen = ImageDraw.Draw(numbers := Image.new("L", size))
    for number, outlines in enumerate(objects, 1):
        for outline in outlines:
            pen.polygon(outline, number)
    return numbered_masks(np.array(numbers), len(objects))


def read_demo(folder: Path, seed: int = 0) -> Dataset:
    """The demo set, drawn into a subfolder of `folder` unless it is already there, or else into a temporary one."""
    try:
        return _draw_set(folder / f"demo-{_VERSION}-seed{seed}", seed)
    except OSError:
        temporary = tempfile.mkdtemp(prefix="dpm_torch-demo-")
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)
        return _draw_set(Path(temporary), seed)


def _draw_set(root: Path, seed: int) -> Dataset:
    samples: dict[str, list[Sample]] = {split: [] for split in COUNTS}
    for split, label in itertools.product(COUNTS, _OBJECTS):
        (root / split / label).mkdir(parents=True, exist_ok=True)
        for index in range(COUNTS[split]):
            image, instances, objects = _draw_with_boxes(label, random.Random(f"{seed} {split} {label} {index}"))
            file_name = f"{split}/{label}/{index:02}.png"
            if not (root / file_name).exists():
                image.save(content := io.BytesIO(), "PNG")
                write_atomically(root / file_name, content.getvalue(), durable=False)
            masks = partial(_draw_masks, image.size, objects)
            samples[split].append(Sample(root / file_name, file_name, (label,), (), tuple(instances), masks))
    return Dataset("demo", samples["train"], samples["test"], ("synthetic pictures",))
