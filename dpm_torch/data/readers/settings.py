"""The settings of a data set."""

from dataclasses import dataclass
from pathlib import Path

from dpm_torch.errors import InputError, require


@dataclass
class DatasetSettings:
    """`conf/dataset/folder.yaml` says what each one does."""

    name: str
    root: str | None = None
    annotations: str | None = None
    split_folders: bool | None = None
    boxes_on: str | None = None
    min_score: float | None = None
    skip_bad: bool = False
    download: bool = False
    classes: list[str] | None = None
    hold_out: float | None = None
    seed: int = 0
    splits: int = 1
    test_every: int = 1

    def __post_init__(self) -> None:
        require(self.test_every >= 1, f"dataset.test_every must be at least 1, not {self.test_every}")
        frames = None, "upright", "stored"
        require(self.boxes_on in frames, f"dataset.boxes_on must be upright or stored, not {self.boxes_on}")

    @property
    def root_path(self) -> Path:
        if self.root is None:
            raise InputError(f"dataset={self.name} needs dataset.root=, the folder of its photos")
        return Path(self.root).expanduser()

    @property
    def annotations_path(self) -> Path | None:
        if self.annotations is None:
            return None
        path = Path(self.annotations).expanduser()
        require(path.exists(), f"dataset.annotations={path} does not exist")
        return path
