"""Small data sets in PASCAL VOC's layout."""

import shutil

from dpm_torch.data.readers.pascal07 import read_pascal07


def write_voc(root, annotations, split="trainval"):
    """`annotations` maps a photo's stem to its XML."""
    for folder in "Annotations", "JPEGImages", "ImageSets/Main":
        (root / folder).mkdir(parents=True, exist_ok=True)
    for stem, text in annotations.items():
        (root / f"Annotations/{stem}.xml").write_text(text)
    (root / f"ImageSets/Main/{split}.txt").write_text("\n".join(annotations))


def copy_voc(samples, root, counts):
    """The first few of the real photos of each class."""
    source = samples / "VOCdevkit/VOC2007"
    photos = read_pascal07(source).train
    paths = [s.path for name, count in counts.items() for s in [s for s in photos if name in s.labels][:count]]
    write_voc(root, {path.stem: (source / f"Annotations/{path.stem}.xml").read_text() for path in paths})
    for path in paths:
        shutil.copyfile(path, root / "JPEGImages" / path.name)
