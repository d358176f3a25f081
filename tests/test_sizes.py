"""Large photos, and small or thin boxes."""

import copy
import io
import random
import warnings

import pytest
import skimage.data
import torch
from commands import read_boxes, read_metrics, run, tiny, write_true_boxes
from models import random_dpm, random_image, random_shape_model
from PIL import Image, ImageDraw
from pycocotools import mask as coco_masks
from torchvision.transforms.functional import pil_to_tensor

import dpm_torch
from dpm_torch.cli import predict, train
from dpm_torch.errors import Notice
from dpm_torch.features.layouts import USUAL_PIXELS, SlidingLayout
from dpm_torch.ops import resampling
from dpm_torch.ops.boxes import iou


def cameraman(side):
    return Image.fromarray(skimage.data.camera()).resize((side, side)).convert("RGB")


@pytest.mark.parametrize("size", [(6000, 8000), (4000, 3000), (1000, 1400), (900, 16000), (375, 500)])
def test_the_finest_level_has_the_usual_number_of_pixels_at_most(size):
    finest = SlidingLayout().plan(size)[0]
    pixels = finest.roots.shape[0] * finest.roots.shape[1] * 64
    assert 0.85 < pixels / min(USUAL_PIXELS, size[0] * size[1]) < 1.05
    assert [cells * stride for cells, stride in zip(finest.roots.shape, finest.stride, strict=True)] == pytest.approx(
        size, rel=0.03
    )


@pytest.mark.parametrize("size", [(375, 500), (3000, 4000)])
@pytest.mark.parametrize("resolution", [None, 400, 500])
def test_the_extra_octave_is_kept_at_any_resolution(size, resolution):
    layout = SlidingLayout(resolution=resolution)
    assert layout.plan(size, -1)[0].stride[0] == pytest.approx(layout.plan(size)[0].stride[0] / 2)


def test_a_large_image_is_resized_in_strips_to_the_same_values(monkeypatch):
    image = random_image(131, 203)
    whole = resampling.resize(image, (40, 57))
    monkeypatch.setattr(resampling, "_LARGE", 0)
    monkeypatch.setattr(resampling, "_STRIP", 9000)
    torch.testing.assert_close(resampling.resize(image, (40, 57)), whole)


@torch.no_grad()
def test_a_large_photo_gives_the_small_ones_object_in_its_own_pixels_and_says_so_once():
    model, large = dpm_torch.load("person"), pil_to_tensor(cameraman(3072))
    [small] = model([pil_to_tensor(cameraman(512))])
    with pytest.warns(Notice, match="as if their long side had 692") as notices:
        found, _ = model([large, large])
    assert len(notices) == 1 and len(found["boxes"]) < 10 and iou(found["boxes"][0], 6 * small["boxes"][0]) > 0.8
    ours, theirs = found["masks"][0, 3::6, 3::6], small["masks"][0]
    assert (ours & theirs).sum() > 0.8 * (ours | theirs).sum()
    with warnings.catch_warnings(action="error", category=Notice):
        [chosen] = dpm_torch.load("person")([large], resolution=512)
    assert iou(chosen["boxes"][0], 6 * small["boxes"][0]) > 0.95


def test_the_command_takes_a_resolution(tmp_path):
    (tmp_path / "photos").mkdir()
    for name in "ab":
        (wide := Image.new("RGB", (4001, 2001), "grey")).paste(cameraman(2000), (2000, 0))
        wide.save(tmp_path / f"photos/{name}.jpg")
    arguments = "model=person", "images=photos", "threshold=0", "compile=false"
    assert run(predict, tmp_path, *arguments, "output_dir=usual").count("searched at a smaller size") == 1
    assert "smaller size" not in run(predict, tmp_path, *arguments, "resolution=60", "output_dir=coarse")
    best = read_boxes(tmp_path / "usual")["annotations"][0]
    with pytest.warns(Notice):  # Python decodes the whole photo, and the command half of it
        [found] = dpm_torch.load("person")([dpm_torch.read_image(tmp_path / "photos/a.jpg")], 0.0)
    x, y, width, height = best["bbox"]
    assert 2400 < x + width / 2 < 3000 and iou(torch.tensor([x, y, x + width, y + height]), found["boxes"][0]) > 0.9
    ours, theirs = torch.from_numpy(coco_masks.decode(best["segmentation"])) > 0, found["masks"][0]
    assert (ours & theirs).sum() > 0.9 * (ours | theirs).sum()
    assert read_boxes(tmp_path / "coarse")["annotations"] == []
    red, green, _ = Image.open(tmp_path / "usual/drawn/a.jpg").getpixel((960, 320))  # his coat
    assert red > green + 50


