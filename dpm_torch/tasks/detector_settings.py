"""The settings of a sliding-window detector and its training, which `detect` and `localize` share."""

from dataclasses import dataclass

from dpm_torch.errors import require
from dpm_torch.features.layouts import SlidingLayout
from dpm_torch.training.settings import SVMSettings


@dataclass
class Schedule:
    """For each stage, how many negative photos each of its rounds mines."""

    warped: list[int]
    grouped: list[int]
    roots: list[int]
    parts: list[int]


@dataclass
class LevelsPerOctave:
    detection: int
    relabelling: int
    mining: int


@dataclass
class DetectorSettings:
    """`conf/task/detect.yaml` says what each one does."""

    name: str
    components: int
    mirrored: bool | None
    parts: int
    part_size: int
    cell_size: int
    radius: int
    padding: int
    levels_per_octave: LevelsPerOctave
    stretches: list[float]
    resolution: int | None
    min_overlap: float
    predict_boxes: bool
    threshold: float | None
    negative_photos: int | None
    negative_overlap: float
    mine_positives: bool
    rounds: Schedule
    svm: SVMSettings

    def __post_init__(self) -> None:
        least = {"components": 1, "parts": 0, "part_size": 1, "radius": 0, "padding": 0}
        for name, bound in (least | {"cell_size": 4, "resolution": 64, "negative_photos": 1}).items():
            value = getattr(self, name)
            require(value is None or value >= bound, f"task.{name} must be at least {bound}, not {value}")
        require(min(vars(self.levels_per_octave).values()) >= 1, "each of task.levels_per_octave must be at least 1")
        require(self.stretches and all(0.25 <= s <= 4 for s in self.stretches), "task.stretches must be from 0.25 to 4")
        require(0.05 <= self.min_overlap < 1, f"task.min_overlap must be from 0.05 to below 1, not {self.min_overlap}")
        require(self.cell_size <= 16, f"task.cell_size can be at most 16, not {self.cell_size}")
        require(0 < self.negative_overlap <= 1, "task.negative_overlap must be above 0 and at most 1")
        require(self.rounds.parts, "task.rounds.parts needs at least one round")
        counts = [count for stage in vars(self.rounds).values() for count in stage]
        require(min(counts) >= 1, "each of task.rounds must mine at least one photo")

    def layout(self, levels_per_octave: int) -> SlidingLayout:
        return SlidingLayout(levels_per_octave, self.cell_size, tuple(self.stretches), self.resolution)
