"""The masked filters, their training, and pixel masks."""

import itertools
import math

import pytest
import torch
from models import random_component, random_image, random_shape_model
from PIL import Image, ImageDraw

import dpm_torch
from dpm_torch.data.masks import read_outlines
from dpm_torch.data.readers.shape_sets import read_ethz, read_inria_horses, read_pennfudan
from dpm_torch.metrics.detection import Ranking
from dpm_torch.models.masked import MaskedFilters, cell_covers, cell_filters
from dpm_torch.models.windows import Windows, place_in_boxes
from dpm_torch.training.multiple_instance import Bags, KernelSettings, MultipleInstanceSVM
from dpm_torch.training.prototypes import learn_prototypes, medoids
from dpm_torch.training.settings import SVMSettings

COMPONENT = random_component((3, 4), parts=2, part_size=(3, 2))
CELLS = cell_filters(COMPONENT)
LENGTH = len(COMPONENT.weights().flat())


def random_filters(kernel):
    prototypes = learn_prototypes(torch.rand(30, 24) < 0.6, CELLS, (4, 3), kernel, 1.1, torch.Generator())
    weights = torch.randn(int(prototypes.sum()) * 32 + LENGTH - 24 * 32)
    return MaskedFilters(prototypes, CELLS, weights, channels=32, kernel=kernel, beta=1.1)


def written_out(filters, features, masks):
    """Equations 2, 3 and 14, or equation 15, for two windows."""
    cells, total = features[:, : 24 * 32].view(2, 24, 32), float(features[0, 24 * 32 :] @ features[1, 24 * 32 :])
    if filters.kernel == "dot_product":
        return total + float(((cells[0] * masks[0, :, None]) * (cells[1] * masks[1, :, None])).sum())
    for own in (index == CELLS for index in range(3)):
        prototypes = [prototype[own] for prototype in filters.prototypes if prototype[own].any()]
        for prototype in prototypes:
            sides = []
            for mask, phi in zip(masks[:, own], cells[:, own], strict=True):
                distance = float((mask.float() - prototype.float()).norm()) ** (1 if filters.kernel == "norm" else 2)
                sides.append(math.exp(-1.1 * distance / int(prototype.sum())) * phi * prototype[:, None])
            total += float((sides[0] * sides[1]).sum()) / len(prototypes)
    return total


@pytest.mark.parametrize("kernel", ["norm", "squared_norm", "dot_product"])
def test_the_feature_map_gives_the_papers_kernel(kernel, device):
    filters, features, masks = random_filters(kernel), torch.rand(2, LENGTH), torch.rand(2, 24) < 0.5
    expected = written_out(filters, features, masks)
    first, second = filters.to(device).features(features.to(device), masks.to(device))
    assert float(first @ second) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kernel", ["squared_norm", "dot_product"])
def test_inference_finds_the_best_union_of_the_groups_that_a_window_has(kernel):
    filters, features = random_filters(kernel), torch.rand(5, LENGTH)
    covers = torch.nn.functional.one_hot(torch.arange(24).repeat(5, 1) * torch.arange(1, 10, 2)[:, None] % 4).mT.float()
    covers[0, 2:] = 0
    scores, chosen = filters.best_members(features, covers)
    for row, count in enumerate([2, 4, 4, 4, 4]):
        subsets = [list(own) for size in range(count) for own in itertools.combinations(range(count), size + 1)]
        masks = torch.stack([covers[row, subset].sum(0) > 0 for subset in subsets])
        every = filters.features(features[row].expand(len(masks), -1), masks) @ filters.weights
        assert float(scores[row]) == pytest.approx(float(every.max()), abs=1e-3)
        assert chosen[row].nonzero()[:, 0].tolist() == subsets[every.argmax()]


