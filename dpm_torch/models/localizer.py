"""The model of weakly supervised localization (Pandey and Lazebnik, section 4): a detector from each stage."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from dpm_torch.features.backbones import Backbone
from dpm_torch.features.layouts import Size
from dpm_torch.features.pyramid import ImageLevels
from dpm_torch.models.class_maps import ClassMaps, blob_box, blob_boxes
from dpm_torch.models.dpm import DPM, Found
from dpm_torch.models.windows import place_in_boxes
from dpm_torch.ops.boxes import area, intersection
from dpm_torch.ops.cropping import is_blank, recrop

_BLOB_BONUS = 0.7  # for a window's IoU with the weightiest blob
_SAME_OBJECT = 0.5  # of the smaller of two boxes


class Located(NamedTuple):
    """The best box of L classes in an image, by each of S stages. The tensors are on the CPU."""

    boxes: Tensor  # (S, L, 4)
    cropped: Tensor  # (S, L, 4)
    scores: Tensor  # (S, L); -inf where nothing was found: no window fits, or the best one is blank
    size: Size

    @staticmethod
    def nothing(stages: int, labels: int, size: Size) -> "Located":
        whole = torch.tensor([0.0, 0, size[1], size[0]]).expand(stages, labels, 4)
        return Located(whole, whole, torch.full((stages, labels), -torch.inf), size)

    @staticmethod
    def joined(stages: Sequence["Located"]) -> "Located":
        boxes, cropped, scores, sizes = zip(*stages, strict=True)
        return Located(torch.cat(boxes), torch.cat(cropped), torch.cat(scores), sizes[0])


class Localizer(nn.Module):
    """The `stages` of one training. As a detector it is the last one.

    Their boxes are re-cropped to `edge_energy`. With pretrained features they are first fitted to the class `maps`.
    """

    def __init__(self, stages: Sequence[DPM], edge_energy: float, maps: ClassMaps | None = None) -> None:
        super().__init__()
        if len({tuple(stage.classes) for stage in stages}) != 1:
            raise ValueError("a localizer needs one or more stages, all with the same classes")
        backbone = stages[-1].extractor
        if maps is not None and not (
            isinstance(backbone, Backbone) and maps.filters.shape == (len(stages[-1].classes), len(backbone.mean))
        ):
            raise ValueError("class maps need pretrained features, and a filter on those for each class")
        self._stages, self.edge_energy, self.maps = nn.ModuleList(stages), edge_energy, maps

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

    def forward(
        self, images: Sequence[Tensor], threshold: float | None = None, *, resolution: int | None = None
    ) -> list[Found]:
        """See `DPM.forward`."""
        return self.dpm(images, threshold, resolution=resolution)

    @torch.no_grad()
    def locate(self, image: Tensor, labels: Sequence[int]) -> Located:
        """The one best box of each class in `labels`, in a (3, H, W) image that is known to show them."""
        image = image.to(self.dpm.device)
        whole = self.dpm.thresholds.new_tensor([0, 0, image.shape[2], image.shape[1]])
        boxes = whole.repeat(len(self.stages), len(self.classes), 1)
        scores = torch.full_like(boxes[..., 0], -torch.inf)
        pyramids: dict[object, ImageLevels] = {}
        blobs = self._blobs(image, labels)
        for index, stage in enumerate(self.stages):
            if stage.layout not in pyramids:
                pyramids[stage.layout] = stage.levels(image)
            pyramid = stage.pack([pyramids[stage.layout]])
            for bank in stage.banks(labels):
                scored = stage.search(pyramid, bank)
                if blobs is not None:
                    scored.favour(blobs[bank.labels], _BLOB_BONUS)
                best = scored.best()
                best = best[area(best.predicted_boxes()) > 0]
                boxes[index, best.labels], scores[index, best.labels] = best.predicted_boxes(), stage.rescore(best)
        boxes, scores = boxes[:, list(labels)], scores[:, list(labels)]
        cropped = self._cropped(image, boxes.flatten(0, 1), list(labels) * len(boxes)).view_as(boxes)
        blank = torch.tensor([is_blank(image, box) for box in boxes.flatten(0, 1).tolist()]).view(scores.shape)
        return Located(
            boxes.cpu(), cropped.cpu(), scores.cpu().masked_fill(blank, -torch.inf), (image.shape[1], image.shape[2])
        )

    @torch.no_grad()
    def instances(self, image: Tensor, labels: Sequence[int], most: int, located: Located | None = None) -> Found:
        """Up to `most` cropped `boxes` of each class in `labels`, with their `scores` and `labels`, on the CPU.

        A class's first is `locate`'s. The others are its detections elsewhere, and its map's other blobs.
        A class that is not found has none.
        """
        located = located or self.locate(image, labels)
        boxes, scores, kinds = located.cropped[-1], located.scores[-1], torch.tensor(list(labels))
        if most > 1:
            others, own_scores, own_kinds = self._others(image, list(labels))
            order = own_scores.argsort(descending=True, stable=True)
            further = self._cropped(image, others[order], own_kinds[order].tolist())
            boxes, kinds = torch.cat([boxes, further.cpu()]), torch.cat([kinds, own_kinds[order].cpu()])
            scores = torch.cat([scores, own_scores[order].cpu()])
        kept: list[int] = []
        for row in range(len(boxes)):
            if scores[row].isinf() or (row >= len(labels) and is_blank(image, boxes[row].tolist())):
                continue
            rivals = boxes[[own for own in kept if kinds[own] == kinds[row]]]
            shared = intersection(rivals, boxes[row]) / area(rivals).minimum(area(boxes[row]))
            kept += [row] * (len(rivals) < most and not (shared > _SAME_OBJECT).any())
        return {"boxes": boxes[kept], "scores": scores[kept], "labels": kinds[kept]}

    def _others(self, image: Tensor, labels: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """The boxes, scores and labels of the classes' detections, and of their blobs if there are maps."""
        [found] = self([image])
        wanted = torch.isin(found["labels"], found["labels"].new_tensor(labels))
        columns = [[found[name][wanted]] for name in ("boxes", "scores", "labels")]
        if self.maps is not None:
            heats = self.maps(cast(Backbone, self.dpm.extractor).tokens(image).maps, labels)
            for label, heat in zip(labels, heats, strict=True):
                boxes = blob_boxes(heat, (image.shape[1], image.shape[2]))
                placed = place_in_boxes(self.dpm, image, boxes, torch.full((len(boxes),), label))
                for column, own in zip(columns, (placed.boxes, placed.scores, placed.labels), strict=True):
                    column.append(own)
        return torch.cat(columns[0]), torch.cat(columns[1]), torch.cat(columns[2])

    def _cropped(self, image: Tensor, boxes: Tensor, labels: list[int]) -> Tensor:
        cropped = boxes.clone()
        for box, label in zip(cropped, labels, strict=True):
            if self.maps is not None:
                box.copy_(self.maps.fitted_box(cast(Backbone, self.dpm.extractor), image, label, box))
            box.copy_(recrop(image.to(box.device), box, self.edge_energy))
        return cropped

    def _blobs(self, image: Tensor, labels: Sequence[int]) -> Tensor | None:
        """With class maps, (K, 4) boxes, which for `labels` are those of their weightiest blobs."""
        if self.maps is None:
            return None
        boxes = torch.zeros(len(self.classes), 4)
        heats = self.maps(cast(Backbone, self.dpm.extractor).tokens(image).maps, list(labels))
        boxes[list(labels)] = torch.stack([blob_box(heat, (image.shape[1], image.shape[2])) for heat in heats])
        return boxes.to(self.dpm.device)
