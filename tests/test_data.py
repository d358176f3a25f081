import csv
import random
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from dpm_torch import InputError, read_dataset, read_image
from dpm_torch.data.demo import draw_scene
from dpm_torch.data.images import photo_fault
from dpm_torch.data.listing import find_images
from dpm_torch.data.readers.mit67 import read_mit67
from dpm_torch.data.splits import hold_out
from dpm_torch.data.writers import predictions_file


def make_photos(root, *names):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8 + number, 8)).save(root / name, "PNG")


def names(samples):
    return [(sample.label, sample.file_name) for sample in samples]


def test_photos_read_the_same_however_they_were_saved(tmp_path):
    grey = np.random.default_rng(0).integers(256, size=(12, 20), dtype=np.uint8)
    image, exif = Image.fromarray(grey), Image.Exif()
    exif[0x0112] = 6  # stored on its side
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    image.save(tmp_path / "really a gif.jpg", "GIF")
    image.convert("RGBA").save(tmp_path / "alpha.png")
    image.convert("CMYK").save(tmp_path / "cmyk.tif")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "16-bit.png")
    paths = find_images(tmp_path)
    assert len(paths) == 5
    for path in paths:
        assert torch.equal(read_image(path), torch.tensor(grey).expand(3, -1, -1)), path.name


def test_transparent_pixels_are_white(tmp_path):
    Image.new("RGBA", (4, 4), (10, 20, 30, 0)).save(tmp_path / "clear.png")
    assert read_image(tmp_path / "clear.png").eq(255).all()


def test_each_bad_photo_has_its_cause(tmp_path):
    draw_scene("road", random.Random(0)).save(tmp_path / "good.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "good.jpg").read_bytes()[:3000])
    (tmp_path / "text.jpg").write_text("not a photo")
    good, cut, text, gone = (photo_fault(tmp_path / f"{name}.jpg") for name in ("good", "cut", "text", "gone"))
    assert good is None and "cut.jpg: image file is truncated" in cut and "text.jpg" in text and "No such file" in gone


def test_class_folders_ignore_stray_files(tmp_path):
    make_photos(tmp_path, "café/it's 1.JPG", "café/._it's 1.JPG", "b/deep/x.png", "__MACOSX/b/x.png", ".cache/y.png")
    (tmp_path / "b" / "Thumbs.db").write_text("")
    (tmp_path / "empty").mkdir()
    assert names(read_dataset("folder", tmp_path).train) == [("b", "b/deep/x.png"), ("café", "café/it's 1.JPG")]


@pytest.mark.parametrize(("train", "test"), [("train", "test"), ("train", "val"), ("Train", "valid")])
def test_split_folders(tmp_path, train, test):
    make_photos(tmp_path, f"{train}/a/1.png", f"{train}/b/1.png", f"{test}/b/2.png")
    dataset = read_dataset("folder", tmp_path)
    assert dataset.classes == ["a", "b"]
    assert names(dataset.test) == [("b", f"{test}/b/2.png")]


def test_train_can_be_a_class(tmp_path):
    make_photos(tmp_path, "train/1.png", "bus/1.png")
    assert read_dataset("folder", tmp_path).classes == ["bus", "train"]


@pytest.mark.parametrize(
    ("files", "message"),
    [(["1.png"], "one folder of photos for each class"), (["train/a/1.png", "test/b/1.png"], "lacks: b")],
)
def test_wrong_layouts_are_named(tmp_path, files, message):
    make_photos(tmp_path, *files)
    with pytest.raises(InputError, match=message):
        read_dataset("folder", tmp_path)


def test_holding_out_is_seeded_by_class_and_keeps_copies_together(tmp_path):
    make_photos(tmp_path, *(f"a/{i}.png" for i in range(20)), "pair/1.png", "pair/2.png", "single/1.png")
    for i in range(20):
        shutil.copy(tmp_path / f"a/{i}.png", tmp_path / f"a/{i} copy.png")
    dataset = read_dataset("folder", tmp_path)
    split = hold_out(dataset, 0.2, seed=0)
    assert [sample.label for sample in split.test] == ["a"] * 8 + ["pair"]
    assert not {s.path.read_bytes() for s in split.test} & {s.path.read_bytes() for s in split.train}
    assert split == hold_out(dataset, 0.2, seed=0)
    assert split.test != hold_out(dataset, 0.2, seed=1).test


def test_roboflows_variants_of_a_photo_are_held_out_together(tmp_path):
    make_photos(tmp_path, *(f"a/{photo}_jpg.rf.{photo:016x}{k:016x}.jpg" for photo in range(20) for k in range(3)))
    shutil.copy(next(tmp_path.glob("a/7_*")), tmp_path / "a/renamed.jpg")
    for seed in range(8):
        split = read_dataset("folder", tmp_path, hold_out=0.3, seed=seed)
        train, test = (
            {s.path.name.replace("renamed.", "7_").split("_")[0] for s in part} for part in (split.train, split.test)
        )
        assert len(test) == 6 and not train & test


def test_mit67_lists(samples):
    dataset = read_mit67(samples / "mit67")
    assert (len(dataset.classes), len(dataset.train), len(dataset.test)) == (67, 5360, 1340)
    present = {sample.path: sample for sample in dataset.train + dataset.test if sample.path.exists()}
    assert len(present) >= 10  # the other sample photos are in neither list
    assert all(path.parent.name == sample.label and read_image(path).shape[0] == 3 for path, sample in present.items())


def test_mit67_lists_as_windows_saves_them(tmp_path):
    for name in "TrainImages.txt", "TestImages.txt":
        (tmp_path / name).write_bytes("\ufeffbar/l'été 1.JPG\r\n\r\ngym\\2.jpg".encode())
    assert names(read_mit67(tmp_path).train) == [("bar", "Images/bar/l'été 1.JPG"), ("gym", "Images/gym/2.jpg")]


def test_names_stay_text_in_the_csv():
    rows = list(csv.reader(predictions_file([('a,"b".jpg', "=1+1", 0.5)]).decode().splitlines()))
    assert rows == [["file_name", "label", "confidence"], ['a,"b".jpg', "'=1+1", "0.500000"]]
