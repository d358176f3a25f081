"""`features=resnet` and `features=dinov2`. These download their networks."""

import json
import sys
from pathlib import Path

import pytest
import torch
from commands import read_metrics, run, small_set, tiny
from conftest import unavailable
from PIL import Image
from test_saving import pattern
from voc import copy_voc

import dpm_torch
from dpm_torch.cli import evaluate, train
from dpm_torch.data.demo import read_demo
from dpm_torch.features import backbones
from dpm_torch.features.backbones import Backbone
from dpm_torch.features.layouts import Grid
from dpm_torch.metrics.masks import mask_iou
from dpm_torch.models.class_maps import blob_box
from dpm_torch.ops.boxes import iou
from dpm_torch.training.tokens import learn_class_map

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="module")
def networks():
    try:
        for name in backbones.NETWORKS:
            backbones._network(name, torch.device("cpu"))
    except dpm_torch.InputError as error:
        unavailable(str(error))


@pytest.fixture(scope="module")
def home(tmp_path_factory, networks):
    return small_set(tmp_path_factory.mktemp("home"), 15)


def test_cells_are_read_where_they_lie_in_the_photo(monkeypatch):
    backbone, image = Backbone("dinov2", 300, 8), torch.zeros(3, 150, 200)
    centres = torch.cartesian_prod(torch.arange(5.0, 150, 10), torch.arange(5.0, 200, 10)).view(15, 20, 2)
    monkeypatch.setattr(backbone, "_run", lambda *_: {"maps": centres, "summary": torch.zeros(1)})
    monkeypatch.setattr(backbone, "project", lambda tokens: torch.nn.functional.pad(tokens, (0, 6)))
    [cells] = backbone.in_region(image, (40, 30, 140, 90), [Grid(((30, 50),), (3.0, 4.0))])  # cells of 6 x 8 pixels
    expected = torch.cartesian_prod(33 + 6 * torch.arange(10.0), 44 + 8 * torch.arange(13.0)).view(10, 13, 2)
    torch.testing.assert_close(cells[..., :2], expected)


def test_a_class_map_finds_the_boat_and_not_its_water():
    boat, water, land = torch.eye(16)[:3] * 4

    def photo(x):
        tokens = water + 0.3 * torch.randn(12, 16, 16)
        tokens[4:7, x : x + 5] += boat - water
        return tokens

    maps = learn_class_map(map(photo, range(2, 9)), land + 0.3 * torch.randn(500, 16))
    assert iou(blob_box(maps(photo(6), [0])[0], (120, 160)), torch.tensor([60, 40, 110, 70])) > 0.85


@pytest.mark.parametrize(("features", "task"), [("resnet", "scene"), ("dinov2", "scene"), ("resnet", "shape")])
def test_the_saved_model_labels_new_pictures(home, features, task):
    arguments = [own for own in tiny(task) if "baselines" not in own]
    run(train, home, *arguments, f"features={features}", "features.tokens=200", f"output_dir={features}_{task}")
    model = dpm_torch.load(home / f"{features}_{task}/model.safetensors")
    for sample in read_demo(home / "cache").only(model.classes).labelled().test[::6]:
        [found] = model([dpm_torch.read_image(sample.path)], None if task == "scene" else -1.0)
        assert model.classes[found["labels"][0]] == sample.label
        assert task == "scene" or mask_iou(found["masks"][:1], sample.masks()).max() > 0.5


def test_odd_photos_get_boxes_and_then_masks(tmp_path, networks):
    small_set(tmp_path, 6)
    for name, size in {"blank": (90, 60), "dot": (1, 1)}.items():
        Image.new("RGB", size, "grey").save(tmp_path / f"photos/road/{name}.png")
    Image.open(tmp_path / "photos/road/00.png").resize((1500, 100)).save(tmp_path / "photos/road/panorama.png")
    features = "features=resnet", "features.tokens=100"
    run(train, tmp_path, *tiny("localize"), *features, "task.instances=2", "output_dir=boxes")
    run(train, tmp_path, *tiny("shape"), *features, "dataset.annotations=boxes/annotations.json", "output_dir=masks")
    coco = json.loads((tmp_path / "masks/annotations.json").read_text())
    assert len(coco["images"]) == 7 and all(own["area"] >= 1 for own in coco["annotations"])


def test_real_boats_are_localized_without_their_boxes_and_evaluate_agrees(samples, tmp_path, networks):
    copy_voc(samples, tmp_path / "voc", {"boat": 16, "cat": 10})
    data = ["task=localize", "dataset=pascal07", "dataset.root=voc", "dataset.classes=[boat]", "task.instances=3"]
    short = ["features=dinov2", "features.tokens=400", "task.rounds.roots=[20]", "task.rounds.parts=[20]"]
    run(train, tmp_path, *data, *short, "output_dir=out")
    assert read_metrics(tmp_path / "out")["corloc"] > 0.5
    run(evaluate, tmp_path, *data, "model=out/model.safetensors", "output_dir=again")
    assert (tmp_path / "again/annotations.json").read_text() == (tmp_path / "out/annotations.json").read_text()


@pytest.mark.parametrize("name", ["scene_v3", "localizer_v3", "shape_v3"])
def test_released_models_on_pretrained_features_give_their_results(name, networks, monkeypatch):
    """Never regenerate these fixtures. The network runs in fp32 here, as on machines without bf16."""
    monkeypatch.setattr(backbones, "fastest_dtype", lambda device: torch.float32)
    monkeypatch.setattr(backbones, "_network", backbones._network.__wrapped__)
    model = dpm_torch.load(FIXTURES / f"{name}.safetensors")
    found = (
        model.instances(pattern(), [0, 1], 1)
        if name == "localizer_v3"
        else model([pattern()], 0.6 if "shape" in name else -1)[0]
    )
    found["areas"] = found.get("masks", torch.zeros(9, 1, 1)).float().mean((1, 2))
    for key, expected in json.loads((FIXTURES / f"{name}.json").read_text()).items():
        tolerance = 0.2 if key == "boxes" else 0.01
        torch.testing.assert_close(found[key][: len(expected)], torch.tensor(expected), atol=tolerance, rtol=0)


def test_cached_weights_open_without_a_connection(networks, monkeypatch):
    asked = []
    monkeypatch.setattr("timm.models._hub.hf_hub_download", lambda *arguments, **more: asked.append(arguments))
    network = backbones._network.__wrapped__("resnet", torch.device("cpu"))
    assert not asked
    torch.testing.assert_close(network.state_dict(), backbones._network("resnet", torch.device("cpu")).state_dict())


def test_without_timm_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(dpm_torch.InputError, match=r"dpm-torch\[pretrained\]"):
        backbones._network.__wrapped__("resnet", torch.device("cpu"))
