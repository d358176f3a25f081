"""Classes that are their own mirror image, another class's, or neither."""

import random
from pathlib import Path

import matplotlib
import pytest
import torch
from commands import read_metrics, run, tiny, write_true_boxes
from PIL import Image, ImageDraw, ImageFont
from torchvision.transforms.functional import pil_to_tensor

import dpm_torch
from dpm_torch.cli import train
from dpm_torch.training.mirrors import find_mirrors
from dpm_torch.training.team import Team

FONT = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans-Bold.ttf")


def sign(letter, rng, flipped=False):
    """A letter somewhere among clutter, and its box."""
    picture = Image.new("RGB", (176, 160), tuple(rng.randint(150, 255) for _ in range(3)))
    pen = ImageDraw.Draw(picture)
    for _ in range(6):
        x, y = rng.uniform(0, 176), rng.uniform(0, 160)
        pen.line((x, y, x + rng.uniform(-40, 40), y + rng.uniform(-40, 40)), "grey", 1)
    text = {"xy": (rng.uniform(55, 120), rng.uniform(60, 100)), "text": letter, "anchor": "mm"}
    text["font"] = ImageFont.truetype(FONT, rng.randint(95, 120))
    pen.text(**text, fill="black")
    x1, y1, x2, y2 = pen.textbbox(**text)
    return (
        (picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT), (176 - x2, y1, 176 - x1, y2))
        if flipped
        else (picture, (x1, y1, x2, y2))
    )


def signs(folder, classes, count=20):
    """Class folders and their true boxes. `classes` gives each one's letter, and whether that is flipped."""
    rng, boxes = random.Random(0), {}
    for name, (letter, flipped) in classes.items():
        (folder / "photos" / name).mkdir(parents=True)
        for number in range(count):
            picture, box = sign(letter, rng, flipped)
            picture.save(folder / f"photos/{name}/{number}.png")
            boxes[f"{name}/{number}.png"] = [(name, box)]
    write_true_boxes(folder / "boxes.json", folder / "photos", boxes)
    return folder


@pytest.mark.parametrize("boxed", [False, True])
def test_the_photos_decide_and_not_the_names(boxed):
    rng = random.Random(1)
    drawn = {"east": "F", "west": "F", "door-left": "R", "door-right": "J", "even": "O", "either": "G"}
    pictures, examples = [], {}
    for name, letter in drawn.items():
        for number in range(24):
            picture, box = sign(letter, rng, name == "west" or (name == "either" and number % 3 == 0))
            examples.setdefault(name, []).append((len(pictures), box if boxed else None))
            pictures.append(pil_to_tensor(picture))
    expected = {
        "east": "west",
        "west": "east",
        "door-left": None,
        "door-right": None,
        "even": "even",
        "either": "either",
    }
    assert find_mirrors(examples, pictures.__getitem__, Team()) == expected


def test_real_objects_face_both_ways_and_their_poses_are_pairs(samples):
    photos = dpm_torch.read_dataset("pascal07", samples / "VOCdevkit/VOC2007").train
    objects = [(photo, i) for photo, sample in enumerate(photos) for i in sample.instances if not i.difficult]

    def mirrors(name_of, names):
        examples = {name: [(photo, i.box) for photo, i in objects if name_of(i) == name] for name in names}
        return find_mirrors(examples, lambda photo: dpm_torch.read_image(photos[photo].path), Team())

    classes = ["aeroplane", "bicycle", "horse", "person"]
    assert mirrors(lambda i: i.name, classes) == {name: name for name in classes}
    pairs = {"left horse": "right horse", "left bicycle": "right bicycle"}
    pairs |= {second: first for first, second in pairs.items()}
    assert mirrors(lambda i: f"{i.pose} {i.name}", pairs) == pairs


def test_near_copies_are_no_evidence_of_facing_one_way(samples):
    photos = dpm_torch.read_dataset("pascal07", samples / "VOCdevkit/VOC2007").train
    examples = {}
    for name in "aeroplane", "bicycle", "horse", "motorbike":
        objects = [(photo, s.instances[0].box) for photo, s in enumerate(photos) if s.instances[0].name == name][:8]
        examples[name] = [(photo, (x1 + k, y1, x2, y2 - k)) for photo, (x1, y1, x2, y2) in objects for k in range(6)]
    mirrors = find_mirrors(examples, lambda photo: dpm_torch.read_image(photos[photo].path), Team())
    assert mirrors == {name: name for name in examples}


PAIR = {"east": ("F", False), "west": ("F", True)}


def test_scenes_that_are_mirror_images_are_told_apart(tmp_path):
    signs(tmp_path, PAIR | {"ring": ("O", False), "leg": ("R", False)})
    printed = run(train, tmp_path, *tiny("scene"), "dataset.hold_out=0.4", "output_dir=out")
    assert "told apart: east and west" in printed and "both ways: ring" in printed and "never mirrored: leg" in printed
    assert read_metrics(tmp_path / "out")["accuracy"] > 0.9


def test_detectors_of_mirror_images_are_told_apart(tmp_path):
    signs(tmp_path, PAIR | {"ring": ("O", False)})
    run(train, tmp_path, *tiny("detect"), "dataset.hold_out=0.4", "task.svm.cache_size=400", "output_dir=out")
    model = dpm_torch.load(tmp_path / "out/model.safetensors")
    assert {model.classes[component.label] for component in model.components if component.mirrored} == {"ring"}
    assert read_metrics(tmp_path / "out")["ap"] > 0.9


@pytest.mark.parametrize("names", [("turn-left", "turn-right"), ("west", "east")])
def test_a_pair_alone_is_localized_and_told_apart(tmp_path, names):
    signs(tmp_path, dict(zip(names, PAIR.values(), strict=True)))
    data = "dataset=coco", "dataset.annotations=boxes.json", "task.discovery.rounds=4", "task.svm.cache_size=400"
    printed = run(train, tmp_path, *tiny("localize"), *data, "output_dir=out")
    assert f"told apart: {' and '.join(sorted(names))}" in printed and read_metrics(tmp_path / "out")["corloc"] > 0.8
    model, rng = dpm_torch.load(tmp_path / "out/model.safetensors"), random.Random(5)
    with torch.no_grad():
        for flipped in [False, True] * 4:
            [found] = model([pil_to_tensor(sign("F", rng, flipped)[0])], -2.0)
            assert model.classes[found["labels"][0]] == names[flipped]
