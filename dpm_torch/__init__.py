"""Deformable part models as batched PyTorch ops."""

from dpm_torch import ops
from dpm_torch.api import read_dataset
from dpm_torch.data.images import read_image
from dpm_torch.errors import InputError
from dpm_torch.models.dpm import DPM
from dpm_torch.models.localizer import Localizer
from dpm_torch.models.saving import load, save
from dpm_torch.models.scene import SceneClassifier
from dpm_torch.models.shape import ShapeModel

__all__ = [
    "DPM",
    "InputError",
    "Localizer",
    "SceneClassifier",
    "ShapeModel",
    "load",
    "ops",
    "read_dataset",
    "read_image",
    "save",
]
