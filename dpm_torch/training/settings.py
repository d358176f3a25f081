"""The latent SVM's settings."""

from dataclasses import dataclass

from dpm_torch.errors import require


@dataclass
class SVMSettings:
    """`conf/task/scene.yaml` says what each one does."""

    cost: float
    positive_weight: float
    deformation_regularisation: float
    smoothing: float
    cache_size: int
    windows_per_image: int
    solves_per_round: int
    tolerance: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require(name == "smoothing" or 0 < value < float("inf"), f"svm.{name} must be above 0, not {value}")
        require(0 <= self.smoothing <= 1, f"svm.smoothing must be from 0 to 1, not {self.smoothing}")
