"""Several processes, on one node or two, train the model that one does."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from commands import run, small_set, tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dpm_torch
from dpm_torch.cli import train
from dpm_torch.training.team import Team

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")

TRAIN = Path(__file__).parents[1] / "train.py"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return small_set(tmp_path_factory.mktemp("home"))


def start(home, *arguments, **variables):
    variables |= {"DPM_CACHE": str(home / "cache"), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command, options = [sys.executable, TRAIN, *arguments, "device=cpu"], {"text": True, "start_new_session": True}
    return subprocess.Popen(
        command, cwd=home, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
    )


def start_nodes(home, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    return [start(home, *arguments, "trainer.num_nodes=2", NODE_RANK=str(rank), **meeting) for rank in (0, 1)]


def finish(process, succeeds=True):
    try:
        printed = process.communicate(timeout=300)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    assert (process.returncode == 0) == succeeds, printed
    return printed


def rounds(folder, name):
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars(f"rounds/{name}")
    return list({event.step: event.value for event in events}.values())


def assert_as_alone(home, task, folder):
    """The solver's tolerance is 2% of the objective."""
    run(train, home, *tiny(task), "device=cpu", f"output_dir={task}_alone")
    alone, together = home / f"{task}_alone", home / folder
    assert rounds(together, "positives") == rounds(alone, "positives")
    assert rounds(together, "objective") == pytest.approx(rounds(alone, "objective"), rel=0.02)
    ours, theirs = (dpm_torch.load(own / "model.safetensors").state_dict() for own in (together, alone))
    for name, weights in theirs.items():
        assert (ours[name].double() - weights.double()).norm() <= 0.05 * weights.double().norm() + 1e-3, name


@pytest.mark.parametrize("count", [0, 1, 7, 12])
def test_uneven_shares_hold_each_item_once(count):
    assert sorted(item for rank in range(3) for item in Team(rank, 3).share(range(count))) == list(range(count))


@pytest.mark.parametrize("task", ["localize", "shape"])
def test_two_processes(home, task):
    printed = finish(start(home, *tiny(task), "trainer.devices=2", f"output_dir={task}_two"))
    assert printed.count("Training on 11 photos") == 1 and "on 2 processes" in printed
    assert_as_alone(home, task, f"{task}_two")
    ours, theirs = (json.loads((home / f"{task}_{own}/annotations.json").read_text()) for own in ("two", "alone"))
    assert ours["images"] == theirs["images"]
    boxes = (torch.tensor([own["bbox"] for own in coco["annotations"]]) for coco in (ours, theirs))
    torch.testing.assert_close(*boxes, atol=2, rtol=0)


def test_a_sweep_starts_each_jobs_own_processes(home):
    finish(start(home, "-m", *tiny("scene"), "trainer.devices=2", "seed=0,1", "output_dir=sweep/${seed}"))
    assert_as_alone(home, "scene", "sweep/0")
    assert "seed: 1" in (home / "sweep/1/config.yaml").read_text() and (home / "sweep/1/model.safetensors").exists()


def test_a_dead_node_ends_the_job_which_then_resumes(home):
    arguments = *tiny("detect"), "output_dir=nodes"
    first, second = start_nodes(home, *arguments)
    while not (home / "nodes/resume/stage_2/state.safetensors").exists() and first.poll() is None:
        time.sleep(0.005)
    second.kill()
    finish(second, succeeds=False)
    printed = finish(first, succeeds=False)
    assert "another process of this job has ended" in printed and "Traceback" not in printed
    assert "resumed after round" in "".join(map(finish, start_nodes(home, *arguments)))
    assert_as_alone(home, "detect", "nodes")
