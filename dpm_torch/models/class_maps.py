"""Where a class lies in a photo, token by token: a linear filter on a pretrained network's features."""

import scipy
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dpm_torch.features.backbones import Backbone, affinities
from dpm_torch.features.layouts import Size
from dpm_torch.ops.boxes import area, clip_boxes
from dpm_torch.ops.cropping import grown

LEVEL = 0.62  # of its peak: where a map's object ends

_SMOOTHING = 0.7
_MINOR = 0.1  # of the weightiest blob's mass
_ZOOM = 3  # samples along a token's side
_REACH = 0.1  # of its side: how far a box may grow when it is fitted
_SMALL = 0.15  # of the photo: a token is too coarse for a smaller box, so the network looks again at its surround
_CLOSE_MARGIN, _CLOSE_TOKENS, _CLOSE_LEVEL = 0.4, 320, 0.55


class ClassMaps(nn.Module):
    """(K, D) `filters`, and the (K,) scores that they give the `background`. The maps are raised to a `power`."""

    filters: Tensor
    background: Tensor
    power: Tensor

    def __init__(self, filters: Tensor, background: Tensor, power: Tensor | float = 1.0) -> None:
        super().__init__()
        if filters.ndim != 2 or background.shape != filters.shape[:1]:
            raise ValueError("class maps need a filter and a background score for each class")
        self.register_buffer("filters", filters)
        self.register_buffer("background", background)
        self.register_buffer("power", torch.as_tensor(power, device=filters.device))

    def forward(self, tokens: Tensor, labels: list[int]) -> Tensor:
        """(h, w, D) tokens -> (L, h, w) maps from 0 to 1. Tokens that look alike share their scores."""
        scores = tokens.flatten(0, 1) @ self.filters[labels].T - self.background[labels]
        scores = scores.lerp(affinities(tokens) @ scores, _SMOOTHING).clamp(min=0) + 1e-9
        return (scores / scores.amax(0)).pow(self.power).T.unflatten(1, tokens.shape[:2])

    def fitted_box(self, backbone: Backbone, image: Tensor, label: int, near: Tensor) -> Tensor:
        """The (4,) box, on the CPU, of a class's blob `near` a box in a (3, H, W) image."""
        size = image.shape[1], image.shape[2]
        box = blob_box(self(backbone.tokens(image).maps, [label])[0], size, near)
        if area(box) >= _SMALL * size[0] * size[1]:
            return box
        x1, y1, x2, y2 = grown(box.tolist(), (_CLOSE_MARGIN, _CLOSE_MARGIN))
        x1, y1, x2, y2 = min(max(x1, 0), size[1] - 1), min(max(y1, 0), size[0] - 1), min(x2, size[1]), min(y2, size[0])
        heat = self(backbone.tokens(image[:, y1:y2, x1:x2], _CLOSE_TOKENS).maps, [label])[0]
        return blob_box(heat, (y2 - y1, x2 - x1), level=_CLOSE_LEVEL) + torch.tensor([x1, y1, x1, y1])


def blob_box(heat: Tensor, size: Size, near: Tensor | None = None, level: float = LEVEL) -> Tensor:
    """The (4,) box of the weightiest of `blob_boxes`."""
    return blob_boxes(heat, size, near, level)[0]


def blob_boxes(heat: Tensor, size: Size, near: Tensor | None = None, level: float = LEVEL) -> Tensor:
    """The (n, 4) main blobs, weightiest first, of an (h, w) map that tiles a photo of `size`; or those `near` a box."""
    heat = F.interpolate(heat[None, None], scale_factor=_ZOOM, mode="bilinear")[0, 0].cpu()
    scale = torch.tensor([size[1] / heat.shape[1], size[0] / heat.shape[0]] * 2)
    x1, y1, x2, y2 = 0, 0, heat.shape[1], heat.shape[0]
    if near is not None:
        box = near.cpu() / scale
        reach = (box[2:] - box[:2]) * _REACH + 1
        x1, y1, x2, y2 = clip_boxes(box + torch.cat([-reach, reach]), torch.tensor(heat.shape)).round().long().tolist()
    heat = heat[y1:y2, x1:x2]
    blobs = torch.from_numpy(scipy.ndimage.label((heat >= level * heat.max()).numpy())[0]).long()
    masses = blobs.flatten().bincount((heat.flatten() / heat.max()) ** 4)[1:]
    spans = scipy.ndimage.find_objects(blobs.numpy())
    boxes = torch.tensor([(x1 + xs.start, y1 + ys.start, x1 + xs.stop, y1 + ys.stop) for ys, xs in spans]) * scale
    masses, order = masses.sort(descending=True, stable=True)
    return boxes[order[masses >= _MINOR * masses[0]]]
