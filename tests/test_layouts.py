"""Data sets as labelling tools, contests and operating systems leave them."""

import json
import runpy

import pytest
from PIL import Image
from readers import BOX, LINE, coco, laid_out, xml

from dpm_torch import InputError, read_dataset
from dpm_torch.data.summary import summarise

MASK = Image.new("L", (80, 40), 2)
NAMES = "names: [cup, mug]\n"


def listed(text):
    return text.split(";") if ";" in text else text.split()


def files(photos="", **others):
    """`photos` names some photos. Each other keyword names the files with one usual content."""
    contents = {"xml": xml(), "txt": LINE, "masks": MASK, "junk": "Read me."}
    return dict.fromkeys(listed(photos)) | {name: contents[kind] for kind in others for name in listed(others[kind])}


BOX_LAYOUTS = {
    "Oxford Pets": (
        "voc",
        files(
            "images/a.jpg images/b.jpg",
            xml="annotations/xmls/a.xml",
            masks="annotations/trimaps/a.png annotations/trimaps/b.png",
        )
        | {"annotations/trainval.txt": "a 1 1 1", "annotations/test.txt": "b 1 1 1"},
        "images/a.jpg",
        "",
    ),
    "masks in a folder of any name": ("voc", files("x/a.jpg", xml="y/a.xml", masks="z/a.png"), "x/a.jpg", ""),
    "a mask beside its photo": ("voc", files("a.jpg", xml="a.xml", masks="a.png"), "a.jpg", ""),
    "labelme's drawn copies": (
        "voc",
        files("JPEGImages/a.jpg AnnotationsVisualization/a.jpg", xml="Annotations/a.xml"),
        "JPEGImages/a.jpg",
        "",
    ),
    "CVAT's lists": (
        "voc",
        files(
            "JPEGImages/in/my a.jpg;JPEGImages/b.jpg;JPEGImages/c.jpg",
            xml="Annotations/in/my a.xml;Annotations/b.xml;Annotations/c.xml",
        )
        | {"ImageSets/Main/Train.txt": "in/my a", "ImageSets/Main/Test.txt": "b\r\n".encode("utf-16")}
        | {
            "ImageSets/Main/Validation.txt": "c",
            "ImageSets/Segmentation/Test.txt": "c",
            "ImageSets/Main/mug_test.txt": "c -1",
        },
        "JPEGImages/in/my a.jpg;JPEGImages/c.jpg",
        "JPEGImages/b.jpg",
    ),
    "two years with the same names": (
        "voc",
        files(
            " ".join(f"VOC{year}/JPEGImages/{name}.jpg" for year in (2007, 2012) for name in "ab"),
            xml=" ".join(f"VOC{year}/Annotations/{name}.xml" for year in (2007, 2012) for name in "ab"),
        )
        | {"VOC2007/ImageSets/Main/trainval.txt": "a", "VOC2007/ImageSets/Main/test.txt": "b"}
        | {"VOC2012/ImageSets/Main/train.txt": "b"},
        "VOC2007/JPEGImages/a.jpg VOC2012/JPEGImages/b.jpg",
        "VOC2007/JPEGImages/b.jpg",
    ),
    "each camera's own folders": (
        "voc",
        files("cam1/frames/0.jpg cam2/frames/0.jpg", xml="cam1/marked/0.xml cam2/marked/0.jpg.xml")
        | {"cam1/lens.xml": "<lens/>"},
        "cam1/frames/0.jpg cam2/frames/0.jpg",
        "",
    ),
    "test is one class of several": (
        "voc",
        files("test/a.jpg exam/b.jpg", xml="test/a.xml exam/b.xml"),
        "test/a.jpg exam/b.jpg",
        "",
    ),
    "test beside the rest": (
        "voc",
        files("test/a.jpg images/b.jpg", xml="test/a.xml images/b.xml"),
        "images/b.jpg",
        "test/a.jpg",
    ),
    "split annotations, one folder of photos": (
        "voc",
        files("images/a.jpg images/b.jpg", xml="train_labels/a.xml test_labels/b.xml"),
        "images/a.jpg",
        "images/b.jpg",
    ),
    "a COCO file beside its own splits": (
        "coco",
        files("a.jpg b.jpg")
        | {"all.json": coco("a.jpg", "b.jpg"), "train.json": coco("a.jpg"), "val.json": coco("b.jpg")},
        "a.jpg",
        "b.jpg",
    ),
    "a contest's test file has no boxes": (
        "coco",
        files("a.jpg b.jpg c.jpg")
        | {"train.json": coco("a.jpg"), "val.json": coco("b.jpg")}
        | {"test.json": json.dumps({"images": [{"id": 1, "file_name": "c.jpg"}], "annotations": [], "categories": []})},
        "a.jpg",
        "b.jpg",
    ),
    "CVAT's subsets": (
        "coco",
        files("images/Train/a.jpg images/Validation/a.jpg")
        | {f"annotations/instances_{name}.json": coco("a.jpg") for name in ("Train", "Validation")},
        "images/Train/a.jpg",
        "images/Validation/a.jpg",
    ),
    "test is a word of a file's subject": (
        "coco",
        files("a.jpg b.jpg") | {"beakers.json": coco("a.jpg"), "test_tubes.json": coco("b.jpg"), "latest.json": ""},
        "a.jpg b.jpg",
        "",
    ),
    "the file outranks the folder": (
        "coco",
        files("train/a.jpg val/b.jpg") | {"train.json": coco("b.jpg"), "val.json": coco("a.jpg")},
        "val/b.jpg",
        "train/a.jpg",
    ),
    "Label Studio's paths": (
        "coco",
        files("images/a.jpg") | {"result.json": coco("images\\/1/a.jpg")},
        "images/a.jpg",
        "",
    ),
    "Roboflow's YOLO, without its test folder": (
        "yolo",
        files(
            "train/images/a.jpg valid/images/b.jpg",
            txt="train/labels/a.txt valid/labels/b.txt",
            junk="README.dataset.txt",
        )
        | {"data.yaml": f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 2\n{NAMES}"},
        "train/images/a.jpg",
        "valid/images/b.jpg",
    ),
    "a data.yaml from another machine": (
        "yolo",
        files(
            "images/one/a.jpg images/two/a.jpg images/spare/a.jpg",
            txt="labels/one/a.txt labels/two/a.txt labels/spare/a.txt",
        )
        | {
            "data.yaml": f"path: C:\\Users\\me\\set\ntrain: [images\\One]\nval: /content/set/images/two\ntest:\n{NAMES}"
        },
        "images/one/a.jpg",
        "images/two/a.jpg",
    ),
    "a backup of the labels": (
        "yolo",
        files("images/a.jpg", txt="labels/a.txt") | {"labels_old/a.txt": "0 .5 .5 .1 .1", "data.yaml": NAMES},
        "images/a.jpg",
        "",
    ),
    "valid is a file's subject": (
        "coco",
        files("a.jpg b.jpg") | {"valid.json": coco("a.jpg"), "invalid.json": coco("b.jpg")},
        "a.jpg b.jpg",
        "",
    ),
    "val is train again": (
        "yolo",
        files("images/a.jpg", txt="labels/a.txt")
        | {"set.yaml": f"train: images\nval: images\n{NAMES}", "net.yaml": "nc: 80\nbackbone: []"},
        "images/a.jpg",
        "",
    ),
    "lists in data.yaml": (
        "yolo",
        files("images/a.jpg images/b.jpg", txt="labels/a.txt labels/b.txt")
        | {
            "data.yaml": f"train: one.txt\nval: two.txt\n{NAMES}",
            "one.txt": "./images/a.jpg",
            "two.txt": "/old/images/b.jpg",
        },
        "images/a.jpg",
        "images/b.jpg",
    ),
    "CVAT's Darknet": (
        "yolo",
        files("obj_Train_data/a.jpg obj_Test_data/a.jpg", txt="obj_Train_data/a.txt obj_Test_data/a.txt")
        | {
            "obj.data": "classes = 2\nTrain = data/Train.txt\nTest = data/Test.txt\nnames = data/obj.names",
            "obj.names": "cup\nmug",
        }
        | {"Train.txt": "data/obj_Train_data/a.jpg", "Test.txt": "data/obj_Test_data/a.jpg"},
        "obj_Train_data/a.jpg",
        "obj_Test_data/a.jpg",
    ),
    "labelImg's lists grow, and some photos wait": (
        "yolo",
        files("images/a.jpg todo/b.jpg runs/detect/predict/a.jpg", txt="labels/a.txt runs/detect/predict/labels/a.txt")
        | {"classes.txt": "cup", "labels/classes.txt": "cup\r\nmug\r\n"},
        "images/a.jpg",
        "",
    ),
    "a contest's test photos have no labels": (
        "yolo",
        files("train/a.jpg val/b.jpg test/c.jpg", txt="train/a.txt val/b.txt")
        | {"data.yaml": f"train: train\nval: val\ntest: test\n{NAMES}"},
        "train/a.jpg",
        "val/b.jpg",
    ),
}

FOLDER_LAYOUTS = {  # The photos, and the class of each that trains or tests.
    "val trains where there is a test": ("train/a/1.jpg val/a/2.jpg test/a/3.jpg", "a a", "a"),
    "Kaggle's doubled folders": (
        "seg_train/seg_train/a/1.jpg seg_test/seg_test/a/2.jpg seg_pred/seg_pred/3.jpg",
        "a",
        "a",
    ),
    "unlabelled test photos": ("train/a/1.jpg train/b/1.jpg valid/a/2.jpg test/3.jpg", "a b", "a"),
    "further folders beside the splits": ("Train/a/1.jpg Train/b/1.jpg Test/2.jpg Meta/a.jpg", "a b", ""),
    "an archive's own folder": ("set/training_set/a/1.jpg set/test_set/a/2.jpg __MACOSX/set/a/._1.jpg", "a", "a"),
    "splits within classes": ("a/train/1.jpg a/test/2.jpg b/train/1.jpg b/test/2.jpg", "a b", "a b"),
    "a test folder beside the classes": ("a/1.jpg b/1.jpg test/a/2.jpg", "a b", "a"),
    "the splits' names are classes": ("train/1.jpg test/2.jpg bus/3.jpg valid/4.jpg", "bus test train valid", ""),
    "valid and invalid": ("train/valid/1.jpg train/invalid/1.jpg test/valid/2.jpg", "invalid valid", "valid"),
    "other spellings": ("Train/Caf\u00e9/1.jpg TEST/cafe\u0301/2.jpg", "Caf\u00e9", "Caf\u00e9"),
    "a class with subfolders": ("a/x/1.jpg a/y/2.jpg", "a a", ""),
}


def assert_all_accounted_for(dataset, root, names):
    """Each photo is a sample or was passed over, itself or with its folder."""
    used = {sample.file_name for sample in dataset.train + dataset.test}
    passed_over = tuple(name for reason in dataset.passed_over.values() for name in reason)
    assert not used & set(passed_over)
    assert all(name in used or name.startswith(passed_over) for name in names if name.endswith((".jpg", ".png")))
    assert f"Passed over {len(passed_over)} file" in summarise(dataset)


def test_the_shared_layouts(cases):
    layouts = runpy.run_path(str(cases / "layouts.py"))
    assert len(layouts["CASES"]) >= 9 and layouts["failures"](layouts["CASES"], read_dataset) == {}


@pytest.mark.parametrize("name", BOX_LAYOUTS)
def test_box_sets(tmp_path, name):
    form, content, train, test = BOX_LAYOUTS[name]
    dataset = read_dataset(form, laid_out(tmp_path, content))
    assert sorted(sample.file_name for sample in dataset.train) == sorted(listed(train))
    assert sorted(sample.file_name for sample in dataset.test) == sorted(listed(test))
    for sample in dataset.train + dataset.test:
        assert [(instance.name, instance.box) for instance in sample.instances] == [("mug", pytest.approx(BOX))]
    assert_all_accounted_for(dataset, tmp_path, content)


@pytest.mark.parametrize("name", FOLDER_LAYOUTS)
def test_class_folders(tmp_path, name):
    photos, train, test = FOLDER_LAYOUTS[name]
    dataset = read_dataset("folder", laid_out(tmp_path, files(photos)))
    assert [sample.label for sample in dataset.train] == listed(train)
    assert [sample.label for sample in dataset.test] == listed(test)
    assert_all_accounted_for(dataset, tmp_path, listed(photos))


def test_class_folders_follow_their_lists_and_leave_out_masks(tmp_path):
    content = files("images/a/1.jpg images/a/2.jpg images/b/1.jpg", masks="images/a/masks/1_mask.png")
    dataset = read_dataset(
        "folder", laid_out(tmp_path, content | {"meta/train.txt": "a/1\nb/1", "meta/test.txt": "a/2"})
    )
    assert [s.file_name for s in dataset.train] == ["images/a/1.jpg", "images/b/1.jpg"] and dataset.classes == [
        "a",
        "b",
    ]
    assert [s.file_name for s in dataset.test] == ["images/a/2.jpg"]
    assert dataset.passed_over == {"masks or label maps": ("images/a/masks/1_mask.png",)}


def test_a_folder_that_could_be_a_split_or_a_class_is_the_users_to_decide(tmp_path):
    laid_out(tmp_path, files("train/red/1.jpg train/blue/2.jpg bus/red/3.jpg"))
    with pytest.raises(InputError, match=r"train could be a split, or a class beside .*bus.*dataset\.split_folders"):
        read_dataset("folder", tmp_path)
    assert read_dataset("folder", tmp_path, split_folders=False).classes == ["bus", "train"]
    assert read_dataset("folder", tmp_path, split_folders=True).classes == ["blue", "red"]


@pytest.mark.parametrize(
    ("form", "content", "message"),
    [
        ("folder", files("train/cat.1.jpg test/1.jpg"), "not one folder of photos for each class.*split_folders=false"),
        ("folder", files("a/1.jpg", junk="b/1.CR2"), "the class b has only pictures in formats that cannot be read"),
        (
            "yolo",
            files("0.jpg 0.jpeg 1.jpg", txt="0.txt 1.txt") | {"data.yaml": NAMES},
            r"0\.txt: it could mean .*0\.jpeg or .*0\.jpg",
        ),
        (
            "yolo",
            files("a.jpg", txt="a.txt") | {"data.yaml": NAMES, "classes.txt": "mug\ncup"},
            r"data\.yaml and .*classes\.txt disagree",
        ),
        (
            "yolo",
            files("a.jpg", txt="a.txt") | {"data.yaml": f"train: gone\n{NAMES}"},
            "train photos in gone, which is not in",
        ),
        ("yolo", files("a.jpg", txt="b.txt") | {"data.yaml": NAMES}, "no .txt file .* has the name of a photo"),
        (
            "voc",
            files("images/b.jpg", xml="xmls/a.xml xmls/b.xml", masks="trimaps/a.png trimaps/b.png"),
            r"a\.xml: there is no photo",
        ),
        (
            "voc",
            files("a.jpg", xml="a.xml") | {"labels/a.xml": xml(corners=(1, 1, 9, 9))},
            "different boxes.*dataset.annotations=",
        ),
        (
            "coco",
            files("train/b.jpg val/a.jpg") | {"train.json": coco("a.jpg", "b.jpg"), "val.json": coco("a.jpg")},
            r"train\.json: there is no photo",
        ),
    ],
)
def test_what_is_ambiguous_or_lost_is_named(tmp_path, form, content, message):
    with pytest.raises(InputError, match=message):
        read_dataset(form, laid_out(tmp_path, content))


def test_a_link_to_a_folder_is_followed_once(tmp_path):
    laid_out(tmp_path, files("elsewhere/1.jpg set/a/1.jpg"))
    (tmp_path / "set/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/a/loop").symlink_to(tmp_path / "set")
    assert [sample.file_name for sample in read_dataset("folder", tmp_path / "set").train] == ["a/1.jpg", "b/1.jpg"]


def test_the_summary_counts_by_split_and_class(tmp_path):
    content = files("train/a.jpg train/b.jpg train/c.jpg val/a.jpg", txt="train/a.txt val/a.txt", junk="train/d.NEF")
    content |= {"train/b.txt": f"{LINE}\n0{LINE[1:]}\n0 .2 .2 .1 .1", "data.yaml": NAMES}
    lines = summarise(read_dataset("yolo", laid_out(tmp_path, content))).splitlines()
    assert [line.split() for line in lines[2:5]] == [
        ["cup", "1", "2", "2", "0", "0", "1"],
        ["mug", "2", "2", "1", "1", "1", "0"],
        ["(all)", "3", "4", "1", "1", "1", "0"],
    ]
    assert "cannot be read" in lines[-1] and lines[-1].endswith("train/d.NEF")


def test_python_takes_the_commands_settings(tmp_path, monkeypatch):
    laid_out(tmp_path, files("scene15/a/1.jpg scene15/cafe\u0301/1.jpg"))
    monkeypatch.setenv("DPM_DATA", str(tmp_path))
    dataset = read_dataset("scene15", classes=["caf\u00e9"])
    assert [sample.labels for sample in dataset.train] == [(), ("cafe\u0301",)]
    for arguments, settings, message in (
        (["voc"], {}, "needs dataset.root"),
        (["csv"], {}, "The choices are"),
        (["demo"], {"clases": []}, "no setting clases"),
    ):
        with pytest.raises(InputError, match=message):
            read_dataset(*arguments, **settings)
