"""What a detector learns from its final placements on the positives: box prediction and thresholds."""

import torch
from torch import Tensor
from torch.nn import functional as F

from dpm_torch.models.dpm import DPM
from dpm_torch.ops.boxes import prediction_inputs
from dpm_torch.training.mining import Problem, place_positives
from dpm_torch.training.team import Team

_RIDGE = 0.01  # release 5 has none, but a component may have fewer boxes than inputs
_MISSED = 0.05  # the share of the positives below the threshold, as in release 5
_THRESHOLDS = -1.0, -0.5  # a few positives are fitted so well that their scores say little about new photos


@torch.no_grad()
def calibrate(model: DPM, problem: Problem, predict_boxes: bool, team: Team) -> list[int]:
    """Set each class's threshold, and with `predict_boxes` its box coefficients. Returns how many positives it has."""
    counts = []
    for label in range(len(model.classes)):
        batches = []
        for numbers, placed in place_positives(model, problem, label, team):
            positives = [problem.positives[number] for number in numbers.tolist()]
            boxes = placed.scores.new_tensor([positive.true_box or positive.box for positive in positives]).view(-1, 4)
            inputs, sides = prediction_inputs(placed.windows(), placed.filter_boxes())
            views = placed.bank.components[placed.views], placed.bank.twins[placed.views]
            batches.append((placed.scores, inputs, (boxes - placed.windows()) / sides, *views))
        batches = [batch for share in team.gather(batches) for batch in share]
        counts.append(sum(len(batch[0]) for batch in batches))
        if counts[-1]:
            scores, inputs, moves, components, twins = map(torch.cat, zip(*batches, strict=True))
            model.thresholds[label] = scores.quantile(_MISSED).clamp(*_THRESHOLDS)
            for index in components.unique().tolist() if predict_boxes else []:
                own, component = components == index, model.components[index]
                fitted = fit_box_prediction(inputs[own], moves[own], twins[own])
                component.box_coefficients.copy_(fitted[: component.views])
    return counts


def fit_box_prediction(inputs: Tensor, moves: Tensor, twins: Tensor) -> Tensor:
    """The (2, 4, n + 1) coefficients of a component and its mirrored twin, which learn from each other's placements.

    `inputs` (N, n) are from `ops.boxes.prediction_inputs`, `moves` (N, 4) are in its lengths, and `twins` (N,) marks
    the twin's placements.
    """
    inputs = F.pad(inputs, (0, 1), value=1).double()
    signs = torch.ones_like(inputs[0])
    signs[:-1:2] = -1  # in a mirror every x changes sign, and the left and right sides swap
    mirror = inputs.new_tensor([[0, 0, -1, 0], [0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 1]])
    inputs = torch.where(twins[:, None], inputs * signs, inputs)
    moves = torch.where(twins[:, None], moves.double() @ mirror, moves)
    own = torch.linalg.solve(inputs.T @ inputs + _RIDGE * signs.abs().diag(), inputs.T @ moves).T
    return torch.stack([own, mirror @ own * signs]).float()
