"""Users' own boxes, as their tools save them."""

import pytest
from readers import BOX, LINE, coco, laid_out, read_coco, read_voc, read_yolo, xml

from dpm_torch import InputError
from dpm_torch.errors import require_none


@pytest.mark.parametrize(
    ("read", "files", "train", "test"),
    [
        (read_voc, {"é 1.2.JPG": 6, "é 1.2.xml": xml(), "._é 1.2.xml": "", "b.jpg": None}, ["é 1.2.JPG"], []),
        (
            read_voc,
            {f"{s}/a.{k}": v for s in ("train", "valid") for k, v in (("png", None), ("xml", xml((0, 0))))},
            ["train/a.png"],
            ["valid/a.png"],
        ),
        (
            read_voc,
            {
                "JPEGImages/a.jpg": None,
                "JPEGImages/b.jpg": None,
                "SegmentationClass/a.png": None,
                "Annotations/a.xml": xml(),
                "Annotations/b.xml": xml(),
                "ImageSets/Main/val.txt": "b\r\n",
            },
            ["JPEGImages/a.jpg"],
            ["JPEGImages/b.jpg"],
        ),
        (
            read_coco,
            {"images/a.jpg": 6, "annotations/instances_default.json": coco("C:\\old\\a.jpg"), "notes.json": "[]"},
            ["images/a.jpg"],
            [],
        ),
        (
            read_coco,
            {
                f"{s}/{k}": v
                for s in ("train", "test")
                for k, v in (("a.jpg", None), ("_annotations.coco.json", coco("a.jpg")))
            },
            ["train/a.jpg"],
            ["test/a.jpg"],
        ),
        (
            read_coco,
            {
                "train2017/a.jpg": None,
                "val2017/a.jpg": None,
                "annotations/instances_train2017.json": coco("a.jpg"),
                "annotations/instances_val2017.json": coco("a.jpg"),
            },
            ["train2017/a.jpg"],
            ["val2017/a.jpg"],
        ),
        (
            read_coco,
            {"x/a.jpg": None, "test-tube/a.jpg": None, "a.json": coco("x/a.jpg", "test-tube/a.jpg")},
            ["x/a.jpg", "test-tube/a.jpg"],
            [],
        ),
        (read_coco, {"e\u0301.JPG": None, "a.json": coco("\u00e9.jpg")}, ["e\u0301.JPG"], []),
        (read_yolo, {"a.jpg": 6, "a.txt": f"\ufeff{LINE}\r\n\r\n", "classes.txt": "cup\nmug\n"}, ["a.jpg"], []),
        (
            read_yolo,
            {
                "images/train/a.jpg": None,
                "images/val/a.jpg": None,
                "labels/train/a.txt": LINE,
                "labels/val/a.txt": "1 .125 .125 .625 .125 .5 .875",
                "data.yaml": "names: {1: mug}",
            },
            ["images/train/a.jpg"],
            ["images/val/a.jpg"],
        ),
    ],
)
def test_each_layout_gives_the_same_box(tmp_path, read, files, train, test):
    dataset = read(laid_out(tmp_path, files))
    assert [[sample.file_name for sample in part] for part in (dataset.train, dataset.test)] == [train, test]
    for sample in dataset.train + dataset.test:
        assert sample.labels == ("mug",) and [instance.box for instance in sample.instances] == [pytest.approx(BOX)]


def test_photos_without_yolo_boxes_are_negatives(tmp_path):
    files = {"a.jpg": None, "a.txt": LINE, "b.jpg": None, "b.txt": "", "c.jpg": None, "obj.names": "cup\nmug"}
    assert [sample.labels for sample in read_yolo(laid_out(tmp_path, files)).train] == [("mug",), (), ()]


def test_yolo_names_stay_text(tmp_path):
    files = {"a.jpg": None, "a.txt": f"{LINE}\n0{LINE[1:]}", "data.yaml": "names: [no, 010]"}
    assert read_yolo(laid_out(tmp_path, files)).classes == ["010", "no"]


def test_coco_crowds_are_difficult_and_outlines_are_true_masks(tmp_path):
    text = coco("a.jpg", iscrowd=1, bbox=[-2, 5, 84, 30], segmentation=[[10, 5, 50, 5, 50, 35, 10, 35]])
    laid_out(tmp_path, {"photos/a.jpg": None, "elsewhere.json": text})
    [sample] = read_coco(tmp_path / "photos", tmp_path / "elsewhere.json").train
    assert sample.also_shows == ("mug",) and sample.instances[0].box == (0, 5, 80, 35) and sample.masks().sum() == 1200


@pytest.mark.parametrize(
    ("read", "files", "message"),
    [
        (
            read_voc,
            {"a.jpg": None, "a.xml": "<a", "b.xml": xml(), "c.jpg": None, "c.xml": xml(corners=(9, 9, 2, 20))},
            r"(?s)a\.xml.*b\.xml: there is no photo.*c\.xml.*inverted",
        ),
        (read_voc, {"a.jpg": None, "a.xml": xml((40, 80))}, "for 40 x 80 pixels, but .* 80 x 40 when upright"),
        (read_voc, {"a.jpg": 6, "a.xml": xml((160, 80))}, "for 160 x 80 pixels"),
        (read_voc, {"a.jpg": None, "a.png": None, "a.xml": xml()}, "could mean"),
        (read_voc, {"a.jpg": None}, "no .xml"),
        (read_voc, {"x/a.jpg": None, "x/a.xml": xml(), "y/a.xml": xml()}, "y/a.xml: there is no photo"),
        (read_coco, {"a.jpg": None, "a.json": coco("a.jpg")[:-9]}, "a.json as a COCO"),
        (read_coco, {"a.jpg": None, "a.json": coco("a.jpg", category_id=3)}, "a.jpg: '3' is missing"),
        (read_coco, {"a.jpg": None, "a.json": coco("a.jpg"), "b.json": coco("a.jpg")}, "dataset.annotations="),
        (read_yolo, {"a.jpg": None, "a.txt": LINE}, "classes.txt"),
        (read_yolo, {"a.jpg": None, "a.txt": LINE, "classes.txt": "mug"}, "class 1 has no name"),
        (read_yolo, {"a.jpg": None, "a.txt": "0 30 20 40 30", "classes.txt": "mug"}, "lies beyond"),
    ],
)
def test_faults_are_named(tmp_path, read, files, message):
    with pytest.raises(InputError, match=message):
        require_none(read(laid_out(tmp_path, files)).faults, "")
