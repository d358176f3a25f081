"""The small sets on which masks are scored: ETHZ shapes, INRIA horses and Penn-Fudan pedestrians."""

import random
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from dpm_torch.data.listing import find_images
from dpm_torch.data.masks import read_numbered, read_outlines
from dpm_torch.data.readers.lists import read_lines
from dpm_torch.data.samples import Dataset, Instance, Sample, read_box
from dpm_torch.errors import InputError, require, require_folder

_ETHZ_CLASSES = "Applelogos", "Bottles", "Giraffes", "Mugs", "Swans"
_INRIA_TRAINING_PHOTOS = 50  # with horses, and as many without


def read_ethz(root: Path, seed: int) -> Dataset:
    """ETHZ Shape Classes (Ferrari et al.), with a seeded half of each class's photos to train on."""
    kinds = []
    for folder in (root / name for name in _ETHZ_CLASSES if (root / name).is_dir()):
        name, files, samples = folder.name.lower(), sorted(folder.iterdir()), []
        for path in (path for path in find_images(folder) if path.suffix == ".jpg"):
            instances = _read_instances(folder / f"{path.stem}_{name}.groundtruth", name)
            pattern = re.compile(rf"{re.escape(path.stem)}(_big|_half|_small)?(\.mask\.\d+\.png|_{name}_outlines\.pgm)")
            outlines = [own for own in files if pattern.fullmatch(own.name)]
            masks = partial(read_outlines, outlines, [own.box for own in instances]) if outlines else None
            samples.append(Sample(path, path.relative_to(root).as_posix(), (name,), (), instances, masks))
        kinds.append(samples)
    require(kinds, f"{root} has none of the folders {', '.join(_ETHZ_CLASSES)}. Give ETHZ's folder as dataset.root=")
    notes = f"split {seed}", "the true masks are filled outlines, and not those that the paper used"
    return Dataset("ethz", *_drawn(kinds, [len(own) // 2 for own in kinds], seed), notes, held_out=True)


def read_inria_horses(root: Path, seed: int) -> Dataset:
    """INRIA Horses (Jurie and Ferrari), with a seeded 50 of `pos/` and 50 of `neg/` to train on."""
    horses = [
        Sample(path, name, ("horse",), (), _read_instances(path.with_name(f"{path.stem}_entires.groundtruth"), "horse"))
        for path, name in _photos(root, "pos")
    ]
    others = [Sample(path, name, (), (), ()) for path, name in _photos(root, "neg")]
    train, test = _drawn([horses, others], [_INRIA_TRAINING_PHOTOS] * 2, seed)
    return Dataset("inria_horses", train, test, (f"split {seed}",), held_out=True)


def read_pennfudan(root: Path, seed: int) -> Dataset:
    """Penn-Fudan Pedestrians (Wang et al.), with a seeded half of the photos to train on."""
    samples = []
    for path, name in _photos(root, "PNGImages"):
        instances = _read_instances(root / "Annotation" / f"{path.stem}.txt", "person", r"Bounding box for .* : ")
        masks = partial(read_numbered, root / "PedMasks" / f"{path.stem}_mask.png", len(instances))
        samples.append(Sample(path, name, ("person",), (), instances, masks))
    return Dataset("pennfudan", *_drawn([samples], [len(samples) // 2], seed), (f"split {seed}",), held_out=True)


def _photos(root: Path, folder: str) -> list[tuple[Path, str]]:
    require_folder(root / folder)
    return [(path, path.relative_to(root).as_posix()) for path in find_images(root / folder)]


def _read_instances(path: Path, name: str, prefix: str = "") -> tuple[Instance, ...]:
    """A box for each line that has four numbers after `prefix`."""
    starts = (re.match(prefix, line) for line in read_lines(path) if line)
    numbers = [re.findall(r"[-+]?[\d.]+(?:e[-+]?\d+)?", start.string[start.end() :]) for start in starts if start]
    try:
        return tuple(Instance(name, read_box(corners)) for corners in numbers)
    except ValueError as error:
        raise InputError(f"cannot read the annotation {path}: {error}") from error


def _drawn(kinds: Sequence[list[Sample]], counts: Sequence[int], seed: int) -> tuple[list[Sample], list[Sample]]:
    """Some of each kind of photo, and the rest."""
    train: list[Sample] = []
    test: list[Sample] = []
    for samples, count in zip(kinds, counts, strict=True):
        order = sorted(samples, key=lambda sample: random.Random(f"{seed} {sample.file_name}").random())
        train, test = train + order[:count], test + order[count:]
    return train, test
