"""Running the commands in this process."""

import contextlib
import io
import json
import sys

import pytest
import torch

from dpm_torch.data.demo import read_demo
from dpm_torch.data.images import upright_size
from dpm_torch.data.writers import Detections, write_coco
from dpm_torch.files import write_atomically

CLASSES = ["road", "village"]


def run(command, folder, *arguments):
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as printed:
        patch.chdir(folder)
        patch.setenv("DPM_CACHE", str(folder / "cache"))
        patch.setattr(sys, "argv", [f"{command.__name__.split('.')[-1]}.py", *map(str, arguments)])
        command.main()
    return printed.getvalue()


def read_metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def small_set(folder, count=11):
    """Demo pictures of two classes in class folders, with a COCO file of their boxes. The count is odd on purpose."""
    demo, photos = read_demo(folder / "cache"), []
    pairs = zip(*([s for s in demo.train if s.label == name] for name in CLASSES), strict=True)
    for sample in [sample for pair in pairs for sample in pair][:count]:
        name = sample.file_name.removeprefix("train/")
        write_atomically(folder / "photos" / name, sample.path.read_bytes())
        boxes = torch.tensor([instance.box for instance in sample.instances])
        labels = torch.full((len(boxes),), CLASSES.index(sample.label))
        found = {"boxes": boxes, "scores": torch.ones(len(boxes)), "labels": labels}
        photos.append(Detections(sample.path, name, upright_size(sample.path), found))
    write_coco(folder / "boxes.json", CLASSES, photos)
    return folder


def tiny(task):
    """The arguments of a short training on `small_set`."""
    common = [f"task={task}", "dataset.root=photos", "dataset.hold_out=0", "compile=false", "task.parts=2"]
    common += ["task.svm.cache_size=40"]  # which fills within a round
    if task == "scene":
        return [*common, "dataset=folder", "task.rounds.parts=2", "task.baselines=[gist]", "task.scale_bands=1"]
    common += ["task.rounds.grouped=[]", "task.rounds.roots=[5]", "task.rounds.parts=[5,7]"]
    common += ["task.levels_per_octave={detection:3,relabelling:3,mining:2}", "task.svm.solves_per_round=2"]
    if task == "localize":
        return [*common, "dataset=folder", "task.discovery.rounds=1", "task.stretches=[1]"]
    return [*common, "dataset=coco", "dataset.annotations=boxes.json"]
