"""Runs that are stopped at any moment, and disks that fill up."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest
from commands import run, small_set, tiny

import dpm_torch
from dpm_torch.cli import train


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return small_set(tmp_path_factory.mktemp("home"))


def stopped(home, arguments, when, error=Killed):
    """Train until `when(path)` holds for a file that is about to replace another. Returns whether it did."""
    replace = Path.replace

    def interrupted(draft, path):
        if when(Path(path)):
            raise error
        return replace(draft, path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", interrupted)
        try:
            run(train, home, *arguments)
        except Killed:
            return True
    return False


@pytest.mark.parametrize(("task", "step"), [("scene", 5), ("detect", 4), ("localize", 5)])
def test_a_run_that_is_stopped_again_and_again_reaches_the_same_model(home, task, step):
    arguments = [*tiny(task), "task.rounds.parts=3" if task == "scene" else "task.rounds.parts=[3,3,4,3]"]
    run(train, home, *arguments, f"output_dir={task}_whole")
    for attempt in range(20):
        writes = itertools.count(attempt % 2)  # so that it stops before, among and after a round's files

        def when(path, writes=writes):
            return "stage_" in str(path) and next(writes) == step

        if not stopped(home, [*arguments, f"output_dir={task}_pieces"], when):
            break
    assert 2 <= attempt < 19
    whole, pieces = home / f"{task}_whole", home / f"{task}_pieces"
    assert (whole / "model.safetensors").read_bytes() == (pieces / "model.safetensors").read_bytes()
    assert {path.name for path in pieces.iterdir()} == {path.name for path in whole.iterdir()}
    assert not (pieces / "resume").exists()


def test_an_unfinished_run_refuses_other_settings_other_data_and_a_damaged_checkpoint(tmp_path):
    arguments = [*tiny("scene"), "output_dir=out"]
    assert stopped(small_set(tmp_path), arguments, lambda path: "stage_1" in str(path))
    state = tmp_path / "out/resume/stage_0/state.safetensors"
    before = state.read_bytes()
    with pytest.raises(SystemExit, match=r"other settings \(seed\)"):
        run(train, tmp_path, *arguments, "seed=1")
    shutil.copy(tmp_path / "photos/road/00.png", tmp_path / "photos/road/new.png")
    with pytest.raises(SystemExit, match="unfinished training on other data"):
        run(train, tmp_path, *arguments)
    (tmp_path / "photos/road/new.png").unlink()
    assert state.read_bytes() == before
    state.write_bytes(before[:100])
    with pytest.raises(SystemExit, match=r"damaged.*Remove out/resume"):
        run(train, tmp_path, *arguments)


def test_a_full_disk_is_named_and_leaves_the_last_round_whole(home):
    arguments, full = [*tiny("scene"), "output_dir=full"], OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with pytest.raises(SystemExit, match=r"cannot write full/resume/stage_2/state.*No space left"):
        stopped(home, arguments, lambda path: path.match("stage_2/state*") and path.exists(), full)
    assert not list((home / "full").rglob("*.tmp"))
    assert dpm_torch.load(home / "full/checkpoint.safetensors").classes == ["road", "village"]
    assert "parts: resumed after round 1" in run(train, home, *arguments)


def test_finished_splits_are_kept(home):
    arguments = [*tiny("scene"), "task.parts=0", "dataset.hold_out=0.3", "dataset.splits=2", "output_dir=splits"]
    assert stopped(home, arguments, lambda path: "split_1/resume/stage_1" in path.as_posix())
    printed = run(train, home, *arguments)
    assert "split_0" not in printed and "resumed" in printed and "2 splits" in printed
