import copy
import itertools

import pytest
import slow
import torch
from models import random_component, random_dpm, random_image

from dpm_torch import DPM
from dpm_torch.features.extractors import HOG
from dpm_torch.features.layouts import FittedLayout, SlidingLayout
from dpm_torch.features.pyramid import ImageLevels, shelve
from dpm_torch.models.rules import PlacementRule
from dpm_torch.models.scoring import score_roots
from dpm_torch.ops.boxes import area
from dpm_torch.ops.tuning import Tuning


def every_placement(scored):
    return scored.place(*scored.scores.isfinite().nonzero().unbind(1))


@pytest.mark.parametrize("radius", [0, 2, 5])
def test_scores_match_their_definition(radius, device):
    model = random_dpm(radius)
    images = [model.levels(random_image(*size)) for size in [(48, 60), (41, 33)]]
    levels = [level for image in images for level in image.levels]
    moved = copy.deepcopy(model).to(device)
    for bank in moved.banks():
        scored = moved.search(moved.pack(images), bank)
        for view in (~bank.twins).nonzero()[:, 0].tolist():
            component = model.components[bank.components[view]]
            rows = scored.scores[:, view].isfinite()
            keys = zip(scored.levels[rows].tolist(), map(tuple, scored.cells[rows].tolist()), strict=True)
            expected = {
                (index, cell): score
                for index, level in enumerate(levels)
                for cell, score in slow.root_scores(level, component, model.extractor.outside, radius).items()
            }
            assert expected
            assert dict(zip(keys, scored.scores[rows, view].tolist(), strict=True)) == pytest.approx(expected, abs=1e-4)


def test_score_is_weights_times_features(device):
    model = random_dpm().to(device)
    pyramid = model.pack([model.levels(random_image()), model.levels(random_image(100, 60))])
    seen = set()
    for bank in model.banks():
        placements = every_placement(model.search(pyramid, bank))
        placements = placements[torch.randperm(len(placements))[:300]]
        for component, rows, features in placements.features():
            seen.add(component)
            weights = model.components[component].weights().flat()
            torch.testing.assert_close(features @ weights, placements.scores[rows], atol=1e-4, rtol=0)
    assert seen == {0, 1, 2, 3}


def test_a_twin_scores_the_mirrored_features_as_its_component_scores_the_originals():
    component = random_component(mirrored=True)
    model = DPM(["a"], [component], HOG(True), FittedLayout(5), PlacementRule(inside_image=True))
    image = model.levels(random_image())
    mirror = model.extractor.mirror
    flipped = ImageLevels(image.size, [v._replace(roots=mirror(v.roots), parts=mirror(v.parts)) for v in image.levels])
    plain, mirrored = (model.search(model.pack([one]), model.banks()[0]).scores for one in (image, flipped))
    torch.testing.assert_close(plain.sort(0).values, mirrored.flip(1).sort(0).values)


@torch.no_grad()
def test_results_do_not_depend_on_the_batch_or_on_other_classes():
    model, images = random_dpm(), [random_image(), random_image(50, 130), random_image(5, 5), random_image(90, 64)]
    for image, together in zip(images, model(images, threshold=0.3), strict=True):
        torch.testing.assert_close(model([image], threshold=0.3)[0], together, equal_nan=True)
    last = copy.deepcopy(model.components[3])
    last.label = 0
    [alone], [among] = DPM(["c"], [last], model.extractor, model.layout)(images[:1], 0.0), model(images[:1], 0.0)
    assert len(alone["scores"]) > 0
    for name in "boxes", "scores", "parts":
        torch.testing.assert_close(alone[name], among[name][among["labels"] == 2])


@torch.no_grad()
def test_detections_are_sorted_clipped_and_above_their_thresholds(device):
    model = random_dpm(thresholds=[0.2, -0.3, 100.0]).to(device)
    [found] = model([random_image()])
    assert set(found["labels"].tolist()) == {0, 1}
    assert (found["scores"] > model.thresholds[found["labels"]] - 1e-5).all()
    assert (found["scores"].diff() <= 0).all()
    assert found["boxes"].min() >= 0 and found["boxes"][:, 2].max() <= 90 and found["boxes"][:, 3].max() <= 72
    assert found["parts"].isfinite().all(2).sum(1).tolist() == [[2, 0][label] for label in found["labels"]]


@pytest.mark.parametrize("size", [(1, 1), (3, 200), (20, 20)])
def test_tiny_images_give_well_formed_results(size):
    [found] = random_dpm()([random_image(*size)], threshold=1000)
    assert {name: value.shape for name, value in found.items()} == {
        "boxes": (0, 4),
        "scores": (0,),
        "labels": (0,),
        "parts": (0, 3, 4),
    }


