"""The confusion matrix as a picture."""

from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from torch import Tensor

_MAX_NUMBERED = 25  # classes up to which each cell shows its count


def draw_confusion(confusion: Tensor, classes: Sequence[str]) -> Tensor:
    """(K, K) counts, shaded by their share of each true class."""
    numbered = len(classes) <= _MAX_NUMBERED
    side = min(3.5 + (0.3 if numbered else 0.14) * len(classes), 30)
    figure = Figure((side, side), dpi=100, layout="constrained")
    axes = figure.add_subplot(xlabel="predicted", ylabel="true")
    shares = confusion / confusion.sum(1, keepdim=True).clamp(min=1)
    axes.imshow(shares.numpy(), cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(classes)), classes, rotation=90, fontsize=8, parse_math=False)
    axes.set_yticks(range(len(classes)), classes, fontsize=8, parse_math=False)
    for y, x in confusion.nonzero().tolist() if numbered else []:
        colour = "white" if shares[y, x] > 0.5 else "black"
        axes.text(x, y, str(int(confusion[y, x])), ha="center", va="center", fontsize=8, color=colour)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return torch.from_numpy(np.array(canvas.buffer_rgba())[..., :3]).permute(2, 0, 1)
