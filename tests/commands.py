"""Running the commands in this process."""

import contextlib
import io
import json
import sys

import pytest

from dpm_torch.data.demo import read_demo
from dpm_torch.data.images import upright_size
from dpm_torch.files import write_atomically

CLASSES = ["road", "village"]


def run(command, folder, *arguments, loses_side_products=False):
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as printed:
        patch.chdir(folder)
        patch.setenv("DPM_CACHE", str(folder / "cache"))
        patch.setattr(sys, "argv", [f"{command.__name__.split('.')[-1]}.py", *map(str, arguments)])
        command.main()
    assert ("could not write" in printed.getvalue()) == loses_side_products, printed.getvalue()
    return printed.getvalue()


def read_boxes(folder):
    return json.loads((folder / "annotations.json").read_text())


def contents(folder):
    """Every file below a folder, by name."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def read_metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def small_set(folder, count=11):
    """Demo pictures of two classes in class folders, with a COCO file of their boxes. The count is odd on purpose."""
    demo = read_demo(folder / "cache")
    pairs = zip(*([s for s in demo.train if s.label == name] for name in CLASSES), strict=True)
    boxes = {}
    for sample in [sample for pair in pairs for sample in pair][:count]:
        name = sample.file_name.removeprefix("train/")
        write_atomically(folder / "photos" / name, sample.path.read_bytes())
        boxes[name] = [(instance.name, instance.box) for instance in sample.instances]
    write_true_boxes(folder / "boxes.json", folder / "photos", boxes)
    return folder


def write_true_boxes(path, root, boxes):
    """A COCO file from each photo's (class, box) pairs."""
    classes = sorted({name for objects in boxes.values() for name, _ in objects})
    coco = {"images": [], "annotations": [], "categories": [{"id": k, "name": n} for k, n in enumerate(classes, 1)]}
    for number, (file_name, objects) in enumerate(boxes.items(), 1):
        height, width = upright_size(root / file_name)
        coco["images"].append({"id": number, "file_name": file_name, "height": height, "width": width})
        for name, (x1, y1, x2, y2) in objects:
            ids = {"id": len(coco["annotations"]) + 1, "image_id": number, "category_id": classes.index(name) + 1}
            coco["annotations"].append(ids | {"bbox": [round(v, 2) for v in (x1, y1, x2 - x1, y2 - y1)]})
    path.write_text(json.dumps(coco))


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
