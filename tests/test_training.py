import itertools

import pytest
import torch
from models import random_component, random_image

from dpm_torch import DPM
from dpm_torch.features.extractors import HOG
from dpm_torch.features.layouts import FittedLayout, SlidingLayout
from dpm_torch.models.component import Component
from dpm_torch.models.initialisation import place_parts, root_size, with_parts
from dpm_torch.models.rules import PlacementRule
from dpm_torch.ops.boxes import iou
from dpm_torch.training.baselines import fit_kernel_svm, k_means
from dpm_torch.training.examples import ClassExamples, Vectors
from dpm_torch.training.latent_svm import LatentSVM, fit
from dpm_torch.training.mining import Positive, Problem
from dpm_torch.training.priors import Prior
from dpm_torch.training.settings import SVMSettings


def settings(**changes):
    usual = {"cost": 0.02, "positive_weight": 2, "deformation_regularisation": 10, "smoothing": 0}
    return SVMSettings(
        **usual | {"cache_size": 600, "windows_per_image": 4, "solves_per_round": 6, "tolerance": 1e-3} | changes
    )


def random_problem(device):
    components = [random_component((3, 3), label=label, mirrored=bool(label)) for label in (0, 0, 1)]
    model = DPM(["a", "b"], components, HOG(True), FittedLayout(3), PlacementRule(inside_image=True)).to(device)
    pyramids, labels = [model.levels(random_image(48, 56)) for _ in range(12)], torch.arange(12) % 2
    positives = [Positive(image, label) for image, label in enumerate(labels.tolist())]
    negatives = labels[:, None] != torch.arange(2)
    return model, Problem(pyramids.__getitem__, positives, negatives, model.rule, model.rule, [torch.arange(12)])


@torch.no_grad()
def true_objective(model, problem, svm):
    """The latent SVM's objective, with a hinge for every allowed window of every negative image."""
    total = sum(
        (
            c.root.square().sum()
            + c.parts.square().sum()
            + svm.deformation_regularisation * c.deformations.square().sum()
        )
        / 2
        for c in model.components
    )
    for image, label in itertools.product(range(12), range(2)):
        scores = model.search(model.pack([problem.levels(image)]), model.banks([label])[0]).by_class()[0]
        if problem.negatives[image, label]:
            total += svm.cost * (1 + scores).clamp(min=0).sum()
        else:
            total += svm.cost * svm.positive_weight * (1 - scores.max()).clamp(min=0)
    return total.item()


def test_mining_converges_on_the_objective_over_every_window(device):
    model, problem = random_problem(device)
    start = true_objective(model, problem, settings())
    svm = LatentSVM(model, problem, settings(), rounds=25)
    fit(svm)
    reached = true_objective(model, problem, settings())
    assert reached < start / 10
    assert svm.summary["objective"] == pytest.approx(reached, rel=0.01)
    assert (svm.summary["positives"], svm.summary["relabelled_positives"]) == (12, 0)
    assert all((c.deformations[:, ::2] >= 0.001).all() for c in model.components)
    assert model.device.type == device.type


def test_the_cache_stays_bounded():
    model, problem = random_problem("cpu")
    svm = LatentSVM(model, problem, settings(cache_size=10), rounds=3)
    fit(svm)
    assert svm.summary["mined_negatives"] > 20 >= svm.summary["cached_negatives"]


def test_a_waiting_cache_keeps_its_hardest_negatives():
    component = random_component()
    cache, scores = ClassExamples({0: component}, settings(cache_size=20)), torch.randperm(60).float()
    for rows in torch.arange(60).split(20):
        features = torch.rand(20, len(component.weights().flat()))
        cache.add_negatives(0, Vectors(features, rows, rows, scores[rows], torch.zeros(20)))
    assert cache.floors == {0: pytest.approx(50)}
    assert sorted(scores[cache.blocks()[0].examples].tolist()) == list(range(50, 60))