def test_cell_masks_mirror_with_the_twin_and_fill_a_window_without_groups():
    boxes = torch.tensor([[0.0, 0, 40, 30], [0, 0, 10, 15], [30, 0, 40, 15]]) + torch.tensor([0, 0, 99]).view(3, 1, 1)
    none = torch.zeros(3)
    windows = Windows(boxes[:, 0], none, none, none, torch.tensor([False, True, False]), boxes, none)
    covers = cell_covers(COMPONENT, windows, lambda ys, xs: (xs < 15).long(), 2)
    assert covers[0, 0].tolist() == [1, 0.5, 0, 0] * 3 + [1] * 6 + [0] * 6
    assert covers[1, 0, :12].tolist() == [0, 0, 0.5, 1] * 3
    assert covers[2, 0].all() and not covers[:, 1].any()


def test_prototypes_are_the_middles_of_the_clusters():
    kinds = torch.tensor([[1] * 6 + [0] * 6, [0] * 6 + [1] * 6]).bool()
    masks = torch.cat([kinds, (kinds[:, None] ^ torch.eye(12).bool()).flatten(0, 1), torch.zeros(30, 12).bool()])
    found = medoids(masks, 2, "squared_norm", 1.1, torch.Generator())
    assert sorted(found.tolist()) == sorted(kinds.tolist())
    assert medoids(masks[-3:], 2, "norm", 1.1, torch.Generator()).tolist() == [[True] * 12]


