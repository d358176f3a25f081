"""The pieces of weakly supervised localization."""

import pytest
import torch
from models import random_component, random_image

import dpm_torch
from dpm_torch import DPM, Localizer
from dpm_torch.features import stretched
from dpm_torch.features.extractors import HOG
from dpm_torch.features.layouts import SlidingLayout
from dpm_torch.features.objectness import barrier_distance, objectness
from dpm_torch.models.rules import PlacementRule
from dpm_torch.ops import hog, recrop
from dpm_torch.ops.boxes import iou
from dpm_torch.tasks.localize_views import by_label, views_of
from dpm_torch.training.discovery import Discovery, DiscoverySettings


def test_recropping_drops_plain_and_faint_surroundings(device):
    image = torch.full((3, 200, 300), 100.0, device=device) + torch.rand(3, 200, 300, device=device) * 8
    image[:, 80:120, 150:250] = 255
    box = torch.tensor([50.0, 20, 300, 170], device=device)
    torch.testing.assert_close(recrop(image, box), box.new_tensor([150, 80, 250, 120]), atol=5.1, rtol=0)
    for kept in image * 0, torch.rand_like(image) * 255:  # nothing to crop to, and nothing to crop
        assert torch.equal(recrop(kept, box), box)


def test_window_scores_are_products_with_window_features(device):
    canvas = stretched.stretched_hog(random_image(90, 130).to(device))
    filters, windows = torch.randn(3, 8, 8, 32, device=device), torch.randint(len(stretched.WINDOWS), (50,))
    expected = filters.flatten(1) @ stretched.window_features(canvas, windows.to(device)).flatten(1).T
    torch.testing.assert_close(stretched.window_scores(canvas, filters)[:, windows], expected, atol=1e-4, rtol=0)


def test_a_stretched_window_has_the_hog_of_its_box():
    image = random_image(192, 192)
    window = (stretched.WINDOWS - torch.tensor([2, 5, 10, 13]) / 16).abs().sum(1).argmin()
    features = stretched.window_features(stretched.stretched_hog(image), window[None])[0, ..., :31]
    direct = hog(image[None], 12, keep_border=True)[0].permute(1, 2, 0)
    assert (features - direct[5:13, 2:10]).abs().mean() < (features - direct[5:13, 3:11]).abs().mean() / 4


def test_the_barrier_is_the_step_into_an_enclosed_region(device):
    maps = torch.zeros(2, 12, 14, device=device)
    maps[:, 3:9, 3:10], maps[:, 4:8, 4:9] = 5, 1
    maps[1, 5, :4] = 1  # a door, and a path from it to the border
    distances = barrier_distance(maps)
    assert distances[0, 3:9, 3:10].unique().tolist() == [5] and distances[0].count_nonzero() == 42
    assert distances[1, 4:8, 4:9].unique().tolist() == [0]


def test_objectness_finds_a_lone_object_and_survives_a_blank_photo(device):
    thumbnails = torch.full((2, 3, 96, 96), 0.3, device=device)
    thumbnails[0, 0, 20:50, 30:84] = 1
    priors = objectness(thumbnails, stretched.SPANS.to(device)).cpu()
    assert priors.isfinite().all()
    assert iou(stretched.WINDOWS[priors[0].argmax()] * 96, torch.tensor([30, 20, 84, 50])) > 0.7


def test_discovery_prefers_what_the_photos_share_to_what_stands_out(device):
    def photo(number):
        image, (x, y) = torch.rand(3, 120, 160) * 0.05 + 0.3, torch.randint(6, 22, (2,)).tolist()
        width, height = torch.randint(44, 58, (2,)).tolist()
        v, u = torch.meshgrid(torch.linspace(-1, 1, height), torch.linspace(-1, 1, width), indexing="ij")
        image[:, y : y + height, x : x + width] += 0.3 * (u.hypot(v) < 1) * ((u.hypot(v) * 3).floor() + 1).remainder(2)
        if number % 4 == 0:
            image[:, 50:105, 95:150] = random_image(55, 55) / 255 + torch.tensor([0.5, -0.3, 0.5])[:, None, None]
        return image.clamp(0, 1).to(device), (x, y, x + width, y + height)

    images, truth = zip(*map(photo, range(12)), strict=True)
    background = [random_image(120, 160).to(device) for _ in range(8)]

    def found(rounds):
        discovery = Discovery(background, DiscoverySettings(rounds, objectness=2, aspect=1, bands=0.5))
        return (iou(discovery.boxes(images.__getitem__, [None] * 12, 1).cpu(), torch.tensor(truth)) >= 0.5).sum()

    assert found(rounds=0) <= 9 and found(rounds=4) == 12


def test_a_pose_is_one_view_of_the_shared_model():
    components = [random_component(size, label=k, mirrored=True) for size, k in (((3, 4), 0), ((4, 3), 0), ((3, 3), 1))]
    for component in components:
        component.box_coefficients.normal_(0, 0.01)
    shared = DPM(["a-left", "b"], components, HOG(), SlidingLayout(2), thresholds=[-0.7, -0.6])
    split = by_label(shared, views_of({"a-left": "a-right", "a-right": "a-left", "b": "b"}))
    assert split.thresholds.tolist() == pytest.approx([-0.7, -0.7, -0.6])
    sides = set()
    for image in (random_image() for _ in range(8)):
        whole, apart = Localizer([shared], 1).locate(image, [0, 1]), Localizer([split], 1).locate(image, [0, 1, 2])
        columns = [int(apart.scores[0, :2].argmax()), 2]
        torch.testing.assert_close((apart.scores[:, columns], apart.boxes[:, columns]), (whole.scores, whole.boxes))
        sides.add(columns[0])
    assert sides == {0, 1}


def random_localizer():
    rules = PlacementRule(inside_image=True, min_image_overlap=0.4), PlacementRule()
    layouts = SlidingLayout(4, resolution=80), SlidingLayout(2, stretches=(0.8, 1.25))
    stages = [
        DPM(["a", "b"], [random_component((4, 5), label=k) for k in (0, 1)], HOG(True), layout, rule)
        for layout, rule in zip(layouts, rules, strict=True)
    ]
    return Localizer(stages, 0.9)


def test_a_stage_in_which_no_window_fits_answers_with_the_whole_photo():
    located = random_localizer().locate(random_image(40, 400), [1])
    assert located.boxes[0, 0].tolist() == [0, 0, 400, 40]
    assert located.scores.isfinite().flatten().tolist() == [False, True]


@pytest.mark.parametrize("half", [False, True])
def test_a_localizer_is_saved_whole(tmp_path, half):
    model, image = random_localizer(), random_image()
    model.dpm.trained_on = torch.tensor([3, -5])
    dpm_torch.save(model, tmp_path / "m.safetensors", half=half)
    loaded = dpm_torch.load(tmp_path / "m.safetensors")
    assert loaded.dpm.trained_on.tolist() == [3, -5] and loaded.dpm.layout == model.dpm.layout
    torch.testing.assert_close(loaded.locate(image, [1, 0]), model.locate(image, [1, 0]), atol=2e-3 * half, rtol=0)
    assert dpm_torch.load([tmp_path / "m.safetensors"] * 2).classes == ["a", "b"] * 2
