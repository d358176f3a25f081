"""Pure tensor functions. They run on any device, and know nothing of models or files."""

from dpm_torch.ops.boxes import clip_boxes, nms, predict_boxes
from dpm_torch.ops.cropping import recrop
from dpm_torch.ops.deformation import best_displacements, deformation_features, distance_transform
from dpm_torch.ops.histograms import hog, mirror_hog
from dpm_torch.ops.resampling import resize

__all__ = [
    "best_displacements",
    "clip_boxes",
    "deformation_features",
    "distance_transform",
    "hog",
    "mirror_hog",
    "nms",
    "predict_boxes",
    "recrop",
    "resize",
]
