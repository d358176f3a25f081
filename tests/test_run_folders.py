"""A job's folder: people's files stay, stale ones go, one job runs at a time, and side products cost nothing."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import skimage.data
from commands import contents, read_boxes, read_metrics, run, small_set, tiny
from PIL import Image
from tensorboard.summary.writer.record_writer import RecordWriter

import dpm_torch
from dpm_torch.cli import evaluate, predict, train
from dpm_torch.errors import Notice
from dpm_torch.storage.run_folder import locked

CHECKOUT = Path(__file__).parents[1]
PREDICT = "model=person", "images=photos", "export=[voc,yolo,png]", "output_dir=out"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs signals, and any bytes in a file's name")


@pytest.fixture
def home(tmp_path):
    """A folder with two photos of a man."""
    (tmp_path / "photos/deep").mkdir(parents=True)
    for name, side in ("a.jpg", 200), ("deep/b.jpg", 180):
        Image.fromarray(skimage.data.camera()).resize((side, side)).save(tmp_path / "photos" / name)
    return tmp_path


@pytest.mark.parametrize(
    "name", ["annotations.json", "voc/deep/b.xml", "yolo/a.txt", "yolo/data.yaml", "png/a.png", "config.yaml"]
)
def test_an_edited_file_is_never_replaced(home, name):
    run(predict, home, *PREDICT)
    with (home / "out" / name).open("ab") as file:
        file.write(b"\n")
    before = contents(home / "out")
    with pytest.raises(SystemExit, match=f"(?s)were edited.*{name}"):
        run(predict, home, *PREDICT)
    assert contents(home / "out") == before


def test_a_training_refuses_an_edited_file_before_it_trains(tmp_path):
    arguments = *tiny("localize"), "task.parts=0", "output_dir=out"
    run(train, small_set(tmp_path, 6), *arguments)
    run(train, tmp_path, *arguments)
    (tmp_path / "out/annotations.json").write_text(json.dumps(read_boxes(tmp_path / "out") | {"annotations": []}))
    before = contents(tmp_path / "out")
    with pytest.raises(SystemExit, match=r"(?s)were edited.*annotations\.json"):
        run(train, tmp_path, *arguments)
    assert contents(tmp_path / "out") == before


def test_a_file_that_is_edited_during_a_job_stays_beside_the_jobs(tmp_path):
    with locked(tmp_path) as folder:
        folder.write("a.json", b"first")
        (tmp_path / "a.json").write_text("mine")
        with pytest.warns(Notice, match="was edited, and stays"):
            assert folder.write("a.json", b"second").read_text() == "second"
    assert (tmp_path / "a.json").read_text() == "mine"


def test_a_ledger_that_a_kill_cut_short_still_knows_the_files(tmp_path):
    for content in b"first", b"second":
        with locked(tmp_path) as folder:
            folder.reserve(["a.json"])
            folder.write("a.json", content)
        with folder.ledger.path.open("ab") as file:
            file.write(b'\n["a.js')
    assert (tmp_path / "a.json").read_text() == "second"


def test_a_job_removes_its_own_stale_files_and_no_others(home):
    run(predict, home, *PREDICT)
    (home / "photos/deep/b.jpg").rename(home / "photos/c.jpg")
    (home / "out/yolo/deep/b.txt").write_text("corrected")
    (home / "out/voc/notes.txt").write_text("mine")
    run(predict, home, *PREDICT, "export=[voc,yolo]", "draw=1")
    kept = {name for name in contents(home / "out") if "/" in name}
    assert kept == {
        *("drawn/a.jpg", "voc/a.xml", "voc/c.xml", "voc/notes.txt"),
        *("yolo/a.txt", "yolo/c.txt", "yolo/data.yaml", "yolo/deep/b.txt"),
    }
    run(predict, home, *PREDICT, "export=[]", "draw=1")  # the exports are still true
    assert {name for name in contents(home / "out") if "/" in name} == kept


@pytest.mark.parametrize("output_dir", ["photos", "photos/road", "photos/runs/first", "photos/test"])
def test_results_among_the_data_are_not_taken_for_data(tmp_path, output_dir):
    shutil.copy(small_set(tmp_path, 4) / "boxes.json", tmp_path / "photos")
    (tmp_path / output_dir).mkdir(parents=True, exist_ok=True)
    (tmp_path / output_dir / "job.log").touch()
    before = [dpm_torch.read_dataset(form, tmp_path / "photos") for form in ("folder", "coco")]
    for _ in range(2):
        assert "Found 4 photo" in run(predict, tmp_path, *PREDICT, f"output_dir={output_dir}")
    for dataset in before:
        after = dpm_torch.read_dataset(dataset.name, tmp_path / "photos")
        assert (after.train, after.test) == (dataset.train, dataset.test)


def test_what_would_fail_at_the_end_fails_at_the_start(tmp_path):
    coco = json.loads((small_set(tmp_path, 4) / "boxes.json").read_text())
    coco["annotations"][0]["segmentation"] = {"size": [5, 5], "counts": [25]}
    (tmp_path / "boxes.json").write_text(json.dumps(coco))
    with pytest.raises(SystemExit, match=r"(?s)a segmentation of .*00\.png cannot be read"):
        run(train, tmp_path, *tiny("shape"), "output_dir=out")
    Image.open(tmp_path / "photos/road/00.png").save(tmp_path / "photos/road/00.jpg")
    with pytest.raises(SystemExit, match=r"road/00\.jpg and road/00\.png would share"):
        run(train, tmp_path, *tiny("localize"), "export=[voc]", "output_dir=out")
    assert not (tmp_path / "out").exists()


@on_linux
def test_a_second_job_is_refused_and_a_stopped_one_resumes(tmp_path):
    arguments = [*tiny("scene"), "task.rounds.parts=4", "output_dir=out"]
    environment = os.environ | {"DPM_CACHE": str(small_set(tmp_path) / "cache")}
    for stop, stage, status in (signal.SIGKILL, 0, -9), (signal.SIGTERM, 2, 143):
        job = subprocess.Popen([sys.executable, CHECKOUT / "train.py", *arguments], cwd=tmp_path, env=environment)
        try:
            while not (tmp_path / f"out/resume/stage_{stage}/state.safetensors").exists() and job.poll() is None:
                time.sleep(0.005)
            job.send_signal(signal.SIGSTOP)
            for others in [], ["task.parts=4"]:
                with pytest.raises(SystemExit, match="another job is running in out"):
                    run(train, tmp_path, *arguments, *others)
        finally:
            job.send_signal(stop)
            job.send_signal(signal.SIGCONT)
        assert job.wait() == status and not (tmp_path / "out/model.safetensors").exists()
    (tmp_path / "out/resume/stage_0/notes.txt").write_text("mine")
    assert "parts: resumed after round" in run(train, tmp_path, *arguments)
    assert len(dpm_torch.load(tmp_path / "out/model.safetensors").dpm.components[0].parts) == 2
    assert contents(tmp_path / "out/resume") == {"stage_0/notes.txt": b"mine"}


def test_models_and_checkpoints_are_on_the_disk_before_they_are_named(tmp_path, monkeypatch):
    synced, unsynced, sync, rename = set(), [], os.fsync, Path.replace

    def identity(status):
        return status.st_ino, status.st_size, status.st_mtime_ns

    def renamed(draft, path):
        unsynced.extend([Path(path).suffix] * (identity(draft.stat()) not in synced))
        return rename(draft, path)

    small_set(tmp_path, 4)
    monkeypatch.setattr(os, "fsync", lambda file: synced.add(identity(os.fstat(file))) or sync(file))
    monkeypatch.setattr(Path, "replace", renamed)
    run(train, tmp_path, *tiny("scene"), "output_dir=out")
    assert set(unsynced) == {""}  # the cache's entries


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("fault", ["cache", "logs", "full logs", "report"])
def test_a_side_product_never_costs_the_result(tmp_path, monkeypatch, fault):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "out").mkdir()
    if fault in ("cache", "logs"):
        (tmp_path / {"cache": "cache", "logs": "out/tensorboard"}[fault]).write_text("a file, and no folder")
    elif fault == "full logs":
        monkeypatch.setattr(RecordWriter, "write", lambda _, record: len(record) > 1000 and fail())
    else:
        monkeypatch.setattr("dpm_torch.tasks.output.report", fail)
    arguments = "ablation=parts_0", "dataset.classes=[road,forest]", "task.rounds.parts=1", "output_dir=out"
    printed = run(train, tmp_path, *arguments, loses_side_products=fault != "cache")
    assert printed.count("Note: ") == 1 and read_metrics(tmp_path / "out")["accuracy"] > 0.7
    assert dpm_torch.load(tmp_path / "out/model.safetensors").classes == ["forest", "road"]


@pytest.mark.parametrize("size", [(2000, 1), (1, 2000)])
def test_a_photo_of_one_line_is_drawn(tmp_path, size):
    Image.effect_noise(size, 60).save(small_set(tmp_path, 4) / "photos/road/line.jpg")
    run(train, tmp_path, *tiny("scene"), "task.parts=0", "output_dir=model")
    run(predict, tmp_path, "model=model/model.safetensors", "images=photos/road", "output_dir=out")
    assert "line.jpg" in (tmp_path / "out/report.html").read_text() and (tmp_path / "out/drawn/line.jpg").exists()


@on_linux
def test_latin_1_names_on_a_utf_8_terminal(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    (small_set(tmp_path, 6) / "photos/road/00.png").rename(tmp_path / f"photos/road/{name}.png")
    (tmp_path / "photos/road").rename(tmp_path / "photos" / name)
    run(
        train,
        tmp_path,
        *tiny("localize"),
        "task.parts=0",
        "export=[voc,yolo]",
        "output_dir=boxes",
        loses_side_products=True,
    )
    assert f"{name}/{name}.png" in [image["file_name"] for image in read_boxes(tmp_path / "boxes")["images"]]
    script = "from dpm_torch.cli.predict import main; main()"
    command = [
        sys.executable,
        "-c",
        script,
        "model=boxes/model.safetensors",
        f"images=photos/{name}",
        f"output_dir={name}",
    ]
    environment = os.environ | {"PYTHONIOENCODING": "utf-8:strict", "PYTHONPATH": str(CHECKOUT)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "caf\\udce9.png: " in result.stdout, result.stderr
    assert "could not write" not in result.stdout and len(read_boxes(tmp_path / name)["images"]) == 3


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")])
def test_a_photo_that_runs_out_of_memory_costs_only_itself(home, monkeypatch, error):
    plans = dpm_torch.DPM._plans

    def too_large(model, image, layout):
        if image.shape[1] == 200:
            raise error
        return plans(model, image, layout)

    monkeypatch.setattr(dpm_torch.DPM, "_plans", too_large)
    dpm_torch.save(dpm_torch.load("person").dpm, home / "plain.safetensors")
    with pytest.raises(SystemExit, match=r"a\.jpg ran out of memory"):
        run(predict, home, "model=plain.safetensors", "images=photos", "output_dir=out")
    coco = read_boxes(home / "out")
    assert [image["file_name"] for image in coco["images"]] == ["deep/b.jpg"] and coco["annotations"]


def test_model_labelled_boxes_are_never_ground_truth(tmp_path):
    run(train, small_set(tmp_path), *tiny("localize"), "export=[voc,yolo]", "output_dir=boxes")
    model = "task=localize", "model=boxes/model.safetensors", "dataset.root=photos"
    run(evaluate, tmp_path, *model, "dataset=coco", "dataset.annotations=boxes.json", "output_dir=true")
    assert read_metrics(tmp_path / "true")["corloc"] > 0
    for form, name in ("coco", "annotations.json"), ("voc", "voc"), ("yolo", "yolo"):
        data = f"dataset={form}", f"dataset.annotations=boxes/{name}"
        printed = run(evaluate, tmp_path, *model, *data, f"output_dir={form}")
        assert "11 photo(s) are model-labelled" in printed and "CorLoc" not in printed
        assert read_metrics(tmp_path / form) == {}
    data = "dataset.annotations=boxes/annotations.json", "dataset.hold_out=null", "task.parts=0"
    assert "Training on 11 photos" in run(train, tmp_path, *tiny("detect"), *data, "output_dir=detector")
    assert not (tmp_path / "detector/metrics.json").exists()


def test_classes_in_any_script_are_chosen_by_name(tmp_path):
    names = ["猫", "l'été (1)", "010", "a, b", "no"]
    for name in names:
        shutil.copytree(small_set(tmp_path, 2) / "photos/road", tmp_path / "data" / name)
    arguments = *tiny("scene"), "dataset.root=data", "task.parts=0", "task.baselines=[]", "output_dir=out"
    run(train, tmp_path, *arguments, "dataset.classes=[猫, l'été (1),010,'a, b']")
    assert dpm_torch.load(tmp_path / "out/model.safetensors").classes == sorted(names[:4])