def test_a_detector_learns_from_boxes():
    def picture(with_object):
        image, (x, y) = random_image(96, 112) // 3, torch.randint(8, 50, (2,)).tolist()
        if with_object:
            image[:, y + 4 : y + 36, x + 4 : x + 36] = 250
            image[:, y + 14 : y + 26, x + 14 : x + 26] = 0
        return image, (x, y, x + 40.0, y + 40.0)

    model = DPM(["frame"], [Component(torch.zeros(5, 5, 32), padding=(1, 1))], HOG(), SlidingLayout(3))
    images, boxes = zip(*(picture(index < 10) for index in range(16)), strict=True)
    positives = [Positive(index, 0, box=boxes[index]) for index in range(10)] + [Positive(0, 0, box=(0, 0, 4, 90))]
    pyramids, negatives = [model.levels(image) for image in images], torch.arange(16)[:, None] >= 10
    rules = PlacementRule(min_box_overlap=0.6), PlacementRule()
    svm = LatentSVM(
        model, Problem(pyramids.__getitem__, positives, negatives, *rules, [torch.arange(10, 16)]), settings(), 4
    )
    fit(svm)
    assert svm.summary["positives"] == 10  # no window fits the thin box
    image, box = picture(True)
    assert iou(model([image])[0]["boxes"][0], torch.tensor(box)) > 0.5


def test_smoothing_applies_the_stated_covariance():
    component = random_component((3, 4), parts=2, part_size=(3, 2))
    prior, spike = Prior(component, 10, smoothing=0.6), torch.zeros_like(component.weights().flat())
    component.set_weights(spike)
    with torch.no_grad():
        component.parts[1, 0, 1, 5] = component.deformations[0, 0] = 1
    component.set_weights(prior.smooth(prior.smooth(component.weights().flat()[None]))[0])
    expected = 0.6 * torch.exp(-torch.tensor([[1.0, 0], [2, 1], [5, 4]]) / 2) + torch.tensor([[0, 0.4], [0, 0], [0, 0]])
    torch.testing.assert_close(component.parts[1, ..., 5], expected)
    assert component.weights().flat().abs().sum().item() == pytest.approx(expected.sum().item() + 1, abs=1e-4)


def test_parts_cover_the_energy():
    energy = torch.zeros(12, 14)
    energy[1:4, 2:5], energy[7:10, 9:12], energy[8:11, 0:3] = 3, 2, 1
    assert place_parts(energy, 3, (3, 3), torch.Generator()) == [(1, 2), (7, 9), (8, 0)]


def test_moving_parts_improves_on_the_greedy_layout():
    energy = torch.tensor([[2.0, 3, 3, 2.5]])  # greedy takes the middle, and then covers only three cells
    assert sorted(place_parts(energy, 2, (1, 2), torch.Generator())) == [(0, 0), (0, 2)]


def test_parts_start_as_in_release_5():
    root = torch.zeros(5, 6, 32)
    root[1:3, 3:5, 7], root[3:, :2, 7] = 1, -5  # negative weights carry no energy
    star = with_parts(Component(root, label=3, mirrored=True), 1, (4, 4), torch.Generator())
    assert star.anchors.tolist() == [[2, 6]] and (star.label, star.mirrored) == (3, True)
    assert star.parts.norm().item() == pytest.approx(0.1)
    torch.testing.assert_close(star.deformations.detach(), torch.tensor([[0.01, 0, 0.01, 0]]))


def test_the_root_takes_the_commonest_aspect():
    boxes = torch.tensor([[0.0, 0, 200, 100]] * 5 + [[0, 0, 100, 300]] * 2)
    assert root_size(boxes) == (6, 13)  # 5,000 pixels at an aspect of exp(-0.7) are 49.8 x 100.3


@pytest.mark.parametrize("sharpness", [2.0, None])
def test_kernel_svms_separate_rings(sharpness):
    labels, angles = torch.arange(400) % 3, torch.rand(400) * 2 * torch.pi
    points = 5 + (1 + 1.5 * labels[:, None]) * torch.stack([angles.cos(), angles.sin()], 1)
    svm = fit_kernel_svm(points[:300], labels[:300], 100.0, sharpness)
    assert (svm(points[300:]).argmax(1) == labels[300:]).float().mean() > 0.9


def test_k_means_leaves_no_cluster_empty():
    centres, clusters = k_means(torch.tensor([[1.0], [1], [1], [5]]), 3, seed=0)
    assert centres[clusters].flatten().tolist() == [1, 1, 1, 5] and len(centres) == 2
