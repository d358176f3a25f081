"""A shape model's detections in one image."""

from collections import OrderedDict
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import Any

from torch import Tensor

from dpm_torch.ops.masks import CroppedMasks


class MaskedFound(dict[str, Any]):
    """A dict of tensors whose (N, H, W) `masks` are made when they are first read.

    `cropped_masks` has them at the size of their boxes, which for a large photo is a small part of that memory.
    """

    def __init__(self, found: Mapping[str, Tensor], cropped_masks: CroppedMasks) -> None:
        super().__init__(found, masks=None)
        self.cropped_masks = cropped_masks
        self.device = found["boxes"].device

    def __getitem__(self, key: str) -> Tensor:
        if key == "masks" and super().__getitem__(key) is None:
            self[key] = self.cropped_masks.whole(self.device)
        return super().__getitem__(key)

    # A dict's other ways of reading would pass `__getitem__` by. `dict(found)` and `**found` ask for an `__iter__`.

    def __iter__(self) -> Iterator[str]:
        return super().__iter__()

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: str, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)

    def items(self) -> Any:
        return ItemsView(self)

    def values(self) -> Any:
        return ValuesView(self)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # which `torch.load` accepts
