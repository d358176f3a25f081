"""The pieces of detector training and scoring, against slow obvious versions."""

import itertools
import math

import pytest
import torch
from models import random_component, random_dpm, random_image

from dpm_torch import DPM
from dpm_torch.features.extractors import HOG
from dpm_torch.features.layouts import SlidingLayout
from dpm_torch.features.store import Store
from dpm_torch.metrics.detection import HIT, IGNORED, MISS, Ranking, is_localized, match
from dpm_torch.models.initialisation import aspect_groups, left_right_clusters, root_size
from dpm_torch.models.placements import cell_boxes
from dpm_torch.models.rules import PlacementRule
from dpm_torch.ops.boxes import area, clip_boxes, intersection, iou, nms, predict_boxes, prediction_inputs
from dpm_torch.training.calibration import fit_box_prediction
from dpm_torch.training.mining import Objects, Positive, Problem, avoid_objects, place_positives
from dpm_torch.training.targets import cut_out, warped_features
from dpm_torch.training.team import Team
from dpm_torch.training.whitening import Background, Whitener


def random_boxes(count, side=40):
    corners = torch.randint(side, (count, 2))
    return torch.cat([corners, corners + torch.randint(side // 2, side, (count, 2))], 1).float()


def slow_outcomes(boxes, truth, ignored):
    """As VOC's development kit judges, on boxes that count from 1 and include their last pixel."""

    def overlap(a, b):
        width, height = (max(min(a[i + 2], b[i + 2]) - max(a[i], b[i]) + 1, 0) for i in (0, 1))
        return width * height / (sum((c[2] - c[0] + 1) * (c[3] - c[1] + 1) for c in (a, b)) - width * height)

    boxes, truth = ((own + torch.tensor([1, 1, 0, 0])).tolist() for own in (boxes, truth))
    taken = set()
    for box in boxes:
        overlaps = [overlap(box, own) for own in truth]
        if max(overlaps, default=0) < 0.5:
            yield MISS
        elif ignored[nearest := overlaps.index(max(overlaps))]:
            yield IGNORED
        else:
            yield MISS if nearest in taken else HIT
            taken.add(nearest)


@pytest.mark.parametrize("objects", [0, 1, 6])
def test_matching_is_vocs(objects):
    seen = set()
    for _ in range(20):
        boxes, truth, ignored = random_boxes(40), random_boxes(objects), torch.rand(objects) < 0.3
        expected = list(slow_outcomes(boxes, truth, ignored))
        assert match(boxes, truth, ignored).tolist() == expected
        seen.update(expected)
    assert len(seen) == (3 if objects else 1)


def test_an_overlap_of_exactly_one_half_counts():
    truth = torch.tensor([[0.0, 0, 10, 10]])
    assert is_localized(torch.tensor([[0.0, 0, 10, 5], [0, 0, 10, 4.9]]), truth).tolist() == [True, False]


def average_precision(outcomes, objects):
    return Ranking.of(-torch.arange(len(outcomes)), torch.tensor(outcomes), objects).average_precision()


def test_average_precision():
    assert average_precision([HIT] * 3, 10) == pytest.approx(4 / 11)  # a recall of 3/10 reaches 0.3
    assert average_precision([HIT, IGNORED, MISS, HIT], 2) == pytest.approx((6 + 5 * 2 / 3) / 11)
    assert average_precision([MISS, HIT, HIT], 2) == pytest.approx(2 / 3)  # later precision counts for lower recalls
    assert average_precision([], 2) == 0 and math.isnan(average_precision([MISS], 0))


def test_a_limit_keeps_the_best_windows_however_the_pyramid_is_split(monkeypatch):
    model, images = random_dpm().only(["a"]), [random_image(), random_image(60, 70)]
    for component in model.components:
        component.box_coefficients.normal_(0, 0.2)
    results = model(images, -math.inf, limit=25)
    for image, found, thinned in zip(images, results, model(images, -math.inf, 25, benchmark=True), strict=True):
        scored = model.search(model.pack([model.levels(image)]), model.banks()[0])
        scores, views = scored.by_class()
        windows = scores[:, 0].topk(25).indices
        placed = scored.place(windows, views[windows, 0])
        boxes = placed.predicted_boxes()
        visible = (boxes[:, 2:] > boxes[:, :2]).all(1)
        torch.testing.assert_close(found["boxes"], boxes[visible][nms(boxes[visible], placed.scores[visible])])
        first = nms(placed.windows(), placed.scores)
        first = placed[first[visible[first]]]
        torch.testing.assert_close(thinned["scores"], first.scores[nms(first.predicted_boxes(), first.scores)])
    monkeypatch.setattr(DPM, "batch_cells", 50)
    torch.testing.assert_close(model(images, -math.inf, limit=25), results)


def test_only_keeps_each_classs_detections():
    model, images = random_dpm(thresholds=[0.1, 0.2, 0.3]), [random_image()]
    [whole], [part] = model(images), model.only(["c", "a"])(images)
    assert model.classes == ["a", "b", "c"] and (part["labels"] == 0).any()
    for old, new in (2, 0), (0, 1):
        torch.testing.assert_close(part["boxes"][part["labels"] == new], whole["boxes"][whole["labels"] == old])


@pytest.mark.parametrize("crowd", [False, True])
def test_mining_avoids_a_classs_own_objects_only(device, crowd):
    components = [random_component(label=label, mirrored=True, padding=(2, 2)) for label in (0, 1)]
    model = DPM(["a", "b"], components, HOG(), SlidingLayout(2)).to(device)
    scored = model.search(model.pack([model.levels(random_image()) for _ in range(2)]), model.banks()[0])
    before, box = scored.scores.clone(), torch.tensor([[0.0, 10, 40, 40]], device=device)
    avoid_objects(scored, 1, Objects(torch.tensor([1]), box, torch.tensor([crowd])))
    windows = cell_boxes(scored.cells, scored.bank.root_sizes[0], scored.pyramid.strides[scored.levels])
    windows = clip_boxes(windows, torch.tensor([72, 90]))
    overlaps = intersection(windows, box) / area(windows) if crowd else iou(windows, box)
    near = (overlaps >= 0.3) & (scored.pyramid.images[scored.levels] == 1)
    assert near.any()
    assert torch.equal(scored.scores, before.masked_fill(near[:, None] & (scored.bank.labels == 1), -torch.inf))


def test_a_positive_keeps_its_given_view():
    model = DPM(["a"], [random_component(mirrored=True)], HOG(), SlidingLayout(2))
    levels, rule = model.levels(random_image()), PlacementRule()
    positives = [Positive(0, 0, twin=twin) for twin in (False, True, None)]
    [(_, placed)] = place_positives(model, Problem(lambda _: levels, positives, None, rule, rule, []), 0, Team())
    assert placed.views[:2].tolist() == [0, 1] and placed.scores[2] == placed.scores[:2].max()


def test_a_cutout_keeps_every_level_on_which_a_root_can_overlap():
    layout, roots, size = SlidingLayout(4, stretches=(0.8, 1.25)), [(4, 7), (6, 5)], (170, 200)
    kept = dropped = 0
    for box in clip_boxes(random_boxes(30, 110), torch.tensor(size)).tolist():
        (left, top, right, bottom), own, plans = cut_out(size, box, roots, layout, 0.7)
        shape = torch.tensor([bottom - top, right - left])
        assert own[0] + left == box[0] and own[3] + top == box[3]
        for plan, root in itertools.product(layout.plan(shape.tolist()), roots):
            cells = torch.cartesian_prod(*(torch.arange(-1, side) for side in plan.roots.shape))
            windows = cell_boxes(cells, torch.tensor(root), torch.tensor(plan.stride))
            inside = (windows == clip_boxes(windows, shape)).all(1)
            if (iou(windows[inside], torch.tensor(own)) >= 0.7).any():
                assert plan in plans
                kept += 1
            dropped += plan not in plans
    assert kept > 10 and dropped > kept


def test_warping_a_box_of_the_roots_size_changes_nothing():
    image, hog = random_image(96, 112), HOG(True)
    whole = hog(image, [SlidingLayout().plan((96, 112))[0].roots])[0]
    warped = warped_features(image, (16, 24, 80, 72), (6, 8), hog)
    torch.testing.assert_close(warped[1:-1, 1:-1], whole[4:8, 3:9], atol=1e-5, rtol=0)
    assert warped_features(image, (0, 0, 3, 96), (6, 8), hog).shape == (6, 8, 32)


def test_stretched_levels_have_stretched_windows_and_a_resolution_drops_fine_ones():
    plans = SlidingLayout(2, stretches=[0.25, 1]).plan((160, 320))
    assert [(plan.stride, plan.roots.shape, plan.parts.shape) for plan in plans[:2]] == [
        ((16, 4), (10, 80), (20, 160)),
        ((8, 8), (20, 40), (40, 80)),
    ]
    assert SlidingLayout(2, resolution=160).plan((160, 320)) == SlidingLayout(2).plan((160, 320))[2:]
    assert len(SlidingLayout(2, resolution=64).plan((50, 5000))) == 1


def test_aspect_groups_and_the_mean_aspect():
    boxes = torch.tensor([[0.0, 0, width, 100] for width in (100, 400, 50, 200, 300, 150)])
    assert [group.tolist() for group in aspect_groups(boxes, 2)] == [[1, 4, 3], [5, 0, 2]]
    assert root_size(boxes, mean_aspect=True) == (6, 13)  # 5,000 pixels at 2:1 are 100 x 50


def test_clustering_turns_all_windows_one_way(device):
    mirror, turned = HOG().mirror, torch.rand(40, device=device) < 0.5
    windows = torch.rand(3, 4, 32, device=device) + torch.rand(40, 3, 4, 32, device=device) * 2
    windows[turned] = mirror(windows[turned])
    swap = left_right_clusters(windows, mirror(windows), torch.Generator())
    assert len((swap ^ turned).unique()) == 1


def test_the_background_covariance_is_that_of_pairs_of_cells(device):
    maps = [torch.rand(h, w, 3, device=device).cumsum(1) for h, w in ((5, 7), (6, 4))]
    background = Background(maps)
    covariance, centred = background.covariance((2, 3)).view(2, 3, 3, 2, 3, 3), [own - background.mean for own in maps]
    first = torch.cat([own[:-1, 2:].flatten(0, 1) for own in centred])  # the second lies one down and two to the left
    second = torch.cat([own[1:, :-2].flatten(0, 1) for own in centred])
    torch.testing.assert_close(covariance[0, 2, :, 1, 0], first.T @ second / len(first), atol=1e-5, rtol=0)


def test_a_whitened_filter_is_the_linear_discriminant(device):
    background, windows = Background(list(torch.rand(9, 12, 12, 3, device=device))), torch.rand(5, 2, 3, 3) + 0.2
    whitener, windows = Whitener(background, (2, 3), ridge=0.02), windows.to(device)
    weights, offset = whitener.detector(windows)
    covariance = background.covariance((2, 3)) + 0.02 * torch.eye(18, device=device)
    expected = torch.linalg.solve(covariance, (windows.mean(0) - background.mean).flatten())
    assert torch.cosine_similarity(weights.flatten(), expected, 0).item() == pytest.approx(1)
    scores = [((own * weights).sum() + offset).item() for own in (windows.mean(0), background.mean)]
    assert scores == pytest.approx([1, -3], abs=1e-4)


def test_box_prediction_learned_on_one_view_holds_in_its_mirror():
    def mirrored(boxes):
        return boxes[..., [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1])

    windows, filters = random_boxes(300), random_boxes(900).view(300, 3, 4)
    truth = predict_boxes(windows, filters, torch.randn(4, 7).expand(300, 4, 7) * 0.1)
    twins = torch.arange(300) % 3 == 0
    for boxes in windows, filters, truth:
        boxes[twins] = mirrored(boxes[twins])
    inputs, sides = prediction_inputs(windows, filters)
    fitted = fit_box_prediction(inputs, (truth - windows) / sides, twins)
    torch.testing.assert_close(predict_boxes(windows, filters, fitted[twins.long()]), truth, atol=0.02, rtol=0)


def test_a_store_keeps_the_first_values_that_fit():
    store, computed = Store(5, len), []
    for word in ["ab", "cd", "ef"] * 2:
        assert store.get(word, lambda: computed.append(word) or word) == word  # noqa: B023
    assert computed == ["ab", "cd", "ef", "ef"]
