"""Agreement with voc-release5, on its own outputs."""

import json

import numpy as np
import pytest
import torch

import dpm_torch
from dpm_torch import InputError, ops
from dpm_torch.features.layouts import SlidingLayout
from dpm_torch.models.placements import cell_boxes
from dpm_torch.models.rules import PlacementRule

PHOTOS = ["demo_000034", "demo_000061", "voc_000009", "voc_000009_crop", "voc_000091_grey"]
MODELS = ["car", "person", "bicycle", "horse", "inriaperson"]
TO_HALF_OPEN = np.array([1, 1, 0, 0])


def photo(reference, name):
    return dpm_torch.read_image(reference / "images" / f"{name}.png")


def model_file(reference, name):
    return reference / "models" / f"{name}_final.mat"


@pytest.mark.parametrize("name", PHOTOS)
@pytest.mark.parametrize("cell_size", [4, 8])
def test_hog(reference, name, cell_size, device):
    expected = np.load(reference / "features" / f"{name}.npz")[f"sbin{cell_size}"][..., :31]
    found = ops.hog(photo(reference, name)[None].to(device), cell_size)[0].permute(1, 2, 0)
    np.testing.assert_allclose(found.cpu(), expected, atol=1e-5)


@pytest.mark.parametrize("case", ["out_0", "out_1"])
def test_resize(reference, case):
    expected = np.load(reference / "resize.npz")[case]
    found = ops.resize(photo(reference, "voc_000009_crop"), expected.shape[:2])
    np.testing.assert_allclose(found.permute(1, 2, 0), expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["", "_inf"])
def test_distance_transform(reference, kind):
    vectors = np.load(reference / "dt.npz")
    responses = torch.tensor(vectors[f"input{kind}"]).float().expand(4, -1, -1)
    deformations = torch.tensor(vectors["defs"]).float()
    expected = vectors[f"fast_bounded{kind}_score"]
    np.testing.assert_allclose(ops.distance_transform(responses[None], deformations)[0], expected, atol=1e-4, rtol=1e-6)

    cells = torch.tensor(np.argwhere(np.isfinite(expected)))
    placed = cells[:, 1:] - ops.best_displacements(responses, deformations, cells[:, 0], cells[:, 1:])
    positions = np.stack([vectors[f"fast_bounded{kind}_iy"], vectors[f"fast_bounded{kind}_ix"]], -1)
    np.testing.assert_array_equal(placed, positions[np.isfinite(expected)])


@pytest.mark.parametrize("name", PHOTOS)
def test_pyramid_geometry(reference, name):
    expected = json.loads((reference / "pyramid.json").read_text())["images"][name]
    plans = SlidingLayout().plan(tuple(photo(reference, name).shape[1:]))
    shapes = (np.array(expected["padded_hw"]) - 2 * np.array([expected["pady"], expected["padx"]])).tolist()
    assert [list(plan.roots.shape) for plan in plans] == shapes[10:]
    assert [list(plan.parts.shape) for plan in plans] == shapes[:-10]
    np.testing.assert_allclose([8 / plan.stride[0] for plan in plans], expected["scales"][10:])


@torch.no_grad()
def test_score_maps(reference):
    expected = np.load(reference / "pyramid_crop_car.npz")
    model = dpm_torch.load(model_file(reference, "car"))
    scored = model.search(model.pack([model.levels(photo(reference, "voc_000009_crop"))]), model.banks()[0])
    complete = scored.scores.isfinite().all(1)  # release 5 also anchors parts a little beyond its padding
    assert complete.sum() > 1000
    for level in scored.levels[complete].unique().tolist():
        rows = complete & (scored.levels == level)
        y, x = (scored.cells[rows] + torch.tensor([6, 11])).T.numpy()
        np.testing.assert_allclose(scored.scores[rows].amax(1), expected[f"score_{level + 10}"][y, x], atol=0.02)


@torch.no_grad()
@pytest.mark.parametrize("name", PHOTOS)
def test_detections(reference, name, device):
    expected = json.loads((reference / "detections" / f"{name}.json").read_text())["models"]
    model = dpm_torch.load([model_file(reference, label) for label in MODELS]).to(device)
    image = photo(reference, name)
    best, [found] = model.best_placements([image]), model([image], threshold=-1.0)
    for label, key in enumerate(MODELS):
        top = expected[key]["top50"][0]
        assert best["scores"][0, label].item() == pytest.approx(top["score"], abs=0.02)
        if top["score"] > -0.9:
            np.testing.assert_allclose(best["boxes"][0, label].cpu(), top["box"] - TO_HALF_OPEN, atol=0.01)
            np.testing.assert_allclose(best["parts"][0, label].cpu(), top["parts"] - TO_HALF_OPEN, atol=0.01)
        sure = [one for one in expected[key]["bboxpred_nms"] if one["score"] > -0.9]
        boxes, scores = (found[field][found["labels"] == label][: len(sure)].cpu() for field in ("boxes", "scores"))
        np.testing.assert_allclose(scores, [one["score"] for one in sure], atol=0.02)
        np.testing.assert_allclose(boxes, np.reshape([one["box"] for one in sure], (-1, 4)) - TO_HALF_OPEN, atol=1)


@pytest.mark.parametrize("case", [0, 1])
@pytest.mark.parametrize("overlap", [0.11, 0.21])
def test_overlap_with_a_box(reference, case, overlap):
    vectors = np.load(reference / "overlap.npz")
    expected = vectors[f"iou_{case}"] >= overlap
    cells = torch.cartesian_prod(*map(torch.arange, expected.shape)) - torch.tensor([7, 11])
    strides = torch.full((2,), float(vectors[f"cell_px_{case}"]))
    windows = cell_boxes(cells, torch.tensor(vectors[f"window_hw_{case}"]), strides)
    box = torch.tensor(vectors[f"box_{case}"] - TO_HALF_OPEN).float()
    allowed = PlacementRule(min_box_overlap=overlap).allows(windows, strides, torch.tensor(vectors["imsize_hw"]), box)
    np.testing.assert_array_equal(allowed.view(expected.shape), expected)
    assert expected.any()


def test_every_star_model_imports_and_survives_saving(reference, tmp_path):
    files = sorted(set((reference / "models").glob("*.mat")) - {model_file(reference, "person_grammar")})
    model = dpm_torch.load(files)
    assert len(model.classes) == 21
    assert sum(c.views * (1 + len(c.parts)) for c in model.components) == 20 * 54 + 18
    dpm_torch.save(model, tmp_path / "all.safetensors")
    torch.testing.assert_close(dpm_torch.load(tmp_path / "all.safetensors").state_dict(), model.state_dict())


def test_grammar_models_are_refused(reference):
    with pytest.raises(InputError, match="grammar model"):
        dpm_torch.load(model_file(reference, "person_grammar"))
