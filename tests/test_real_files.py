"""Files as people save them give the clean file's result; bad ones are listed; outsized ones are refused."""

import json
import re
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import safetensors.torch
import torch
from commands import run, small_set, tiny
from models import random_dpm
from PIL import Image
from readers import read_coco, read_voc

import dpm_torch
from dpm_torch.cli import predict, train
from dpm_torch.data.listing import find_images

TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 5: "TRANSPOSE", 6: "ROTATE_90", 7: "TRANSVERSE", 8: "ROTATE_270"}
CORNERS = "<xmin>11</xmin><ymin>6</ymin><xmax>50</xmax><ymax>25</ymax>"
CLEAN = f"<annotation><object><name>mug</name><bndbox>{CORNERS}</bndbox></object></annotation>"
HEAD = "<part><name>handle</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"


@pytest.mark.parametrize("orientation", TURNS)
def test_boxes_and_masks_stay_on_the_object_of_a_turned_photo(tmp_path, orientation):
    upright = Image.new("L", (80, 40))
    upright.paste(255, (10, 5, 50, 25))
    stored, exif = upright.transpose(Image.Transpose[TURNS[orientation]]), Image.Exif()
    exif[0x0112] = orientation
    stored.save(tmp_path / "a.png", exif=exif)
    for labelled in (upright, stored)[: 1 + (orientation >= 5)]:  # only a photo on its side can be told by its size
        x1, y1, x2, y2 = labelled.getbbox()
        box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "segmentation": [[x1, y1, x2, y1, x2, y2, x1, y2]]}
        image = {"id": 0, "file_name": "a.png", "width": labelled.width, "height": labelled.height}
        coco = {"images": [image], "annotations": [box | {"image_id": 0, "category_id": "9"}]}
        (tmp_path / "a.json").write_text(json.dumps(coco | {"categories": [{"id": 9, "name": "mug"}]}))
        [sample] = read_coco(tmp_path).train
        assert sample.instances[0].box == (10, 5, 50, 25)
        assert torch.equal(sample.masks()[0] > 0, dpm_torch.read_image(sample.path)[0] > 0)


