"""The three commands, from their arguments to their files."""

import csv
import json
import shutil

import pytest
import torch
from commands import read_metrics, run
from hydra import compose, initialize_config_dir
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dpm_torch
from dpm_torch.cli import evaluate, predict, train
from dpm_torch.cli.program import CONF, as_settings
from dpm_torch.tasks.detector_settings import DetectorSettings
from dpm_torch.tasks.localize import LocalizeSettings
from dpm_torch.tasks.scene import SceneSettings
from dpm_torch.tasks.shape import ShapeSettings

QUICK = ["task.baselines=[]", "task.parts=2", "task.rounds.parts=1", "task.scale_bands=1"]


def read_rows(folder):
    return list(csv.DictReader((folder / "predictions.csv").read_text().splitlines()))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder in which `train.py task=scene` has run."""
    folder = tmp_path_factory.mktemp("home")
    run(train, folder, "task=scene")
    return folder


@pytest.fixture
def trained(home):
    return next((home / "runs/scene/demo").iterdir())


@pytest.fixture
def demo(home):
    return next((home / "cache").glob("demo-*"))


def test_the_demo_learns_and_leaves_its_files(trained):
    files = {"config.yaml", "metrics.json", "model.safetensors", "predictions.csv", "tensorboard"}
    files |= {"checkpoint.safetensors", "report.html", ".dpm_torch"}
    assert {path.name for path in trained.iterdir()} - {".dpm_torch.lock"} == files
    metrics, rows = read_metrics(trained), read_rows(trained)
    assert min(metrics["accuracy"], metrics["accuracy/dpm"], metrics["accuracy/sp"], metrics["accuracy/road"]) > 0.85
    assert min(metrics["accuracy/gist"], metrics["accuracy/hog"]) > 0.5
    assert sum(row["file_name"].split("/")[1] == row["label"] for row in rows) / 48 == pytest.approx(
        metrics["accuracy"]
    )


def test_tensorboard_has_curves_pictures_and_hyperparameters(trained):
    events = EventAccumulator(str(trained / "tensorboard")).Reload()
    for name in "objective", "hinge", "positives", "mined_negatives", "relabelled_positives":
        assert [event.step for event in events.Scalars(f"rounds/{name}")][:5] == [1, 2, 3, 4, 5]
    assert {"weights/road", "placements/road", "confusion"} <= set(events.Tags()["images"])
    assert events.Scalars("accuracy")[0].value == pytest.approx(read_metrics(trained)["accuracy"])
    assert b"task.parts" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]


def test_evaluate_finds_the_run_and_repeats_its_figures(home, trained):
    printed = run(evaluate, home, "task=scene", "output_dir=again")
    assert trained.name in printed and "synthetic" in printed
    assert "DPM + GIST-color + SP" in printed and "Table 3" in printed
    assert read_metrics(home / "again") == read_metrics(trained)


def test_evaluate_without_a_model_prints_the_command_that_trains_one(tmp_path):
    with pytest.raises(SystemExit, match=r"python train\.py task=scene dataset=scene15"):
        run(evaluate, tmp_path, "task=scene", "dataset=scene15")


def test_predict_and_python_agree_with_training(trained, demo, tmp_path):
    photos = tmp_path / "l'été (2), copy"
    shutil.copytree(demo / "test/road", photos / "road")
    (photos / "broken.jpg").write_text("")
    with pytest.raises(SystemExit, match=r"(?s)1 could not be read.*broken.jpg"):
        run(predict, tmp_path, f"model={trained / 'model.safetensors'}", f"images={photos}", "output_dir=out")
    expected = {row["file_name"].removeprefix("test/"): row for row in read_rows(trained)}
    rows = read_rows(tmp_path / "out")
    assert len(rows) == 12
    for row in rows:
        assert row["label"] == expected[row["file_name"]]["label"]
        assert float(row["confidence"]) == pytest.approx(float(expected[row["file_name"]]["confidence"]), abs=1e-4)

    model = dpm_torch.load(trained / "model.safetensors")
    [found] = model([dpm_torch.read_image(photos / rows[0]["file_name"])])
    assert model.classes[found["labels"][0]] == rows[0]["label"]
    assert found["scores"][0].item() == pytest.approx(float(rows[0]["confidence"]), abs=1e-4)
    assert found["parts"].shape == (4, 8, 4)


def test_predict_with_imported_detectors_writes_coco(reference, tmp_path):
    models = ",".join(str(reference / "models" / f"{name}_final.mat") for name in ("horse", "car"))
    photo = reference / "images/demo_000034.png"
    run(predict, tmp_path, f"model=[{models}]", f"images={photo}", "threshold=-0.5", "output_dir=out")
    coco = json.loads((tmp_path / "out/annotations.json").read_text())
    assert coco["categories"] == [{"id": 1, "name": "horse"}, {"id": 2, "name": "car"}]
    assert coco["images"][0]["file_name"] == photo.name
    [car] = coco["annotations"]
    assert (car["image_id"], car["category_id"]) == (1, 2)
    assert car["bbox"] == pytest.approx([5.58, 290.28, 148.17, 90.03], abs=0.02)  # release 5's box


def test_a_folder_without_a_split_never_scores_its_training_photos(demo, tmp_path):
    data = ["dataset=folder", f"dataset.root={demo / 'train'}", "dataset.classes=[road,forest]"]
    run(train, tmp_path, *data, *QUICK, "output_dir=runs/a")
    held_out = {row["file_name"] for row in read_rows(tmp_path / "runs/a")}
    assert len(held_out) == 10
    printed = run(evaluate, tmp_path, *data, "dataset.hold_out=0.9", "dataset.seed=1", "output_dir=b")
    assert {row["file_name"] for row in read_rows(tmp_path / "b")} <= held_out
    assert "were trained on, and are left out" in printed


def test_test_photos_do_not_reach_the_model_and_the_seed_fixes_it(demo, tmp_path):
    shutil.copytree(demo, tmp_path / "data", ignore=shutil.ignore_patterns("1?.png", "2?.png"))
    arguments = ["dataset=folder", "dataset.root=data", *QUICK, "task.baselines=[gist,sp]"]
    run(train, tmp_path, *arguments, "output_dir=a")
    shutil.rmtree(tmp_path / "data/test/road")
    (tmp_path / "data/test/forest").rename(tmp_path / "data/test/road")
    run(train, tmp_path, *arguments, "output_dir=b")
    a, b = (dpm_torch.load(tmp_path / name / "model.safetensors").state_dict() for name in "ab")
    torch.testing.assert_close(a, b, atol=0, rtol=0)
    assert read_metrics(tmp_path / "b")["accuracy"] < read_metrics(tmp_path / "a")["accuracy"]


def test_odd_photos_and_tiny_classes_train(demo, tmp_path):
    shutil.copytree(demo / "test/road", tmp_path / "data/$x_{")
    (tmp_path / "data/dpm").mkdir()
    for name, size in {"blank": (90, 60), "dot": (1, 1), "panorama": (1500, 40)}.items():
        Image.new("RGB", size, "grey").save(tmp_path / f"data/dpm/{name}.png")
    run(train, tmp_path, "dataset=folder", "dataset.root=data", "task.components=3", "output_dir=out")
    metrics = read_metrics(tmp_path / "out")
    assert metrics["accuracy/class/dpm"] == metrics["accuracy/$x_{"] == 1
    assert all(weights.isfinite().all() for weights in dpm_torch.load(tmp_path / "out/model.safetensors").parameters())


def test_each_round_leaves_a_checkpoint(tmp_path, monkeypatch):
    def stop(*arguments):
        raise OSError("stopped before the parts")

    monkeypatch.setattr("dpm_torch.tasks.scene.with_parts", stop)
    with pytest.raises(SystemExit, match="stopped"):
        run(train, tmp_path, *QUICK, "dataset.classes=[road,forest]", "output_dir=out")
    model = dpm_torch.load(tmp_path / "out/checkpoint.safetensors")
    assert model.classes == ["forest", "road"] and all(c.root.abs().sum() > 0 for c in model.components)


def test_other_settings_do_not_overwrite_a_run(home, trained):
    before = {path: path.read_bytes() for path in trained.iterdir() if path.is_file()}
    for command in train, evaluate:
        with pytest.raises(SystemExit, match="other settings"):
            run(command, home, "task.parts=2", f"output_dir={trained}")
    assert before == {path: path.read_bytes() for path in before}


@pytest.mark.parametrize("name", ["resume", "voc"])
def test_someone_elses_folder_is_not_touched(tmp_path, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / "mine.xml").write_text("mine")
    with pytest.raises(SystemExit, match=f"{name} is not a job's"):
        run(train, tmp_path, "task=localize", "export=[voc]", "output_dir=.")
    assert (tmp_path / name / "mine.xml").read_text() == "mine"


def test_someone_elses_config_is_not_overwritten(tmp_path):
    (tmp_path / "config.yaml").write_text("mine: [")
    with pytest.raises(SystemExit, match=r"config\.yaml"):
        run(train, tmp_path, "output_dir=.")
    assert (tmp_path / "config.yaml").read_text() == "mine: ["


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dataset=folder"], "needs dataset.root="),
        (["dataset=scene15", "dataset.root=nowhere"], "no folder nowhere"),
        (["dataset.classes=[road,moon]"], "no class moon. It has: forest"),
        (["dataset.classes=[road]"], "at least two classes"),
        (["task.parts=-1"], "task.parts must be at least 0"),
        (["task.parts=many"], "parts.*many"),
        (["task.svm.cost=0"], "cost must be above 0"),
        (["task.baselines=[sift]"], "among hog"),
        (["device=toaster"], "device=toaster"),
        (["trainer.devices=0"], "trainer.devices.*from 1"),
        (["task=sceen"], "no task=sceen. The choices are: detect, localize, scene, shape"),
        (["dataset=voc2007"], "The choices are: .*pascal07_6x2"),
        (["features=sift"], "The choices are: dinov2, hog, resnet"),
        (["task=detect", "task.prats=2"], "Did you mean task.parts. task takes: name, components, mirrored"),
        (["outputdir=x"], "Did you mean output_dir"),
        (["photos"], "key=value"),
        (["task.radius=500"], "radius must be from 0 to 128"),
        (["task.baselines=[probe]"], "needs features=resnet"),
        (["export=[xml]"], "any of voc, yolo, png"),
        (["task=localize", "export=png"], "needs a job that writes masks"),
        (["dataset=folder", "dataset.root=.", "cache_dir=here"], "lies in the data's folder"),
    ],
)
def test_wrong_settings_are_named(home, tmp_path, arguments, message):
    with pytest.raises(SystemExit, match=message):
        run(train, home, *arguments, f"output_dir={tmp_path}")


def composed(*overrides, program="train"):
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return compose(program, list(overrides))


@pytest.mark.parametrize("path", sorted(CONF.glob("[adf]*/*.yaml")), ids=lambda path: f"{path.parent.name}={path.stem}")
def test_every_config_composes(path):
    task, kind = ("localize", LocalizeSettings) if path.stem == "no_pose" else ("scene", SceneSettings)
    if path.stem in ("best_segments", "segment_windows", "dot_product"):
        task, kind = "shape", ShapeSettings
    config = composed(f"task={task}", f"{path.parent.name}={path.stem}")
    usual = 4 if path.stem in ("resnet", "dinov2") else 8
    assert as_settings(kind, config.task).parts == (int(path.stem[6:]) if path.stem.startswith("parts_") else usual)
    assert config.dataset.name == (path.stem if path.parent.name == "dataset" else "demo")


@pytest.mark.parametrize("program", ["train", "evaluate"])
@pytest.mark.parametrize(
    ("task", "kind"),
    [("scene", SceneSettings), ("detect", DetectorSettings), ("localize", LocalizeSettings), ("shape", ShapeSettings)],
)
def test_each_task_has_both_recipes(program, task, kind):
    configs = (composed(f"task={task}", f"recipe={recipe}", program=program) for recipe in ("default", "paper"))
    default, paper = (as_settings(kind, config.task) for config in configs)
    assert default.name == paper.name == task and default.svm.smoothing > paper.svm.smoothing == 0


def test_real_scenes(samples, tmp_path):
    data = ["dataset=scene15", f"dataset.root={samples / 'scene15'}"]
    data += ["dataset.classes=[Coast,Highway,Kitchen,Mountain,Office,Store]"]
    run(train, tmp_path, *data, "task.rounds.parts=2", "output_dir=full")
    run(train, tmp_path, *data, "ablation=fixed_root", "task.parts=0", "output_dir=rigid")
    full, rigid = read_metrics(tmp_path / "full"), read_metrics(tmp_path / "rigid")
    assert min(full["accuracy/dpm"], full["accuracy/gist"], full["accuracy/sp"]) > 0.75
    assert full["accuracy"] > 0.85
    assert full["accuracy/dpm"] > rigid["accuracy"] > 0.6
