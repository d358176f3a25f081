"""From a `dataset=` name and its settings to samples. Each format has a file here, and a line in `READERS`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from dpm_torch.data.demo import read_demo
from dpm_torch.data.listing import Listing
from dpm_torch.data.readers.coco import read_coco
from dpm_torch.data.readers.folders import read_folders
from dpm_torch.data.readers.mit67 import read_mit67
from dpm_torch.data.readers.pascal07 import read_pascal07, read_pascal07_subset
from dpm_torch.data.readers.settings import DatasetSettings
from dpm_torch.data.readers.shape_sets import read_ethz, read_inria_horses, read_pennfudan
from dpm_torch.data.readers.voc import read_voc
from dpm_torch.data.readers.yolo import read_yolo
from dpm_torch.data.samples import Dataset
from dpm_torch.errors import require, require_none

Reader = Callable[[DatasetSettings], Dataset]


def _public(read: Reader) -> Reader:
    """The reader of a set with a fixed layout, which then accounts for the other photos in its folder."""

    def accounted(settings: DatasetSettings) -> Dataset:
        dataset, listing = read(settings), Listing(settings.root_path)
        used = {sample.file_name for sample in dataset.train + dataset.test}
        others = tuple(name for name in map(listing.name, listing.photos()) if name not in used)
        return replace(dataset, passed_over={"masks, or pictures that the set does not list": others} if others else {})

    return accounted


READERS: dict[str, Reader] = {
    "folder": read_folders,
    "voc": read_voc,
    "coco": read_coco,
    "yolo": read_yolo,
    "scene15": read_folders,
    "mit67": _public(lambda settings: read_mit67(settings.root_path)),
    "pascal07": _public(lambda settings: read_pascal07(settings.root_path)),
    "pascal07_6x2": _public(lambda settings: read_pascal07_subset(settings.root_path, settings.name)),
    "pascal07_all": _public(lambda settings: read_pascal07_subset(settings.root_path, settings.name)),
    "ethz": _public(lambda settings: read_ethz(settings.root_path, settings.seed)),
    "inria_horses": _public(lambda settings: read_inria_horses(settings.root_path, settings.seed)),
    "pennfudan": _public(lambda settings: read_pennfudan(settings.root_path, settings.seed)),
}


def read_samples(settings: DatasetSettings, cache_folder: Path) -> Dataset:
    """The chosen classes of a data set, with any `faults` still in it. The demo is drawn into the cache."""
    names = ["demo", *READERS]
    require(settings.name in names, f"there is no dataset={settings.name}. The choices are: {', '.join(names)}")
    dataset = read_demo(cache_folder, settings.seed) if settings.name == "demo" else READERS[settings.name](settings)
    if not dataset.classes or not set(settings.classes or ()) <= set(dataset.classes):
        require_sound(dataset, settings.skip_bad)  # its faults may be why
    if settings.min_score is not None:
        dataset = dataset.above(settings.min_score)
    if settings.classes is not None:
        dataset = dataset.only(settings.classes)
    elif not settings.name.startswith("pascal07_"):
        dataset = _with_remark_on_untrained_classes(dataset)
    require(dataset.classes, f"{dataset.name} has no class with training photos")
    if settings.test_every > 1:
        notes = *dataset.notes, f"one test photo in {settings.test_every}"
        dataset = replace(dataset, test=dataset.test[:: settings.test_every], notes=notes)
    return dataset


def require_sound(dataset: Dataset, skip_bad: bool) -> None:
    """One error that lists all of a set's faults, unless those are to be skipped."""
    title = f"{len(dataset.faults):,} file(s) cannot be used. Mend them, or go on without by dataset.skip_bad=true:"
    require_none(() if skip_bad else dataset.faults, title)


def _with_remark_on_untrained_classes(dataset: Dataset) -> Dataset:
    boxed = {instance.name for sample in dataset.train + dataset.test for instance in sample.instances or ()}
    if untrained := sorted(boxed - set(dataset.classes)):
        remark = f"not trained, since their boxes are all difficult or in the test photos: {', '.join(untrained)}"
        return replace(dataset, remarks=(*dataset.remarks, remark))
    return dataset