def test_the_mi_svm_finds_the_group_that_holds_the_object():
    """Every window has the same two groups. Only the first tells the classes apart."""
    signs, left = torch.arange(60) % 2 * 2 - 1, torch.arange(24) % 2 == 0
    features = torch.rand(60, LENGTH) * 0.2
    features[:, : 24 * 32].view(60, 24, 32)[:, left, :8] += 0.3 * (signs > 0)[:, None, None]
    features[:, 24 * 32 :] = torch.tensor([0.0] * 8 + [1, 0])
    covers = torch.stack([left, ~left]).float().expand(60, -1, -1)
    bags = Bags(features, covers, left.expand(60, -1), signs, torch.arange(60) // 2)
    settings = KernelSettings("squared_norm", [2], 2, [1e4, 1.0], "masks", 1.0, 3)
    svm = MultipleInstanceSVM({0: COMPONENT}, settings, SVMSettings(1, 1, 10, 0, 1, 1, 1, 0.01), torch.Generator())
    scores, chosen = svm.fit({0: bags[:40]}, 2, 1.0)[0].best_members(features[40:], covers[40:])
    assert torch.equal(scores.sign().long(), signs[40:]) and chosen[1::2].tolist() == [[True, False]] * 10
    # With an immense beta, only bags that have the prototype itself are seen at all.
    covers = covers.clone()
    covers[:, :, :] = torch.where(torch.rand(60, 1, 24) < 0.5, covers, covers.flip(1))
    assert svm.choose({0: Bags(features, covers, bags.guesses, signs, bags.photos)}) == (2, 1.0)


def test_a_detection_has_a_box_parts_a_cell_mask_and_a_pixel_mask(tmp_path, device):
    model, images = random_shape_model().to(device), [random_image(), random_image(8, 8)]
    dpm_torch.save(model, tmp_path / "m.safetensors")
    results = model(images, threshold=0.5)
    torch.testing.assert_close(dpm_torch.load(tmp_path / "m.safetensors").to(device)(images, 0.5), results)
    found = results[0]
    assert len(found["scores"]) > 1 and found["scores"].min() > 0.5 and (found["scores"].diff() <= 0).all()
    assert found["cell_masks"].shape[1:] == (4, 4) and found["parts"].shape[1:] == (2, 4)
    for mask, (x1, y1, x2, y2) in zip(found["masks"], found["boxes"].tolist(), strict=True):
        assert 0 < mask.sum() == mask[int(y1) : math.ceil(y2), int(x1) : math.ceil(x2)].sum()
    assert model(images[:1], threshold=99.0)[0]["masks"].shape == (0, 72, 90)


def test_every_given_box_gets_a_placement_and_a_mask():
    model, image = random_shape_model(), random_image()
    boxes = torch.tensor(
        [[10.0, 10, 60, 50], [0, 0, 90, 72], [5, 5, 5, 5], [0, 30, 90, 32], [80, 60, 200, 200], [95, 0, 99, 9]]
    )
    labels = torch.tensor([1, 0, 1, 0, 0, 1])
    windows = place_in_boxes(model.dpm, image, boxes, labels)
    assert torch.equal(windows.labels, labels) and torch.equal(windows.boxes[:2], boxes[:2])
    assert (dpm_torch.ops.boxes.iou(windows.filter_boxes[:, 0], windows.boxes) > 0.19).all()
    assert model.masks_in_boxes(image, boxes, labels).flatten(1).any(1).all()
    with pytest.raises(ValueError, match="classes"):
        model.masks_in_boxes(image, boxes, labels + 1)


def test_detection_rates_stop_at_the_allowed_false_positives():
    ranking = Ranking.of(-torch.arange(6.0), torch.tensor([0, 1, 1, 0, 1, 0]), 4)
    assert [ranking.detection_rate(misses) for misses in (0.9, 1, 1.9, 2)] == [0, 0.5, 0.5, 0.75]


def test_outlines_are_closed_filled_and_matched_to_their_boxes(tmp_path):
    pen = ImageDraw.Draw(picture := Image.new("L", (200, 100), 227))
    pen.rectangle((10, 10, 69, 69), outline=9)
    pen.rectangle((30, 69, 40, 69), fill=227)
    pen.rectangle((100, 20, 149, 59), outline=5)
    picture.save(tmp_path / "a.pgm")
    masks = read_outlines([tmp_path / "a.pgm"], [(10, 10, 70, 70), (160, 0, 200, 50), (100, 20, 150, 60)])
    assert masks.sum((1, 2)).tolist() == pytest.approx([3600, 0, 2000], rel=0.02)


def test_ethz_is_split_in_seeded_halves(samples):
    first, again, other = (read_ethz(samples / "ethz_shape", seed) for seed in (0, 0, 1))
    assert first.classes == ["applelogos", "mugs", "swans"] and first.train == again.train != other.train
    assert [sum(s.label == name for s in first.train) for name in first.classes] == [20, 24, 16]
    assert len(set(first.train + first.test)) == 120 and sum(len(s.instances) for s in first.train + first.test) == 143
    for sample in first.test[::12]:
        for mask, instance in zip(sample.masks(), sample.instances, strict=True):
            x1, y1, x2, y2 = map(round, instance.box)
            assert mask[y1:y2, x1:x2].sum() > max(0.9 * mask.sum(), 0.25 * (x2 - x1) * (y2 - y1))


def test_inria_and_pennfudan_annotations(tmp_path):
    files = {f"{kind}/{number}.jpg": "" for kind in ("pos", "neg") for number in range(53)}
    files |= {f"pos/{number}_entires.groundtruth": "2 3 40.5 50 \r\n\r\n1 1 9 9" for number in range(53)}
    line = 'Bounding box for object 1 "PASpersonWalking" (Xmin, Ymin) - (Xmax, Ymax) : (160, 182) - (302, 431)'
    files |= {"PNGImages/a.png": "", "Annotation/a.txt": f"Image size (X x Y x C) : 559 x 536 x 3\n{line}\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    horses = read_inria_horses(tmp_path, 0)
    assert (len(horses.train), len(horses.labelled().train), len(horses.test)) == (100, 50, 6)
    assert [instance.box for instance in horses.train[0].instances] == [(1, 2, 40.5, 50), (0, 0, 9, 9)]
    assert read_pennfudan(tmp_path, 0).test[0].instances[0].box == (159, 181, 302, 431)
    (tmp_path / "pos/7_entires.groundtruth").write_text("1 2 3")
    with pytest.raises(dpm_torch.InputError, match="7_entires"):
        read_inria_horses(tmp_path, 0)
