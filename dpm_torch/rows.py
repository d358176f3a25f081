"""Tables whose columns are tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rows:
    """The base of dataclasses whose fields are tensors of one length."""

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(*(getattr(self, f.name)[rows] for f in fields(self)))

    @classmethod
    def joined(cls, pieces: Sequence[Self]) -> Self:
        return cls(*(torch.cat([getattr(piece, f.name) for piece in pieces]) for f in fields(cls)))
