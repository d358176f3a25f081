"""PASCAL VOC 2007 (Everingham et al.), and the subsets of it on which weak localization is scored."""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

from dpm_torch.data.masks import read_numbered
from dpm_torch.data.readers.lists import read_lines
from dpm_torch.data.readers.voc import parse_xml, read_instances
from dpm_torch.data.samples import POSES, Dataset, Sample, read_each
from dpm_torch.errors import InputError, require_folder

_SIX = "aeroplane", "bicycle", "boat", "bus", "horse", "motorbike"
_FOURTEEN = *_SIX, "bottle", "chair", "diningtable", "person", "pottedplant", "sofa", "train", "tvmonitor"
# The classes of Monroy and Ommer's Table 3.
TABLE_3 = "aeroplane bicycle bus car cat cow horse motorbike person sofa train tvmonitor".split()  # noqa: SIM905
_MIN_PHOTOS = 21  # of a pair in PASCAL07-all


def read_pascal07(root: Path) -> Dataset:
    """`root` is `VOC2007`. Trains on trainval, and tests on test if its list is there."""
    lists = root / "ImageSets" / "Main"
    require_folder(lists, "the VOC2007 folder")
    faults: list[str] = []
    train, test = (
        read_each(filter(None, read_lines(path)), partial(_read_sample, root), faults)
        if wanted or path.exists()
        else []
        for path, wanted in ((lists / "trainval.txt", True), (lists / "test.txt", False))
    )
    return Dataset("pascal07", train, test, faults=tuple(faults))


def read_pascal07_subset(root: Path, name: str) -> Dataset:
    """`pascal07_6x2` or `pascal07_all` (Deselaers et al. 2010), whose labels are pairs such as `horse-left`.

    A photo has a label if it has such an instance that is neither difficult nor truncated. The others stay, as
    negatives of the classes that they lack.
    """
    whole = read_pascal07(root)
    train, test = ([_with_poses(sample) for sample in part] for part in (whole.train, whole.test))
    counts = Counter(label for sample in train for label in sample.labels)
    if name == "pascal07_6x2":
        pairs, notes = [f"{kind}-{pose}" for kind in _SIX for pose in ("left", "right")], []
    else:
        pairs = [f"{kind}-{pose}" for kind in _FOURTEEN for pose in POSES if counts[f"{kind}-{pose}"] >= _MIN_PHOTOS]
        pairs = [pair for pair in pairs if pair != "person-unspecified"]
        notes = ["its pairs are reconstructed from the paper's description, and are not the published list"]
    subset = Dataset(name, train, test, tuple(notes), faults=whole.faults, has_stated_poses=True)
    return subset.only([pair for pair in pairs if counts[pair]])


def _with_poses(sample: Sample) -> Sample:
    clear = (f"{i.name}-{i.pose}" for i in sample.instances or () if not i.difficult and not i.truncated)
    return replace(sample, labels=tuple(sorted(set(clear))), also_shows=sample.labels + sample.also_shows)


def _read_sample(root: Path, stem: str) -> Sample:
    annotation, file_name = root / "Annotations" / f"{stem}.xml", f"JPEGImages/{stem}.jpg"
    tree = parse_xml(annotation)
    try:
        instances = read_instances(tree)
    except ValueError as error:
        raise InputError(f"{annotation}: cannot read the annotation: {error}") from error
    sample = Sample.with_boxes(root / file_name, file_name, instances)
    numbered = root / f"SegmentationObject/{stem}.png"
    return replace(sample, masks=partial(read_numbered, numbered, len(instances))) if numbered.exists() else sample
