"""The shape model of Monroy and Ommer: a DPM proposes windows, and masked filters choose and score their masks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dpm_torch.errors import require
from dpm_torch.grouping.groups import Grouping, Groups, group
from dpm_torch.grouping.segments import Segments, segment
from dpm_torch.models.candidates import Candidates, suppress
from dpm_torch.models.dpm import DPM
from dpm_torch.models.found import MaskedFound
from dpm_torch.models.masked import MaskedFilters, cell_covers, cell_masks, lattice
from dpm_torch.models.silhouettes import Frames, ShapePrior, paste, refine
from dpm_torch.models.windows import Windows, place_in_boxes
from dpm_torch.ops.boxes import iou
from dpm_torch.ops.masks import CroppedMasks

MOST_RESCORED = 20  # windows of a class in a photo

_SEGMENT_OVERLAP = 0.5  # IoU: where segments are the only windows, a placement may stand for one that it overlaps so
_MOST_SAMPLES = 1024  # of the superpixels, along a box
_USUAL_FIT = 0.6  # the IoU of a window with the box of the segment nearest to it


@dataclass
class Rescoring:
    """`conf/task/shape.yaml` says what each setting does."""

    shortlist: float
    blend: float
    support: float

    def __post_init__(self) -> None:
        require(abs(self.shortlist) < 100, f"rescoring.shortlist must be a score such as -1, not {self.shortlist}")
        require(0 <= self.blend <= 1, f"rescoring.blend must be from 0 to 1, not {self.blend}")
        require(0 <= self.support < 100, f"rescoring.support must be from 0 to 100, not {self.support}")

    @property
    def applies(self) -> bool:
        """Whether any score can differ from the DPM's."""
        return bool(self.blend or self.support)


@dataclass(frozen=True)
class Shapes:
    """What the masked filters make of N windows in a photo."""

    windows: Windows
    groups: Groups
    chosen: Tensor  # (N, G) bool: the groups of each bag's best member
    scores: Tensor  # (N,): see `Rescoring`
    cell_masks: Tensor  # (N, h, w) bool, from the root's top-left corner, on a grid as large as the largest root
    grids: Tensor  # (N, 4): that grid's box

    def __getitem__(self, rows: Tensor) -> "Shapes":
        columns = self.chosen, self.scores, self.cell_masks, self.grids
        return Shapes(self.windows[rows], self.groups.of_boxes(rows), *(own[rows] for own in columns))


