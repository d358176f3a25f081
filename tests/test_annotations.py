"""What the rows and entries of annotation files mean."""

import json

import pytest
import torch
from PIL import Image
from readers import BOX, LINE, coco, laid_out, xml

from dpm_torch import InputError, read_dataset
from dpm_torch.metrics.detection import HIT, IGNORED, MISS, match

POLYGON = "1 .125 .125 .625 .125 .625 .875 .3 .8"
RUNS = {"size": [40, 80], "counts": [405, 30, 2765]}


def read_rows(root, rows, description=""):
    laid_out(root, {"a.jpg": None, "a.txt": rows, "data.yaml": f"names: [cup, mug]\n{description}"})
    return read_dataset("yolo", root).train[0]


@pytest.mark.parametrize(
    ("row", "description", "score", "model_labelled"),
    [
        (LINE.replace(".", ","), "", None, False),
        (f"{LINE}\r\n{LINE}\r\n".encode("utf-16"), "", None, False),
        (LINE.replace("1 ", "1.0\t"), "", None, False),
        (f"{LINE} 0.8", "", 0.8, True),
        (f"{LINE} 7", "", None, True),
        (f"{LINE} 0.8 7", "", 0.8, True),
        (f"{LINE} 0.8 1", "", 0.8, True),
        (f"{LINE} .2 .3 2 .5 .7 1", "", None, False),
        (f"{LINE} .2 .3 2 0 0 0 .5 .7 1", "kpt_shape: [3, 3]", None, False),
        (f"{LINE} .2 .3 .5 .7", "kpt_shape: [2, 2]", None, False),
        (f"{LINE} .2 .3 .9 .5 .7 .9 0.8 7", "kpt_shape: [2, 3]", 0.8, True),
        (POLYGON, "", None, False),
        (f"{POLYGON} 0.8", "", 0.8, True),
        (f"{POLYGON} 0.8 7", "", 0.8, True),
    ],
)
def test_each_kind_of_yolo_row_gives_its_box(tmp_path, row, description, score, model_labelled):
    sample = read_rows(tmp_path, row, description)
    assert [(i.box, i.score) for i in sample.instances] == [(pytest.approx(BOX), score)]
    assert sample.model_labelled == model_labelled


def test_rows_that_could_be_keypoints_or_polygons_are_refused_by_name(tmp_path):
    with pytest.raises(InputError, match=r"a\.txt.*keypoints or polygons.*kpt_shape"):
        read_rows(tmp_path, f"{LINE} .2 .3 .5 .7")
    assert read_rows(tmp_path, f"{LINE} .2 .3 .5 .7", "task: segment").instances[0].box == (16, 12, 40, 30)


def test_a_yolo_confidence_is_a_score(tmp_path):
    read_rows(tmp_path, f"{LINE} 0.8\n0{LINE[1:]} 0.3")
    assert read_dataset("yolo", tmp_path, min_score=0.5).classes == ["mug"]


def test_a_bare_count_of_classes_names_them_as_ultralytics_does(tmp_path):
    assert read_dataset("yolo", laid_out(tmp_path, {"a.jpg": None, "a.txt": LINE, "data.yaml": "nc: 2"})).classes == [
        "class_1"
    ]


@pytest.mark.parametrize(
    "entry",
    [
        {"segmentation": [10, 5, 50, 5, 50, 35, 10, 35]},
        {"segmentation": [[10, 5], [50, 5], [50, 35], [10, 35]]},
        {"segmentation": [[10, 5, 50, 5, 50, 35, 10, 35]], "bbox": []},
    ],
)
def test_each_spelling_of_a_polygon_is_its_mask(tmp_path, entry):
    [sample] = read_dataset("coco", laid_out(tmp_path, {"a.jpg": None, "a.json": coco("a.jpg", **entry)})).train
    assert sample.instances[0].box == BOX and sample.masks()[0, 5:35, 10:50].sum() == sample.masks().sum() == 1200


@pytest.mark.parametrize(("attributes", "crowd"), [({"attributes": {"occluded": False}}, False), ({}, True)])
def test_cvats_painted_objects_are_no_crowds(tmp_path, attributes, crowd):
    content = json.loads(coco("a.jpg", **attributes).lstrip("\ufeff"))
    content["annotations"].append(
        content["annotations"][0] | {"iscrowd": 1, "segmentation": RUNS, "bbox": [10, 5, 1, 30]}
    )
    [sample] = read_dataset("coco", laid_out(tmp_path, {"a.jpg": None, "a.json": json.dumps(content)})).train
    assert [(i.crowd, i.difficult) for i in sample.instances] == [(False, False), (crowd, crowd)]
    assert sample.masks()[1, 5:35, 10].all()


def test_a_crowd_excuses_any_number_of_detections_within_it_but_hides_no_object():
    truth, crowds = torch.tensor([[0.0, 0, 100, 100], [10, 10, 30, 30]]), torch.tensor([True, False])
    found = torch.tensor([[10.0, 10, 30, 30], [10, 10, 30, 30], [60, 60, 70, 70], [95, 0, 115, 20]])
    assert match(found, truth, crowds, crowds).tolist() == [HIT, IGNORED, IGNORED, MISS]


def boxes(root, **settings):
    return {sample.file_name: sample.instances[0].box for sample in read_dataset("voc", root, **settings).train}


def test_boxes_on_one_stored_picture_are_on_all_of_them(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (80, 80)).save(tmp_path / "square.jpg", exif=exif)
    content = {"side.jpg": 6, "side.xml": xml((40, 80), (6, 31, 35, 70)), "square.xml": xml((80, 80), (6, 31, 35, 70))}
    content |= {"over.jpg": 3, "over.xml": xml(corners=(31, 6, 70, 35)), "plain.jpg": None, "plain.xml": xml()}
    assert set(boxes(laid_out(tmp_path, content)).values()) == {BOX}

    laid_out(tmp_path, {"upright.jpg": 6, "upright.xml": xml()})
    with pytest.raises(InputError, match=r"over\.xml.*upright\.jpg.*side\.jpg.*dataset\.boxes_on"):
        boxes(tmp_path)
    assert set(boxes(tmp_path, boxes_on="stored").values()) == {BOX}
    assert boxes(tmp_path, boxes_on="upright")["over.jpg"] == (30, 5, 70, 35)
