"""The model of weakly supervised localization (Pandey and Lazebnik, section 4): a detector from each stage."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dpm_torch.features.layouts import Size
from dpm_torch.features.pyramid import ImageLevels
from dpm_torch.models.dpm import DPM, Found
from dpm_torch.ops.boxes import area
from dpm_torch.ops.cropping import recrop


class Located(NamedTuple):
    """The best box of L classes in an image, by each of S stages. The tensors are on the CPU."""

    boxes: Tensor  # (S, L, 4)
    cropped: Tensor  # (S, L, 4)
    scores: Tensor  # (S, L); -inf where no window fits, and the box is the whole image
    size: Size

    @staticmethod
    def joined(stages: Sequence["Located"]) -> "Located":
        boxes, cropped, scores, sizes = zip(*stages, strict=True)
        return Located(torch.cat(boxes), torch.cat(cropped), torch.cat(scores), sizes[0])


class Localizer(nn.Module):
    """The `stages` of one training, whose boxes are re-cropped to `edge_energy`. As a detector it is the last one."""

    def __init__(self, stages: Sequence[DPM], edge_energy: float) -> None:
        super().__init__()
        if len({tuple(stage.classes) for stage in stages}) != 1:
            raise ValueError("a localizer needs one or more stages, all with the same classes")
        self._stages, self.edge_energy = nn.ModuleList(stages), edge_energy

    @property
    def stages(self) -> list[DPM]:
        return [stage for stage in self._stages if isinstance(stage, DPM)]

    @property
    def dpm(self) -> DPM:
        return self.stages[-1]

    @property
    def classes(self) -> list[str]:
        return self.dpm.classes

    def compile(self, dtype: torch.dtype | None = None) -> None:
        """See `DPM.compile`."""
        for stage in self.stages:
            stage.compile(dtype)

    def forward(self, images: Sequence[Tensor], threshold: float | None = None) -> list[Found]:
        """See `DPM.forward`."""
        return self.dpm(images, threshold)

    @torch.no_grad()
    def locate(self, image: Tensor, labels: Sequence[int]) -> Located:
        """The one best box of each class in `labels`, in a (3, H, W) image that is known to show them."""
        image = image.to(self.dpm.device)
        whole = self.dpm.thresholds.new_tensor([0, 0, image.shape[2], image.shape[1]])
        boxes = whole.repeat(len(self.stages), len(self.classes), 1)
        scores = torch.full_like(boxes[..., 0], -torch.inf)
        pyramids: dict[object, ImageLevels] = {}
        for index, stage in enumerate(self.stages):
            if stage.layout not in pyramids:
                pyramids[stage.layout] = stage.levels(image)
            pyramid = stage.pack([pyramids[stage.layout]])
            for bank in stage.banks(labels):
                best = stage.search(pyramid, bank).best()
                best = best[area(best.predicted_boxes()) > 0]
                boxes[index, best.labels], scores[index, best.labels] = best.predicted_boxes(), stage.rescore(best)
        boxes, scores = boxes[:, list(labels)], scores[:, list(labels)]
        cropped = torch.stack([recrop(image, box, self.edge_energy) for box in boxes.flatten(0, 1)]).view_as(boxes)
        return Located(boxes.cpu(), cropped.cpu(), scores.cpu(), (image.shape[1], image.shape[2]))
