"""One component of a mixture: a root filter and its parts, as a star."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpm_torch.errors import require_within
from dpm_torch.features.layouts import MAX_FILTER, Size


class WeightVector(NamedTuple):
    """The blocks of a component's weights, or of anything laid out like them, in their flattened order."""

    root: Tensor  # (h, w, C)
    parts: Tensor  # (P, part h, part w, C)
    deformations: Tensor  # (P, 4): the (a, b, c, d) of a dx^2 + b dx + c dy^2 + d dy
    offsets: Tensor  # (n,): the bias in the component's first octave, its second, ...; the last serves all the rest

    def flat(self) -> Tensor:
        return torch.cat([block.flatten() for block in self])


class Component(nn.Module):
    """A star of filters that votes for the class `label`. See `WeightVector` for the shapes.

    `anchors` (P, 2) holds each part's resting (y, x) from the root's top-left corner, in part cells. A `mirrored`
    component also searches with its left-right twin, which shares its weights. Its filters may reach `padding` cells
    beyond the image, and its root sits on levels from `first_octave` up. `box_coefficients` (views, 4, 2 P + 3) are
    for `ops.predict_boxes`, one set for the component and one for its twin.
    """

    anchors: Tensor
    box_coefficients: Tensor

    def __init__(
        self,
        root: Tensor,
        parts: Tensor | None = None,
        deformations: Tensor | None = None,
        offsets: Tensor | None = None,
        anchors: Tensor | None = None,
        box_coefficients: Tensor | None = None,
        *,
        label: int = 0,
        mirrored: bool = False,
        padding: Size = (0, 0),
        first_octave: int = 0,
    ) -> None:
        super().__init__()
        self.label, self.mirrored, self.first_octave = label, mirrored, first_octave
        self.padding = padding[0], padding[1]
        parts = root.new_zeros(0, 1, 1, root.shape[-1]) if parts is None else parts
        require_within("a filter's side", [*root.shape[:2], *parts.shape[1:3]], 1, MAX_FILTER)
        require_within("the number of parts", [len(parts)], 0, 128)
        require_within("the padding", self.padding, 0, MAX_FILTER)
        require_within("the first octave", [first_octave], -1, 16)
        require_within("an anchor", [] if anchors is None else anchors.flatten().tolist(), -MAX_FILTER, 4 * MAX_FILTER)
        count, boxes = len(parts), (self.views, 4, 2 * len(parts) + 3)

        def own(name: str, given: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype = torch.float) -> Tensor:
            if given is not None and given.shape != shape:
                raise ValueError(f"{name} must have shape {shape}, not {tuple(given.shape)}")
            blank = torch.zeros(shape, dtype=dtype, device=root.device)
            return blank if given is None else blank.copy_(given.detach())

        self.root = nn.Parameter(own("root", root, (root.shape[0], root.shape[1], root.shape[-1])))
        self.parts = nn.Parameter(own("parts", parts, (count, *parts.shape[1:3], root.shape[-1])))
        self.deformations = nn.Parameter(own("deformations", deformations, (count, 4)))
        self.offsets = nn.Parameter(own("offsets", offsets, (1 if offsets is None else max(len(offsets), 1),)))
        self.register_buffer("anchors", own("anchors", anchors, (count, 2), torch.long))
        self.register_buffer("box_coefficients", own("box_coefficients", box_coefficients, boxes))

    @property
    def views(self) -> int:
        return 2 if self.mirrored else 1

    def weights(self) -> WeightVector:
        return WeightVector(self.root, self.parts, self.deformations, self.offsets)

    @torch.no_grad()
    def set_weights(self, flat: Tensor) -> None:
        """The inverse of `weights().flat()`."""
        blocks = self.weights()
        for block, values in zip(blocks, flat.split([block.numel() for block in blocks]), strict=True):
            block.copy_(values.view_as(block))

    def settings(self) -> dict[str, Any]:
        """The constructor's keyword-only arguments."""
        return {name: getattr(self, name) for name in ("label", "mirrored", "padding", "first_octave")}