def test_masks_are_whole_only_when_they_are_read_however_that_is_done():
    def saved(found):
        torch.save(found, content := io.BytesIO())
        return torch.load(io.BytesIO(content.getvalue()))

    model, image = random_shape_model(), random_image()
    ways = dict, copy.deepcopy, saved, lambda f: f.copy(), lambda f: {} | f, lambda f: dict(f.items()), lambda f: {**f}
    for way in (*ways, lambda f: {"masks": f.get("masks")}, lambda f: {"masks": f.pop("masks")}):
        [found] = model([image], 0.3)
        assert isinstance(found, dict) and "masks" in found and dict.get(found, "masks") is None
        masks = way(found)["masks"]
        assert masks.shape == (len(found["boxes"]), 72, 90)
        assert masks.sum((1, 2)).tolist() == [crop.sum() for crop in found.cropped_masks.crops] != []


def ladders(folder, photo_size, box_size, count=15):
    """Photos with one ladder each, among clutter."""
    rng, boxes = random.Random(0), {}
    (folder / "photos").mkdir()
    for number in range(count):
        pen = ImageDraw.Draw(photo := Image.new("L", photo_size, rng.randint(150, 230)))
        for _ in range(10):
            x, y = (rng.uniform(0, side) for side in photo_size)
            pen.line((x, y, x + rng.uniform(-40, 40), y + rng.uniform(-40, 40)), 110)
        x, y = (rng.randint(0, side - length) for side, length in zip(photo_size, box_size, strict=True))
        box = x, y, x + box_size[0], y + box_size[1]
        pen.rectangle((x, y, box[2] - 1, box[3] - 1), 255, 0, max(min(box_size) // 6, 1))
        pen.line(box, 0, max(min(box_size) // 8, 1))
        photo.save(folder / f"photos/{number}.png")
        boxes[f"{number}.png"] = [("ladder", box)]
    write_true_boxes(folder / "boxes.json", folder / "photos", boxes)
    return folder


@pytest.mark.parametrize(
    ("photo_size", "box_size"),
    [
        ((160, 120), (17, 51)),
        ((100, 80), (14, 14)),
        ((900, 240), (771, 61)),
        ((800, 70), (771, 61)),
        ((160, 700), (20, 600)),
        ((2400, 500), (60, 60)),
    ],
)
def test_sets_of_small_or_thin_boxes_train(tmp_path, photo_size, box_size):
    ladders(tmp_path, photo_size, box_size)
    levels = "task.levels_per_octave={detection:6,relabelling:5,mining:2}"
    run(train, tmp_path, *tiny("detect"), levels, "dataset.hold_out=0.3", "task.svm.cache_size=300", "output_dir=out")
    assert read_metrics(tmp_path / "out")["ap"] > 0.7
    [truth] = (
        dpm_torch.read_dataset("coco", tmp_path / "photos", annotations=tmp_path / "boxes.json").train[0].instances
    )
    [found] = dpm_torch.load(tmp_path / "out/model.safetensors")([dpm_torch.read_image(tmp_path / "photos/0.png")])
    assert iou(found["boxes"][0], torch.tensor(truth.box)) > 0.5


def test_joined_models_search_the_levels_that_any_of_them_needs(tmp_path):
    layouts = SlidingLayout(2, enlargement=2), SlidingLayout(2, resolution=3000), SlidingLayout(2, min_cells=3)
    for number, layout in enumerate(layouts):
        (model := random_dpm()).layout = layout
        dpm_torch.save(model, tmp_path / f"{number}.safetensors")
    assert dpm_torch.load(sorted(tmp_path.iterdir())).layout == SlidingLayout(2, 8, (1.0,), 3000, 2, 3)
