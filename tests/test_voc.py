"""Reading PASCAL VOC, its subsets, and the rules by which poses are scored."""

import pytest
import torch
from voc import write_voc

from dpm_torch.data.readers.pascal07 import read_pascal07, read_pascal07_subset
from dpm_torch.data.samples import Instance
from dpm_torch.tasks.detection_evaluation import evaluate_detections


def annotation(*objects):
    return f"<annotation>{''.join(objects)}</annotation>"


def thing(name, box=(1, 1, 10, 20), extra="", **tags):
    corners = "".join(f"<{tag}>{v}</{tag}>" for tag, v in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
    own = "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags.items())
    return f"<object>{extra}<name>{name}</name>{own}<bndbox>{corners}</bndbox></object>"


def test_boxes_become_half_open_and_parts_are_not_objects(tmp_path):
    head = thing("head", (2, 2, 3, 3)).replace("object>", "part>")
    objects = thing("person", (0, 5.5, 10, 20), head), thing("dog", pose="Left", difficult=1, truncated=1)
    write_voc(tmp_path, {"a": annotation(*objects), "b": annotation()})
    first, second = read_pascal07(tmp_path).train
    assert first.instances == (
        Instance("person", (0, 4.5, 10, 20)),
        Instance("dog", (0, 0, 10, 20), "left", True, True),
    )
    assert (first.labels, second.labels, first.file_name) == (("person",), (), "JPEGImages/a.jpg")
    assert [first.lacks(label) for label in ("person-rear", "dog", "cat")] == [False, False, True]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<annotation>", "no element found"),
        (annotation(thing("cat", (9, 1, 2, 5))), "inverted"),
        (annotation(thing("cat", (1, 1, "", 5))), "no <bndbox/xmax>"),
        (annotation(thing("cat", (1, 1, "inf", 5))), "not finite"),
    ],
)
def test_a_bad_annotation_is_named(tmp_path, text, cause):
    write_voc(tmp_path, {"bad": text})
    [fault] = read_pascal07(tmp_path).faults
    assert "bad.xml" in fault and cause in fault


def test_the_6x2_lists_are_the_published_ones(samples):
    dataset = read_pascal07_subset(samples / "VOCdevkit/VOC2007", "pascal07_6x2")
    rows = (line.split("\t") for line in (samples.parent / "pascal07_subsets.tsv").read_text().splitlines())
    expected = {f"{name}-{pose.lower()}": int(count) for name, pose, count, chosen in rows if chosen == "1"}
    assert {label: sum(label in s.labels for s in dataset.train) for label in dataset.classes} == expected
    assert (len(dataset.labelled().train), len(dataset.train)) == (463, 663)


def test_ignoring_pose_brings_back_other_poses_but_not_truncated_objects(tmp_path):
    tags = {"left": {"pose": "Left"}, "rear": {"pose": "Rear"}, "cut": {"pose": "Left", "truncated": 1}}
    write_voc(tmp_path, {stem: annotation(thing("bus", **own), thing("cat")) for stem, own in tags.items()})
    dataset = read_pascal07_subset(tmp_path, "pascal07_6x2")
    assert [sample.labels for sample in dataset.train] == [("bus-left",), (), ()]
    assert [sample.labels for sample in dataset.without_poses().train] == [("bus",), ("bus",), ()]
    assert not any(sample.lacks("bus-right") for sample in dataset.train)


def test_a_poses_ap_ignores_other_poses_unless_strict(tmp_path, monkeypatch):
    boxes = [(1 + 20 * k, 1, 10 + 20 * k, 20) for k in range(3)]
    tags = {"pose": "Right"}, {"pose": "Left", "truncated": 1}, {"pose": "Left"}
    for split in "trainval", "test":
        write_voc(tmp_path, {"a": annotation(*(thing("bus", b, **t) for b, t in zip(boxes, tags, strict=True)))}, split)
    monkeypatch.setattr("dpm_torch.tasks.prediction.read_reduced", lambda *_: (torch.zeros(3, 30, 60), (30, 60)))

    class FindsAllThree:
        classes, trained_on = ("bus-left",), torch.zeros(0)
        thresholds = torch.zeros(1)

        def only(self, classes):
            return self

        def __call__(self, *arguments, **options):
            found = {"boxes": torch.tensor(boxes), "scores": -torch.arange(3.0) - 9, "labels": torch.zeros(3).long()}
            return [found]

    results = evaluate_detections(FindsAllThree(), read_pascal07_subset(tmp_path, "pascal07_6x2"), ["bus-left"])
    assert results.metrics() == {"ap": 1, "ap_strict": 0.5, "ap/bus-left": 1}
