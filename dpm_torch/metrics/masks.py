"""The overlap of masks."""

from torch import Tensor

VOID = -1  # a pixel of a true mask that nobody labelled


def mask_iou(masks: Tensor, truth: Tensor) -> Tensor:
    """The (N, M) IoUs of (N, H, W) bool masks with (M, H, W) true ones, which hold 1, 0 or `VOID`.

    >>> import torch
    >>> mask_iou(torch.tensor([[[True, True, True, False]]]), torch.tensor([[[1, 0, VOID, 0]]]))
    tensor([[0.5000]])
    """
    ious = masks.new_zeros(len(masks), len(truth)).float()
    for column, own in enumerate(truth):
        shared, spilled = (masks[:, own == value].sum(1) for value in (1, 0))
        ious[:, column] = shared / (spilled + (own == 1).sum()).clamp(min=1)
    return ious