def test_an_image_outside_a_list_is_refused():
    with pytest.raises(ValueError, match="list of images"):
        random_dpm()(random_image())


def test_gradients_agree_between_the_dense_scorer_the_placements_and_finite_differences(device):
    model, image = random_dpm().to(device), random_image()
    parameters = [parameter for parameter in model.parameters() if parameter.numel()]
    placed = torch.autograd.grad(model.best_placements([image])["scores"].sum(), parameters, materialize_grads=True)
    pyramid = model.pack([model.levels(image)])
    dense = sum(score_roots(pyramid, bank, model.rule, Tuning()).scores.max() for bank in model.banks())
    torch.testing.assert_close(torch.autograd.grad(dense, parameters, materialize_grads=True), placed)

    with torch.no_grad():
        for parameter, gradient in zip(parameters, placed, strict=True):
            parameter += 1e-4 * gradient
        rise = model.best_placements([image])["scores"].sum() - dense
    assert rise.item() == pytest.approx(1e-4 * sum(g.square().sum().item() for g in placed), rel=0.02)


def test_a_dpm_learns_as_a_layer():
    model, images, labels = random_dpm(), [random_image() for _ in range(3)], torch.arange(3)
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(15):
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(model.best_placements(images)["scores"], labels)
        loss.backward()
        optimiser.step()
    assert loss < 0.3


def allowed_boxes(size, rule, layout, boxes=None):
    model = DPM(["a"], [random_component((9, 9), parts=0)], HOG(True), layout, rule)
    scored = model.search(model.pack([model.levels(random_image(*size))]), model.banks()[0], boxes=boxes)
    return every_placement(scored).root_boxes()


@pytest.mark.parametrize("size", [(256, 256), (220, 330), (600, 450), (30, 30)])
def test_scene_windows_are_squares_inside_that_cover_two_fifths(size):
    boxes = allowed_boxes(size, PlacementRule(inside_image=True, min_image_overlap=0.4), FittedLayout())
    cover, sides = area(boxes) / (size[0] * size[1]), boxes[:, 2:] - boxes[:, :2]
    assert boxes.min() >= 0 and (boxes[:, 2:] <= torch.tensor(size).flip(0) + 1e-3).all()
    assert 0.4 <= cover.min() < 0.4 * 1.25
    assert sides.min(1).values.max() == pytest.approx(min(size), rel=0.05)
    assert (sides[:, 0] / sides[:, 1] - 1).abs().max() < 0.06


@pytest.mark.parametrize("size", [(60, 300), (300, 60)])
def test_a_panorama_allows_the_largest_square_that_fits(size):
    boxes = allowed_boxes(size, PlacementRule(inside_image=True, min_image_overlap=0.4), FittedLayout())
    assert len(boxes) == 45 - 8
    torch.testing.assert_close(area(boxes), torch.full((len(boxes),), 3600.0))


@pytest.mark.parametrize(
    ("size", "box"), [((90, 90), [0, 0, 90, 90]), ((90, 130), [20, 0, 110, 90]), ((120, 90), [0, 10, 90, 100])]
)
def test_a_fixed_root_has_one_window(size, box):
    torch.testing.assert_close(
        allowed_boxes(size, PlacementRule(fixed=True), FittedLayout()), torch.tensor([box]).float()
    )


def test_box_and_image_overlap_select_among_all_sliding_windows():
    from torchvision.ops import box_iou

    size, layout, box = (150, 200), SlidingLayout(3), torch.tensor([[30.0, 20, 130, 125]])
    everything = allowed_boxes(size, PlacementRule(inside_image=True), layout)
    near = allowed_boxes(size, PlacementRule(inside_image=True, min_box_overlap=0.7), layout, box)
    large = allowed_boxes(size, PlacementRule(inside_image=True, min_image_overlap=0.4), layout)
    assert 0 < len(near) < len(everything) and 0 < len(large) < len(everything)
    torch.testing.assert_close(near, everything[box_iou(everything, box)[:, 0] >= 0.7])
    torch.testing.assert_close(large, everything[area(everything) >= 0.4 * 150 * 200])


@pytest.mark.parametrize("count", [1, 2, 60])
def test_shelved_tiles_lie_apart_on_the_canvas(count):
    tiles = [tuple(tile) for tile in torch.randint(1, 40, (count, 2)).tolist()]
    size, corners = shelve(tiles)
    canvas = torch.zeros(size)
    for (y, x), (h, w) in zip(corners, tiles, strict=True):
        canvas[y : y + h, x : x + w] += 1
    assert canvas.max() == 1 and canvas.sum() == sum(itertools.starmap(int.__mul__, tiles))