class ShapeModel(nn.Module):
    """A detector whose detections have masks, once `set_filters` has completed it.

    Args:
        dpm: Proposes the windows, and places their parts.
        priors: One for each of its components. Without any, a mask is its groups' pixels.
        grouping: How a window's groups are found.
        rescoring: Which windows get a new score, and how. The others keep the DPM's.
    """

    def __init__(self, dpm: DPM, priors: Sequence[ShapePrior], grouping: Grouping, rescoring: Rescoring) -> None:
        super().__init__()
        if len(priors) not in (0, len(dpm.components)) or len({len(own.parts) for own in dpm.components}) > 1:
            raise ValueError("the components need equally many parts, and all or none of them a shape prior")
        self.dpm, self._filters, self._priors = dpm, nn.ModuleList(), nn.ModuleList(priors)
        self.grouping, self.rescoring = grouping, rescoring
        self.segmenter: Callable[[Tensor], Segments] = segment  # or one with a cache

    @property
    def classes(self) -> list[str]:
        return self.dpm.classes

    @property
    def filters(self) -> list[MaskedFilters]:
        return [own for own in self._filters if isinstance(own, MaskedFilters)]

    @property
    def priors(self) -> list[ShapePrior]:
        return [own for own in self._priors if isinstance(own, ShapePrior)]

    def set_filters(self, filters: Sequence[MaskedFilters]) -> None:
        if len(filters) != len(self.dpm.components):
            raise ValueError("every component needs masked filters")
        self._filters = nn.ModuleList(filters)

    def compile(self, dtype: torch.dtype | None = None) -> None:
        """See `DPM.compile`."""
        self.dpm.compile(dtype)

    @torch.no_grad()
    def forward(
        self,
        images: Sequence[Tensor],
        threshold: float | None = None,
        limit: int | None = None,
        resolution: int | None = None,
    ) -> list[MaskedFound]:
        """As `DPM.forward`, but without gradients, and with three more entries.

        `masks` are (N, H, W) bool, and are made when they are first read. `cell_masks` (N, h, w) are the cells that
        were scored, on grids whose boxes are `grids` (N, 4).
        """
        thresholds = self.dpm.thresholds if threshold is None else torch.full_like(self.dpm.thresholds, threshold)
        results = []
        lowest = thresholds.clamp(max=self.rescoring.shortlist) if self.rescoring.applies else thresholds
        searched = self.dpm.candidates(images, lowest, limit, resolution=resolution)
        for image, candidates in zip(images, searched, strict=True):
            segments = self.segments_of(image)
            windows = self.propose(image, segments, candidates, limit)
            listed = self._shortlist(windows)
            wanted = listed | (windows.scores > thresholds[windows.labels])
            shapes = self.infer(image, segments, windows[wanted])
            scores, order = shapes.scores.where(listed[wanted], shapes.windows.scores).sort(
                descending=True, stable=True
            )
            kept = scores > thresholds[shapes.windows.labels[order]]
            shapes = shapes[order[kept]]
            windows = replace(shapes.windows, scores=scores[kept])
            found = {"boxes": windows.boxes, "scores": windows.scores, "labels": windows.labels}
            found |= {"parts": windows.filter_boxes[:, 1:], "cell_masks": shapes.cell_masks, "grids": shapes.grids}
            results.append(MaskedFound(found, self.pixel_masks(image, shapes)))
        return results

    @torch.no_grad()
    def masks_in_boxes(self, image: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
        """The (N, H, W) masks of objects whose (N, 4) boxes and (N,) labels are known, in a (3, H, W) image."""
        windows = place_in_boxes(self.dpm, image, boxes, labels)
        return self.pixel_masks(image, self.infer(image, self.segments_of(image), windows)).whole(self.dpm.device)

    def segments_of(self, image: Tensor) -> Callable[[], Segments]:
        """Computed at most once, and only if a window needs them."""
        return cache(partial(self.segmenter, image))

    def propose(
        self, image: Tensor, segments: Callable[[], Segments], candidates: Candidates, limit: int | None = None
    ) -> Windows:
        """The DPM's detections, best first; or for `segment_windows`, segments' boxes with their best placements."""
        if self.grouping.method == "segment_windows":
            boxes = segments().boxes((image.shape[1], image.shape[2])).to(self.dpm.device)
            nearest = [(own, *iou(own.boxes[:, None], boxes).max(1)) for own in candidates]
            candidates = [own._replace(boxes=boxes[rows]).select(fit >= _SEGMENT_OVERLAP) for own, fit, rows in nearest]
        return Windows.of(self.dpm, suppress(candidates, limit)).best_first()

    def rescore(self, image: Tensor, segments: Callable[[], Segments], windows: Windows) -> Windows:
        """`propose`'s windows with their final scores, best first."""
        listed = self._shortlist(windows)
        scores = windows.scores.masked_scatter(listed, self.infer(image, segments, windows[listed]).scores)
        return replace(windows, scores=scores).best_first()

    def _shortlist(self, windows: Windows) -> Tensor:
        return (windows.scores > self.rescoring.shortlist) & (windows.ranks() < MOST_RESCORED) & self.rescoring.applies

    def infer(self, image: Tensor, segments: Callable[[], Segments], windows: Windows) -> Shapes:
        """Group each window's pixels, and find the best member of its bag (equation 10)."""
        size, components, filters = (image.shape[1], image.shape[2]), self.dpm.components, self.filters
        groups = group(segments(), size, windows.boxes, self.grouping) if len(windows) else Groups.of_no_box(size)
        largest = [max(component.root.shape[axis] for component in components) for axis in (0, 1)]
        chosen, masks = (windows.twins.new_zeros(len(windows), *own) for own in ([self.grouping.groups], largest))
        scores, grids = windows.scores.clone(), windows.filter_boxes[:, 0].clone()
        for index, rows in windows.by_component():
            covers = self.covers(index, windows[rows], groups.of_boxes(rows))
            best, chosen[rows] = filters[index].best_members(windows.features[rows], covers)
            scores[rows] = scores[rows].lerp(best, self.rescoring.blend)
            h, w = components[index].root.shape[:2]
            cells = cell_masks(chosen[rows, None], covers)[:, 0, : h * w].unflatten(1, (h, w))
            masks[rows, :h, :w] = torch.where(windows.twins[rows, None, None], cells.flip(2), cells)
            grids[rows, 2:] = grids[rows, :2].lerp(grids[rows, 2:], grids.new_tensor([largest[1] / w, largest[0] / h]))
        if len(windows):
            fits = iou(windows.boxes[:, None], segments().boxes(size).to(scores)).amax(1)
            scores += self.rescoring.support * (fits - _USUAL_FIT)
        return Shapes(windows, groups, chosen, scores, masks, grids)

    def covers(self, component: int, windows: Windows, groups: Groups) -> Tensor:
        """`cell_covers` of windows of one component."""
        read = partial(groups.at, groups.numbers)
        return cell_covers(self.dpm.components[component], windows, read, self.grouping.groups)

    def refined_masks(self, image: Tensor, windows: Windows, groups: Groups) -> CroppedMasks:
        """From the density maps, the colours and the priors, which the model must have."""
        crops: dict[int, Tensor] = {}
        for index, rows in windows.by_component():
            frames = Frames.of(image.to(self.dpm.device), windows[rows], groups.of_boxes(rows), self.dpm.extractor)
            crops.update(zip(rows.tolist(), paste(refine(frames, self.priors[index]), windows[rows]), strict=True))
        return _in_boxes([crops[row] for row in range(len(windows))], windows, groups.size)

    def pixel_masks(self, image: Tensor, shapes: Shapes) -> CroppedMasks:
        """Each lies within its box. Where nothing is left of one, it is the whole box."""
        masks = self.refined_masks(image, shapes.windows, shapes.groups) if self.priors else _chosen_groups(shapes)
        for crop in masks.crops:
            crop |= ~crop.any()
        return masks


def _chosen_groups(shapes: Shapes) -> CroppedMasks:
    windows, crops = shapes.windows, []
    for row, (rows, columns) in enumerate(windows.pixel_spans()):
        groups, members = shapes.groups.of_boxes(slice(row, row + 1)), F.pad(shapes.chosen[row], (1, 0))
        size = rows.stop - rows.start, columns.stop - columns.start
        coarse = min(size[0], _MOST_SAMPLES), min(size[1], _MOST_SAMPLES)
        samples = members[groups.at(groups.numbers, *lattice(windows.boxes[row, None], members[:1], coarse))]
        crops.append(F.interpolate(samples[None].byte(), size, mode="nearest-exact")[0, 0].bool())
    return _in_boxes(crops, windows, shapes.groups.size)


def _in_boxes(crops: Sequence[Tensor], windows: Windows, size: tuple[int, int]) -> CroppedMasks:
    return CroppedMasks(size, [(rows.start, columns.start) for rows, columns in windows.pixel_spans()], crops)
