"""What we write, other tools and our own readers read back."""

import io
import json
import random
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_masks
from readers import read_coco, read_voc, read_yolo
from torch.nn import functional as F
from torchvision.datasets import CocoDetection, VOCDetection
from torchvision.ops import box_convert
from torchvision.transforms.functional import pil_to_tensor

from dpm_torch import InputError
from dpm_torch.data.exports import EXPORTS
from dpm_torch.data.writers import Detections, run_lengths
from dpm_torch.ops.masks import CroppedMasks
from dpm_torch.storage.run_folder import locked
from dpm_torch.tasks.output import Output

CLASSES = ["<b> & é", "no: 1"]
BOXES = torch.tensor([[0.0, 0, 80, 40], [10, 5, 50, 35]])
MASKS = torch.zeros(2, 40, 80, dtype=torch.bool)
MASKS[0, :, :70], MASKS[1, 5:35, 10:20] = True, True


def encoded(masks):
    return run_lengths(CroppedMasks(masks.shape[1:], [(0, 0)] * len(masks), masks))


def photo(root, name, count=2):
    found = {"boxes": BOXES[:count], "scores": torch.tensor([0.5, -0.8])[:count], "labels": torch.arange(count)}
    return Detections(root / name, name, (40, 80), found, encoded(MASKS[:count]))


@pytest.fixture
def written(tmp_path):
    photos = [photo(tmp_path / "photos", *own) for own in (("a/l'été 1.2.JPG", 2), ("b/l'été 1.2.JPG", 0))]
    for own in photos:
        own.path.parent.mkdir(parents=True)
        Image.new("RGB", (80, 40)).save(own.path)
    with locked(tmp_path / "out") as folder:
        Output(folder, list(EXPORTS)).write_annotations(CLASSES, photos)
    return tmp_path / "photos", tmp_path / "out"


@pytest.mark.parametrize(("read", "name"), [(read_coco, "annotations.json"), (read_voc, "voc"), (read_yolo, "yolo")])
def test_each_format_is_a_data_set_again(written, read, name):
    dataset = read(written[0], written[1] / name)
    full, empty = dataset.train
    assert [instance.name for instance in full.instances] == CLASSES and empty.instances == () == dataset.faults
    torch.testing.assert_close(torch.tensor([i.box for i in full.instances]).float(), BOXES, atol=1e-3, rtol=0)
    assert full.model_labelled and empty.model_labelled
    sure = dataset.above(0).train[0]
    assert (sure.labels, sure.also_shows) == ((full.labels, ()) if name == "yolo" else (("<b> & é",), ("no: 1",)))


def test_torchvision_and_pycocotools_read_them(written):
    root, out = written
    coco = CocoDetection(root, out / "annotations.json")
    _, objects = coco[0]
    assert torch.equal(box_convert(torch.tensor([own["bbox"] for own in objects]), "xywh", "xyxy"), BOXES)
    assert np.array_equal([coco.coco.annToMask(own) for own in objects], MASKS)

    voc = VOCDetection.parse_voc_xml(ElementTree.parse(out / "voc/a/l'été 1.2.xml").getroot())["annotation"]
    assert voc["object"][1]["bndbox"] == {"xmin": "11", "ymin": "6", "xmax": "50", "ymax": "35"}
    lines = torch.tensor(np.loadtxt(out / "yolo/a/l'été 1.2.txt")).float()
    torch.testing.assert_close(box_convert(lines[:, 1:], "cxcywh", "xyxy") * torch.tensor([80, 40] * 2), BOXES)
    assert torch.equal(
        pil_to_tensor(Image.open(out / "png/a/l'été 1.2.png"))[0], torch.where(MASKS[1], 2, MASKS[0].byte())
    )
    assert "Model-labelled" in json.loads((out / "annotations.json").read_text())["info"]["description"]


def test_many_masks_keep_their_numbers(tmp_path):
    masks = torch.eye(300, 3200, dtype=torch.bool).view(300, 40, 80)
    [(_, content)] = EXPORTS["png"].files(CLASSES, [photo(tmp_path, "a.jpg")._replace(masks=encoded(masks))])
    assert np.array(Image.open(io.BytesIO(content))).flatten()[:301].tolist() == [*range(1, 301), 0]


@pytest.mark.parametrize("name", EXPORTS)
def test_no_name_leads_out_of_the_folder(tmp_path, name):
    names = ["../up.jpg", "a/../../../further.jpg", f"{tmp_path}/absolute.jpg"]
    with locked(tmp_path / "deep/er/out") as folder:
        Output(folder, [name]).write_annotations(["../class", "b"], [photo(tmp_path, own) for own in names])
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(files) >= 3 and all(path.is_relative_to(tmp_path / "deep/er/out") for path in files)


def test_photos_that_would_share_a_file_are_named():
    with pytest.raises(InputError, match=r"a\.jpg and a\.png would share"):
        EXPORTS["yolo"].names(["a.jpg", "a.png"])


@pytest.mark.parametrize("seed", range(30))
def test_run_lengths_of_a_crop_are_those_of_the_whole_mask(seed):
    draw = random.Random(seed)
    top, left, bottom, right = (draw.choice(spots) for spots in ([0, 2], [0, 3], [5, 7], [6, 9]))
    masks = CroppedMasks((7, 9), [(top, left)], [torch.rand(bottom - top, right - left) < draw.choice([0, 0.7, 1])])
    [code] = run_lengths(masks)
    expected = coco_masks.encode(np.asfortranarray(masks.whole()[0].numpy()))
    assert code.as_coco()["segmentation"] == {"size": [7, 9], "counts": expected["counts"].decode()}
    assert code.area == masks.crops[0].sum()
    whole = masks.whole()[None].float()
    for size in (7, 9), (3, 4), (1, 1):
        assert np.array_equal(code.pixels(size), F.interpolate(whole, size, mode="nearest-exact")[0, 0])
    assert torch.equal(masks.enlarged((27, 35)).whole().float(), F.interpolate(whole, (27, 35))[0])