@pytest.mark.parametrize(
    ("old", "new", "box"),
    [
        (">11<", ">11.000000762939453<", (10, 5, 50, 25)),
        (">11<", ">\r\n  11 <", (10, 5, 50, 25)),
        (">11<", ">0<", (0, 5, 50, 25)),
        (">50<", ">83<", (10, 5, 80, 25)),
        ("<name>", f"{HEAD}<name>", (10, 5, 50, 25)),
        ("<name>", "<difficult/><pose> </pose><name>", (10, 5, 50, 25)),
        ("<object>", "<size><width>0</width><height>0</height></size><object>", (10, 5, 50, 25)),
        ("<object>", "<filename>../b.jpg</filename><path>C:\\old\\b.jpg</path><object>", (10, 5, 50, 25)),
        (CLEAN[12:-13], "", None),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_xml_as_tools_save_it(tmp_path, old, new, box, encoding):
    Image.new("RGB", (80, 40)).save(tmp_path / "a.jpg")
    (tmp_path / "a.xml").write_text(CLEAN.replace(old, new), encoding)
    [sample] = read_voc(tmp_path).train
    assert [(own.name, own.box) for own in sample.instances] == [("mug", pytest.approx(box))] * (box is not None)


@pytest.mark.parametrize("kind", ["outside", "nested"])
def test_xml_entities_read_no_file_and_do_not_multiply(tmp_path, kind):
    Image.new("RGB", (80, 40)).save(tmp_path / "a.jpg")
    (tmp_path / "secret").write_text("hunter2")
    nested = '<!ENTITY e0 "ha">' + "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    entities = f'<!ENTITY e9 SYSTEM "{(tmp_path / "secret").as_uri()}">' if kind == "outside" else nested
    (tmp_path / "a.xml").write_text(f"<!DOCTYPE annotation [{entities}]>{CLEAN.replace('mug', '&e9;')}")
    dataset = read_voc(tmp_path)
    assert not dataset.train and len(dataset.faults) == 1 and "hunter2" not in dataset.faults[0]


def test_all_faults_are_listed_before_any_work_and_skipped_only_on_request(tmp_path):
    coco = json.loads((small_set(tmp_path) / "boxes.json").read_text())
    coco["annotations"][0]["bbox"][2] = -20
    (tmp_path / "boxes.json").write_text(json.dumps(coco))
    (tmp_path / "photos/road/01.png").write_bytes((tmp_path / "photos/road/01.png").read_bytes()[:9000])
    (tmp_path / "photos/road/02.png").unlink()
    arguments = [*tiny("detect"), "task.parts=0", "output_dir=out"]
    with pytest.raises(
        SystemExit, match=r"(?s)3 file.*skip_bad.*00.png.*inverted.*01.png.*truncated.*02.png.*no photo"
    ):
        run(train, tmp_path, *arguments)
    assert not (tmp_path / "out").exists()
    printed = run(train, tmp_path, *arguments, "dataset.skip_bad=true")
    assert "Skipping 3 file" in printed and "Training on 8 photos" in printed


@pytest.mark.parametrize(("task", "parts"), [("detect", 0), ("shape", 2)])
def test_odd_shapes_train_to_finite_weights_and_unusable_boxes_are_counted(tmp_path, task, parts):
    coco = json.loads((small_set(tmp_path, 4) / "boxes.json").read_text())  # two photos a class
    odd = {
        "tiny": ((24, 30), [2, 2, 20, 25]),
        "wide": ((800, 160), [9, 40, 771, 61]),
        "blank": ((200, 150), [5, 5, 17, 51]),
    }
    for name, (size, box) in odd.items():
        Image.new("RGB", size, "grey").save(tmp_path / f"photos/{name}.png")
        coco["images"].append({"id": name, "file_name": f"{name}.png"})
        coco["annotations"].append({"image_id": name, "category_id": 1, "bbox": box})
    (tmp_path / "boxes.json").write_text(json.dumps(coco))
    printed = run(train, tmp_path, *tiny(task), f"task.parts={parts}", "output_dir=out")
    assert re.search("road: [3-8] of 9 boxes were not used, being too small or too thin", printed)
    model = dpm_torch.load(tmp_path / "out/model.safetensors")
    assert all(own.isfinite().all() for own in model.state_dict().values())
    results = model([dpm_torch.read_image(tmp_path / f"photos/{name}.png") for name in odd], -1.0)
    assert all(found["boxes"].isfinite().all() for found in results)


def test_a_jobs_pictures_are_not_taken_for_photos(tmp_path):
    dpm_torch.save(random_dpm(), tmp_path / "model.safetensors")
    Image.new("RGB", (80, 60)).save(tmp_path / "a.png")
    run(predict, tmp_path, "model=model.safetensors", "images=.")
    assert len(list(tmp_path.rglob("a.png.jpg"))) == 1 and find_images(tmp_path) == [tmp_path / "a.png"]


CLAIMS = [
    ("radius", 10**6),
    ("layout.levels_per_octave", 10**9),
    ("layout.cell_size", 0),
    ("layout.enlargement", 1000),
    ("layout.min_cells", 0),
    ("layout.stretches", [1e-9]),
    ("components.0.padding", [10**6, 10**6]),
    ("components.0.first_octave", -30),
    ("features", {"name": "dinov2", "tokens": 10**9, "channels": 32}),
    ("features", {"name": "hf-hub:someone/something"}),
    ("components.0.anchors", torch.full((2, 2), 10**9)),
    ("components.0.parts", torch.zeros(10**10, 0, 0, 32)),
    ("components.0.root", torch.zeros(1, 5000, 32)),
]

CAPPED = """
import resource, sys, dpm_torch
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**30, resource.RLIM_INFINITY))
for path in sys.argv[1:]:
    try:
        (dpm_torch.read_image if path.endswith("png") else dpm_torch.load)(path)
    except dpm_torch.InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory")
def test_outsized_claims_are_refused_within_a_gigabyte(tmp_path):
    dpm_torch.save(random_dpm(), tmp_path / "good")
    paths = [tmp_path / f"{number}.safetensors" for number in range(len(CLAIMS))]
    for path, (key, value) in zip(paths, CLAIMS, strict=True):
        with safetensors.safe_open(tmp_path / "good", "pt") as file:
            node = header = json.loads(file.metadata()["dpm_torch"])
        tensors, (*steps, last) = safetensors.torch.load_file(tmp_path / "good"), key.split(".")
        for step in steps:
            node = node[int(step) if step.isdigit() else step]
        (tensors if key in tensors else node)[key if key in tensors else last] = value
        safetensors.torch.save_file(tensors, path, {"dpm_torch": json.dumps(header)})

    Image.new("RGB", (1, 1)).save(huge := tmp_path / "huge.png")
    content = huge.read_bytes()
    chunk = b"IHDR" + struct.pack(">II", 20_000, 20_000) + content[24:29]
    huge.write_bytes(content[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + content[33:])
    command = [sys.executable, "-c", CAPPED, *paths, huge]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True)
    *models, photo = result.stdout.splitlines()
    assert len(models) == len(CLAIMS) and all("must be" in line or "claims" in line for line in models), models
    assert "exceeds limit" in photo


def test_50_megapixels_are_read_and_searched(tmp_path):
    Image.new("L", (8660, 5774), 90).save(tmp_path / "large.jpg")
    model = random_dpm()
    model.layout = type(model.layout)(1, resolution=600)
    [found] = model([dpm_torch.read_image(tmp_path / "large.jpg")], -5.0)
    assert found["boxes"][:, 2].max() > 8000
