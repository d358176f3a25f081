"""MIT Indoor-67 (Quattoni and Torralba 2009), with its official split."""

from pathlib import Path, PurePosixPath

from dpm_torch.data.samples import Dataset, Sample
from dpm_torch.errors import InputError


def read_mit67(root: Path) -> Dataset:
    """`root` holds `Images/<class>/<file>`, `TrainImages.txt` and `TestImages.txt`."""
    return Dataset("mit67", _read_list(root / "TrainImages.txt"), _read_list(root / "TestImages.txt"))


def _read_list(path: Path) -> list[Sample]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read MIT-67's list {path} as UTF-8 text: {error}") from error
    samples = []
    for number, line in enumerate(lines, 1):
        if entry := PurePosixPath(line.strip().replace("\\", "/")).parts:
            if len(entry) != 2:
                raise InputError(f"{path}, line {number}: expected <class>/<file>, not {line!r}")
            samples.append(Sample(path.parent.joinpath("Images", *entry), "/".join(["Images", *entry]), entry[0]))
    return samples
