"""Pictures of the steps from segments to a mask, and of what a shape model has learned."""

import torch
from matplotlib import colormaps
from torch import Tensor
from torch.nn import functional as F

from dpm_torch.grouping.segments import Segments
from dpm_torch.models.component import Component
from dpm_torch.models.masked import MaskedFilters, lattice
from dpm_torch.models.shape import Shapes
from dpm_torch.models.silhouettes import ShapePrior
from dpm_torch.ops.boxes import iou
from dpm_torch.ops.cropping import warp_box
from dpm_torch.viz.placements import draw_boxes

_TILE, _MARGIN, _ZOOM = 160, 0.15, 5


def draw_steps(image: Tensor, segments: Segments, shapes: Shapes, row: int, mask: Tensor) -> list[Tensor]:
    """Six tiles for one of the windows and its (H, W) mask, as in Monroy and Ommer's Figure 3."""
    box, groups = shapes.windows.boxes[row], shapes.groups.of_boxes(slice(row, row + 1))
    sides = box[2:] - box[:2]
    width, height = (sides * _TILE / sides.max()).round().clamp(min=1).long().tolist()
    frame = box + torch.cat([-sides, sides]) * _MARGIN
    ys, xs = lattice(frame[None], shapes.chosen.new_zeros(1), (height, width))
    photo = warp_box(image.cpu(), box.tolist(), (_MARGIN, _MARGIN), (height, width))

    def read(grid: Tensor, extent: Tensor) -> Tensor:
        where = (torch.stack([xs, ys], 3) - extent[:2]) / (extent[2:] - extent[:2]) * 2 - 1
        return F.grid_sample(grid[None, None].to(where), where, "nearest", align_corners=False)[0, 0].cpu()

    def lit(shown: Tensor) -> Tensor:
        return torch.where(shown.cpu() > 0, photo, photo * 0.2 + torch.tensor([20, 20, 110])[:, None, None])

    def painted(values: Tensor, colours: str) -> Tensor:
        return (
            0.25 * photo
            + 0.75 * torch.from_numpy(colormaps[colours](values.cpu().numpy(), bytes=True)).permute(2, 0, 1)[:3]
        )

    nearest = segments.members[iou(segments.boxes(groups.size), box.cpu()).argmax()].to(box.device)
    numbers = groups.at(groups.numbers, ys, xs)[0]
    pictures = {
        "box": photo,
        "best-fitting segment": lit(groups.at(nearest[None], ys, xs)[0]),
        "density": painted(groups.at(groups.density, ys, xs)[0], "inferno"),
        "groups": painted(numbers - 1, "tab10") * (0.2 + 0.8 * (numbers.cpu() > 0)),
        "cell mask": lit(read(shapes.cell_masks[row], shapes.grids[row])),
        "pixel mask": lit(read(mask, box.new_tensor([0, 0, mask.shape[1], mask.shape[0]]))),
    }
    inner = torch.tensor([[_MARGIN, _MARGIN, 1 + _MARGIN, 1 + _MARGIN]]) / (1 + 2 * _MARGIN)
    drawing = {"yellow": inner * torch.tensor([width, height] * 2)}
    return [
        draw_boxes(own.byte(), [drawing if name == "box" else {}], name, _TILE)[0] for name, own in pictures.items()
    ]


def draw_prototypes(component: Component, filters: MaskedFilters, prior: ShapePrior | None) -> Tensor:
    """A (1, H, W) picture: a row of the root's prototypes after the shape prior, and then a row for each part's."""
    rows = []
    for index in range(1 + len(component.parts)):
        shape = component.parts.shape[1:3] if index else component.root.shape[:2]
        own = filters.prototypes[:, filters.cell_filters == index]
        tiles = own[own.any(1)].float().cpu().unflatten(1, shape)
        tiles = F.interpolate(tiles[None], scale_factor=_ZOOM * (1 if index else 2))[0]
        if prior is not None and not index:
            tiles = torch.cat([F.interpolate(prior.whole.cpu()[None, None], tiles.shape[1:], mode="area")[0], tiles])
        rows += [torch.cat(list(F.pad(some, (3, 3, 3, 3), value=0.5)), 1) for some in tiles.split(36 if index else 11)]
    width = max(row.shape[1] for row in rows)
    return torch.cat([F.pad(row, (0, width - row.shape[1]), value=0.5) for row in rows])[None]
