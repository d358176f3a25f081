"""MIT Indoor-67 (Quattoni and Torralba 2009), with its official split."""

from pathlib import Path, PurePosixPath

from dpm_torch.data.readers.lists import read_lines
from dpm_torch.data.samples import Dataset, Sample
from dpm_torch.errors import InputError


def read_mit67(root: Path) -> Dataset:
    """`root` holds `Images/<class>/<file>`, `TrainImages.txt` and `TestImages.txt`."""
    return Dataset("mit67", _read_list(root / "TrainImages.txt"), _read_list(root / "TestImages.txt"))


def _read_list(path: Path) -> list[Sample]:
    samples = []
    for number, line in enumerate(read_lines(path), 1):
        if entry := PurePosixPath(line.replace("\\", "/")).parts:
            if len(entry) != 2:
                raise InputError(f"{path}, line {number}: expected <class>/<file>, not {line!r}")
            samples.append(Sample(path.parent.joinpath("Images", *entry), "/".join(["Images", *entry]), entry[:1]))
    return samples
