"""Which root placements are allowed. A task is little more than one of these rules and a schedule."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dpm_torch.ops.boxes import area, clip_boxes, iou

_SLACK = 1e-4  # relative: keeps fp32 rounding from excluding a window that meets a bound exactly


@dataclass(frozen=True)
class PlacementRule:
    """Conditions on the root's window. The default has none.

    Attributes:
        inside_image: The window lies within the image.
        min_image_overlap: It covers this share of the image. A window inside the image that spans its height or
            width is the largest that fits, and passes even on a panorama of which it covers less.
        min_box_overlap: Its IoU with the image's given box is at least this. As in voc-release5, the window is
            clipped first unless the box fills 70% of the image.
        fixed: It is the largest window that fits, in the middle of the image.
    """

    inside_image: bool = False
    min_image_overlap: float = 0.0
    min_box_overlap: float = 0.0
    fixed: bool = False

    def allows(self, windows: Tensor, strides: Tensor, image_sizes: Tensor, boxes: Tensor | None = None) -> Tensor:
        """Judge (..., 4) windows, given their (..., 2) cell sizes and image sizes (y, x) and any (..., 4) boxes."""
        sides = image_sizes.flip(-1)
        image_area = sides.prod(-1)
        clipped = clip_boxes(windows, image_sizes)
        inside = area(clipped) >= area(windows) * (1 - _SLACK)
        largest = inside & (clipped[..., 2:] - clipped[..., :2] >= sides * (1 - _SLACK)).any(-1)

        allowed = largest | (area(clipped) >= image_area * (self.min_image_overlap * (1 - _SLACK)))
        if self.inside_image:
            allowed &= inside
        if self.fixed:
            # In cells. With an odd number to spare, take the window half a cell before the middle.
            off_centre = (windows[..., :2] + windows[..., 2:] - sides) / (2 * strides.flip(-1))
            allowed &= largest & ((off_centre + 0.25).abs() < 0.5).all(-1)
        if self.min_box_overlap:
            if boxes is None:
                raise ValueError("a rule with min_box_overlap needs a box for each image")
            fills_image = area(boxes) >= 0.7 * image_area
            overlap = iou(torch.where(fills_image[..., None], windows, clipped), boxes)
            allowed &= overlap >= self.min_box_overlap * (1 - _SLACK)
        return allowed
