"""Data sets that are one folder a class."""

from pathlib import Path

from dpm_torch.data.images import find_images, is_stray
from dpm_torch.data.samples import Dataset, Sample
from dpm_torch.errors import InputError, require_folder

_TEST_FOLDERS = "test", "val", "valid", "validation"


def read_folders(root: Path, name: str = "folder") -> Dataset:
    """`root` holds class folders, or `train/` and perhaps `test/` (or `val/`) that do. Without one, `test` is empty."""
    folders = {path.name.lower(): path for path in _subfolders(root)}
    # `train` is also a vehicle: it names a split only if it holds folders, or if nothing but splits lies beside it.
    if "train" not in folders or not (set(folders) <= {"train", *_TEST_FOLDERS} or _holds_classes(folders["train"])):
        return Dataset(name, _read_classes(root, root), [])
    test_folder = next((folders[split] for split in _TEST_FOLDERS if split in folders), None)
    test = _read_classes(test_folder, root) if test_folder else []
    dataset = Dataset(name, _read_classes(folders["train"], root), test)
    if unknown := sorted({sample.label for sample in test} - set(dataset.classes)):
        raise InputError(f"{test_folder} has classes that {folders['train']} lacks: {', '.join(unknown)}")
    return dataset


def _subfolders(folder: Path) -> list[Path]:
    require_folder(folder)
    return sorted(path for path in folder.iterdir() if path.is_dir() and not is_stray(path))


def _holds_classes(folder: Path) -> bool:
    return bool(_subfolders(folder)) and all(path.parent != folder for path in find_images(folder))


def _read_classes(folder: Path, root: Path) -> list[Sample]:
    samples = [
        Sample(path, path.relative_to(root).as_posix(), (own.name,))
        for own in _subfolders(folder)
        for path in find_images(own)
    ]
    if not samples:
        raise InputError(f"{folder} should hold one folder of photos for each class, but none has any")
    return samples
