"""The solver against two independent ones."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from sklearn.svm import SVC

from dpm_torch.training.solver import Block, solve


def block(count, signs=None, examples=None, cost=0.5, filters=10, offsets=2):
    """Vectors laid out as a component's: filters, one part's deformation, and one-hot offsets."""
    signs = torch.where(torch.rand(count) < 0.3, 1, -1) if signs is None else signs
    appearance = torch.rand(count, filters) + 0.25 * signs[:, None] * torch.randn(filters)
    # Positives move more than negatives along x, which pushes that quadratic cost against its bound.
    dx, dy = (torch.randn(count) * (1.2 + 0.6 * signs)).round(), (torch.randn(count) * (1.2 - 0.6 * signs)).round()
    octaves = torch.eye(offsets)[torch.arange(count) % offsets]
    features = torch.cat([appearance, -torch.stack([dx * dx, dx, dy * dy, dy], 1), octaves], 1)
    return Block(
        features=features,
        signs=signs,
        examples=torch.arange(count) if examples is None else examples,
        costs=torch.where(signs > 0, 2 * cost, cost),
        multipliers=torch.zeros(count),
        weights=torch.zeros(features.shape[1]),
        regularisation=torch.tensor([1.0] * filters + [10.0] * 4 + [0.0] * offsets),
        lower_bounds=torch.tensor([-np.inf] * filters + [0.01, -np.inf, 0.01, -np.inf] + [-np.inf] * offsets),
    )


def mixture():
    """Two components. Each negative example has several vectors, in both."""
    signs = torch.tensor([1] * 15 + [-1] * 45)
    return [block(60, signs, torch.cat([-1 - torch.arange(15) - 15 * k, torch.arange(45) // 3])) for k in range(2)]


def objective(blocks, weights):
    total, losses = 0.0, {}
    for one, w in zip(blocks, weights, strict=True):
        w = torch.as_tensor(w).double().cpu()
        total += 0.5 * float(one.regularisation.double() @ w**2)
        hinges = one.costs * (1 - one.signs * (one.features.double() @ w))
        for example, hinge in zip(one.examples.tolist(), hinges.tolist(), strict=True):
            losses[example] = max(losses.get(example, 0), hinge)
    return total + sum(losses.values())


def slsqp(blocks):
    """The primal with a slack for each example, by SciPy's general solver."""
    size = len(blocks[0].weights)
    examples, slots = np.unique(torch.cat([one.examples for one in blocks]), return_inverse=True)
    margins = torch.block_diag(*(one.signs[:, None] * one.features for one in blocks)).double().numpy()
    matrix = np.hstack([margins, np.eye(len(examples))[slots]])
    costs = np.zeros(len(examples))
    costs[slots] = torch.cat([one.costs for one in blocks]).numpy()
    quadratic = np.concatenate([*(one.regularisation for one in blocks), 0 * costs])
    linear = np.concatenate([np.zeros(size * len(blocks)), costs])
    lower = np.concatenate([*(one.lower_bounds for one in blocks), 0 * costs])
    result = minimize(
        lambda v: (quadratic @ v**2 / 2 + linear @ v, quadratic * v + linear),
        np.maximum(lower, 0) + 2 * (linear > 0),
        jac=True,
        bounds=[(bound, None) for bound in lower],
        constraints={"type": "ineq", "fun": lambda v: matrix @ v - 1, "jac": lambda v: matrix},
        method="SLSQP",
        options={"maxiter": 1000, "ftol": 1e-9},
    )
    assert result.success
    return result.x[: size * len(blocks)].reshape(len(blocks), size)


def on(device, blocks):
    return [Block(*(value.to(device) for value in vars(one).values())) for one in blocks]


def test_classes_solved_together_match_slsqp(device):
    classes = [mixture(), [block(80)], mixture()]
    for blocks, solution in zip(classes, solve([on(device, blocks) for blocks in classes], 5e-4), strict=True):
        expected = slsqp(blocks)
        assert any(w[10] == pytest.approx(0.01) for w in expected), "the problem should have an active bound"
        assert objective(blocks, solution.weights) == pytest.approx(objective(blocks, expected), rel=1e-3)
        assert solution.objective == pytest.approx(objective(blocks, solution.weights), rel=1e-4)
        assert all((w.cpu() >= one.lower_bounds).all() for w, one in zip(solution.weights, blocks, strict=True))


@pytest.mark.parametrize("cost", [0.001, 0.02, 1.0])
def test_a_wide_problem_matches_libsvm(cost):
    one = block(600, cost=cost, filters=2000, offsets=1)
    features = one.features.clone()
    features[:, :-1] = torch.rand(600, 40) @ torch.rand(40, 2004) / 20 + 0.1 * torch.rand(600, 2004)
    features[:, :30] += 0.02 * one.signs[:, None]
    plain = replace(one, features=features.half(), lower_bounds=torch.full((2005,), -torch.inf))
    plain.regularisation[:-1] = 1
    svm = SVC(C=cost, kernel="linear", class_weight={1: 2}, tol=1e-6).fit(plain.features[:, :-1].double(), one.signs)
    expected = objective([plain], [np.append(svm.coef_, svm.intercept_)])
    assert objective([plain], solve([[plain]])[0].weights) == pytest.approx(expected, rel=1e-3)


def test_a_warm_start_takes_fewer_iterations():
    blocks = mixture()
    [cold] = solve([blocks])
    starts = zip(blocks, cold.weights, cold.multipliers, strict=True)
    [warm] = solve([[replace(one, weights=w, multipliers=m) for one, w, m in starts]])
    assert warm.iterations < cold.iterations / 2
    assert warm.objective == pytest.approx(cold.objective, rel=2e-3)


@pytest.mark.parametrize("signs", [[1], [-1, -1], [1, -1]])
def test_degenerate_problems_stay_finite(signs):
    one = block(len(signs), torch.tensor(signs), offsets=1)
    one.features[:] = one.features[0].clone()
    [solution] = solve([[one]])
    assert solution.weights[0].isfinite().all()
    assert solution.objective == pytest.approx(objective([one], slsqp([one])), abs=2e-3)
