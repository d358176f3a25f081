"""`task=detect` and `task=localize`, from their arguments to their files."""

import json
import re
import shutil

import pytest
import skimage.data
import torch
from commands import read_boxes, read_metrics, run, small_set, tiny
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from voc import copy_voc

import dpm_torch
from dpm_torch.cli import evaluate, predict, train
from dpm_torch.data.demo import read_demo

SHORT = ["task.rounds.grouped=[]", "task.rounds.roots=[12]", "task.rounds.parts=[12,24]", "compile=false"]
TINY = [*SHORT, "task.parts=2", "task.resolution=200", "task.levels_per_octave.detection=3", "task.discovery.rounds=2"]
LONGER = "task.rounds.parts=[8,8,12,24,40]"
PAIR = "dataset.classes=[road,village]"


def events(folder):
    return EventAccumulator(str(folder / "tensorboard"), {"images": 0}).Reload()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder in which both tasks have run on the demo."""
    folder = tmp_path_factory.mktemp("home")
    run(train, folder, "task=detect", PAIR, *SHORT, "output_dir=runs/detect")
    run(
        train, folder, "task=localize", PAIR, *SHORT, "task.refinements=1", "task.test=true", "output_dir=runs/localize"
    )
    return folder


def test_detect_learns_the_demo(home):
    metrics, logged = read_metrics(home / "runs/detect"), events(home / "runs/detect")
    assert set(metrics) == {"ap", "ap/road", "ap/village"} and min(metrics.values()) > 0.9
    assert "weights/road" in logged.Tags()["images"] and "precision_recall/road" in logged.Tags()["tensors"]
    assert "were trained on" not in run(evaluate, home, "task=detect", PAIR, "output_dir=detect_again")
    assert read_metrics(home / "detect_again") == metrics


def test_a_trained_detector_finds_the_objects_at_its_own_threshold(home):
    sample = next(sample for sample in read_demo(home / "cache").test if sample.label == "village")
    run(predict, home, "model=runs/detect/model.safetensors", f"images={sample.path}", "output_dir=found")
    best = read_boxes(home / "found")["annotations"][: len(sample.instances)]
    assert [found["category_id"] for found in best] == [2] * len(sample.instances)
    for found, truth in zip(sorted(own["bbox"] for own in best), sorted(i.box for i in sample.instances), strict=True):
        assert found[:2] == pytest.approx(truth[:2], abs=8)


def test_a_detector_is_not_scored_on_its_training_photos(home, tmp_path):
    with pytest.raises(SystemExit, match="no test photos that the model was not trained on"):
        run(evaluate, home, "task=detect", PAIR, "dataset.hold_out=0.5", f"output_dir={tmp_path}")


def test_localize_learns_the_demo(home):
    metrics, coco = read_metrics(home / "runs/localize"), read_boxes(home / "runs/localize")
    assert min(metrics["corloc/road"], metrics["corloc/village"]) > 0.7 and metrics["ap"] > 0.6
    assert len(coco["images"]) == len(coco["annotations"]) == 48
    for image, box in zip(coco["images"], coco["annotations"], strict=True):
        assert image["file_name"].split("/")[:2] == ["train", coco["categories"][box["category_id"] - 1]["name"]]
    assert [event.step for event in events(home / "runs/localize").Images("boxes/road/01")] == [0, 1]


def test_evaluate_repeats_a_localizers_boxes_and_tables(home):
    printed = run(evaluate, home, "task=localize", PAIR, "output_dir=localize_again")
    assert all(text in printed for text in ("Table 4", "Initialization", "Refinement 1", "Table 5", "synthetic"))
    assert read_metrics(home / "localize_again") == read_metrics(home / "runs/localize")
    assert read_boxes(home / "localize_again") == read_boxes(home / "runs/localize")


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_localize_never_sees_boxes(samples, tmp_path, recipe):
    copy_voc(samples, tmp_path / "true", {"bus": 12, "cat": 12})
    shutil.copytree(tmp_path / "true", tmp_path / "dummy")
    for path in (tmp_path / "dummy/Annotations").iterdir():
        path.write_text(re.sub(r"<([xy]m..)>[^<]*", r"<\1>1", path.read_text()))
    for name in "true", "dummy":
        data = "dataset=pascal07", f"dataset.root={name}", "dataset.classes=[bus]"
        run(
            train,
            tmp_path,
            "task=localize",
            f"recipe={recipe}",
            *data,
            *TINY,
            "task.refinements=1",
            f"output_dir={name}/out",
        )
    true, dummy = tmp_path / "true/out", tmp_path / "dummy/out"
    for name in "annotations.json", "model.safetensors":
        assert (true / name).read_bytes() == (dummy / name).read_bytes()
    assert read_metrics(true)["corloc"] > read_metrics(dummy)["corloc"] == 0


def test_blank_photos_and_those_without_a_window_get_no_box(home, tmp_path):
    demo = next((home / "cache").glob("demo-*"))
    for name, source in {"car-left": "road", "background": "forest"}.items():
        shutil.copytree(demo / "test" / source, tmp_path / "data" / name)
    for name, size in {"blank": (90, 60), "dot": (1, 1), "panorama": (1500, 40), "large": (2400, 1800)}.items():
        for folder in "car-left", "background":
            Image.new("RGB", size, "grey").save(tmp_path / f"data/{folder}/{name}.png")
    Image.fromarray((20 + 4 * torch.randn(240, 320)).byte().numpy()).save(tmp_path / "data/car-left/lens cap.jpg")
    Image.linear_gradient("L").save(tmp_path / "data/car-left/sky.jpg")
    Image.fromarray(torch.eye(2).byte().numpy() * 255).save(tmp_path / "data/car-left/speck.png")
    data = "task=localize", "dataset=folder", "dataset.root=data", "dataset.classes=[car]"
    printed = run(train, tmp_path, *data, *TINY, "task.instances=2", "export=[yolo]", "output_dir=out")
    assert "no true boxes" in printed and "No box in 7 photo(s)" in printed
    assert (tmp_path / "out/yolo/car-left/blank.txt").read_text() == ""
    coco = read_boxes(tmp_path / "out")
    assert read_metrics(tmp_path / "out") == {} and coco["categories"] == [{"id": 1, "name": "car-left"}]
    assert len(coco["images"]) == 19 and {box["image_id"] for box in coco["annotations"]} == set(range(1, 13))
    for box in coco["annotations"]:
        image, (x, y, width, height) = coco["images"][box["image_id"] - 1], box["bbox"]
        assert 0 <= x < x + width <= image["width"] + 0.01 and 0 <= y < y + height <= image["height"] + 0.01

    run(
        predict,
        tmp_path,
        "model=out/model.safetensors",
        "images=data/background/blank.png",
        "threshold=-9",
        "output_dir=new",
    )
    assert read_boxes(tmp_path / "new")["annotations"] == []

    shutil.rmtree(tmp_path / "data/background")
    with pytest.raises(SystemExit, match=r"car needs negatives.*Add a folder"):
        run(train, tmp_path, *data)
    with pytest.raises(SystemExit, match="detect needs boxes"):
        run(train, tmp_path, "task=detect", *data[1:])


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        (train, ["task=localize", "task.start=guess"], "discovery or whole_images"),
        (train, ["task=detect", "task.rounds.parts=[]"], "at least one round"),
        (train, ["task=detect", "task.min_overlap=1"], "min_overlap"),
        (train, ["task=detect", "dataset=pascal07", "dataset.root=nowhere"], "VOC2007 folder"),
        (evaluate, ["task=localize", "model=runs/detect/model.safetensors"], "not a model for task=localize"),
        (evaluate, ["task=localize", "model=runs/localize/model.safetensors"], "no class forest, harbour"),
        (evaluate, ["task=localize", "ablation=no_pose"], "task=localize dataset=demo ablation=no_pose"),
    ],
)
def test_mistakes_are_named(home, tmp_path, command, arguments, message):
    with pytest.raises(SystemExit, match=message):
        run(command, home, *arguments, f"output_dir={tmp_path}")


def test_class_folders_become_a_detector_through_several_boxes_a_photo(tmp_path):
    run(train, small_set(tmp_path), *tiny("localize"), "task.instances=3", "export=[voc]", "output_dir=boxes")
    found, truth = read_boxes(tmp_path / "boxes"), json.loads((tmp_path / "boxes.json").read_text())
    assert len(found["images"]) < len(found["annotations"]) <= len(truth["annotations"]) + 2
    data = "dataset=voc", "dataset.annotations=boxes/voc", "dataset.min_score=-0.5"
    assert "11 photos of 2 classes" in run(train, tmp_path, *tiny("detect")[:-2], *data, "output_dir=out")


def test_real_horses_train_a_detector_without_negative_photos(samples, tmp_path):
    copy_voc(samples, tmp_path / "voc", {"horse": 90})
    data = "task=detect", "dataset=pascal07", "dataset.root=voc", "dataset.classes=[horse]"
    run(train, tmp_path, *data, *SHORT, LONGER, "task.components=1", "output_dir=out")
    assert read_metrics(tmp_path / "out")["ap/horse"] > 0.4
    [component] = dpm_torch.load(tmp_path / "out/model.safetensors").components
    assert component.box_coefficients.count_nonzero() > 100 and torch.isfinite(component.box_coefficients).all()


def test_real_motorbikes_are_localized(samples, tmp_path):
    data = "dataset=pascal07_6x2", f"dataset.root={samples / 'VOCdevkit/VOC2007'}", "dataset.classes=[motorbike]"
    run(train, tmp_path, "task=localize", *data, *SHORT, LONGER, "output_dir=out")
    metrics = read_metrics(tmp_path / "out")
    assert min(metrics["corloc/motorbike-left"], metrics["corloc/motorbike-right"]) > 0.6  # seeds give 0.68 to 0.82


@pytest.mark.parametrize("name", ["pascal07_6x2", "pascal07_all"])
def test_evaluate_falls_back_on_the_bundled_model(samples, tmp_path, name):
    data = f"dataset={name}", f"dataset.root={samples / 'VOCdevkit/VOC2007'}", "dataset.classes=[bus-right]"
    printed = run(evaluate, tmp_path, "task=localize", *data, "output_dir=out")
    assert "the bundled model" in printed and ("reconstructed" in printed) == (name == "pascal07_all")
    assert read_metrics(tmp_path / "out")["corloc"] > 0.8


def test_the_bundled_detectors_are_evaluates_fallback_and_draw_a_photo(samples, tmp_path):
    copy_voc(samples, tmp_path / "voc", {"horse": 6, "bicycle": 6})
    shutil.copy(tmp_path / "voc/ImageSets/Main/trainval.txt", tmp_path / "voc/ImageSets/Main/test.txt")
    data = "task=detect", "dataset=pascal07", "dataset.root=voc", "dataset.classes=[horse,bicycle]"
    printed = run(evaluate, tmp_path, *data, "output_dir=out")
    assert "the bundled models" in printed and "12 of them are copies of training photos" in printed
    assert read_metrics(tmp_path / "out")["ap"] > 0.5

    Image.fromarray(skimage.data.camera()).save(tmp_path / "photo.jpg")
    run(predict, tmp_path, "model=[car,person]", "images=photo.jpg", "export=[png]", "output_dir=found")
    best = read_boxes(tmp_path / "found")["annotations"][0]
    assert best["category_id"] == 2 and 50_000 < best["area"] < best["bbox"][2] * best["bbox"][3]
    red, green, _ = Image.open(tmp_path / "found/drawn/photo.jpg").getpixel((100, 200))  # his coat
    assert red > green + 50 and Image.open(tmp_path / "found/png/photo.png").getpixel((100, 200)) == 1


def test_the_papers_detector_recipe_trains_and_unusable_boxes_are_refused(samples, tmp_path):
    copy_voc(samples, tmp_path / "voc", {"bus": 6})
    arguments = "task=detect", "recipe=paper", "dataset=pascal07", "dataset.root=voc", "dataset.classes=[bus]"
    rounds = "task.rounds.warped=[3]", "task.rounds.grouped=[3]", "task.rounds.roots=[]", "task.rounds.parts=[3]"
    run(train, tmp_path, *arguments, *rounds, "task.parts=0", "output_dir=out")
    stages = events(tmp_path / "out").Tensors("rounds/stage/text_summary")
    assert [event.tensor_proto.string_val[0] for event in stages] == [b"warped", b"grouped", b"parts"]

    for path in (tmp_path / "voc/Annotations").iterdir():
        path.write_text(re.sub(r"<([xy]m..)>[^<]*", r"<\1>5", path.read_text()))
    with pytest.raises(SystemExit, match=r"all \d+ boxes of bus are too small"):
        run(train, tmp_path, *arguments)


def test_imported_detectors_are_scored_on_the_classes_that_they_have(samples, reference, tmp_path):
    copy_voc(samples, tmp_path / "voc", {"horse": 12})
    (tmp_path / "voc/ImageSets/Main/test.txt").write_text("000017\r\n\r\n000009")
    model = f"model=[{reference / 'models/horse_final.mat'}]"
    run(evaluate, tmp_path, "task=detect", "dataset=pascal07", "dataset.root=voc", model, "output_dir=out")
    assert read_metrics(tmp_path / "out") == {"ap": 1, "ap/horse": 1}
