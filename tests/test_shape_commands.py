"""`task=shape`, from its arguments to its files."""

import json
from dataclasses import replace

import pytest
import torch
from commands import read_metrics, run
from pycocotools.coco import COCO
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dpm_torch
from dpm_torch.cli import evaluate, predict, train
from dpm_torch.data import readers
from dpm_torch.data.demo import read_demo

SHORT = ["task.rounds.grouped=[]", "task.rounds.roots=[8]", "task.rounds.parts=[8,16]", "task.components=1"]
SHAPE = ["task=shape", "dataset.classes=[village]", "compile=false"]
AGAIN = [*SHAPE, "task.detector=runs/shape/checkpoint.safetensors"]


def small_demo(folder, seed):
    """Twelve photos to train on and four to test, of which four and one have no village."""
    demo = read_demo(folder, seed)
    return replace(demo, train=demo.train[:4] + demo.train[-8:], test=demo.test[:1] + demo.test[-3:])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "read_demo", small_demo)
        run(train, folder, *SHAPE, *SHORT, "output_dir=runs/shape")
        yield folder


def test_shape_learns_the_demo(home):
    metrics = read_metrics(home / "runs/shape")
    assert min(metrics[name] for name in ("ap", "ap_dpm", "mask_ap", "mask_iou", "mask_iou/village")) > 0.85
    assert metrics["mask_iou_train"] > 0.9 > 0.75 > metrics["mask_iou_box"] and metrics["rate_at_0.4"] > 0.85
    images = EventAccumulator(str(home / "runs/shape/tensorboard")).Reload().Tags()["images"]
    assert {"masks/village/training", "masks/village/test", "prototypes/village"} <= set(images)
    run(evaluate, home, *SHAPE, "output_dir=again")
    assert read_metrics(home / "again") == {name: own for name, own in metrics.items() if "_train" not in name}


def test_every_given_box_has_a_mask_that_pycocotools_reads(home):
    coco, demo = COCO(home / "runs/shape/annotations.json"), small_demo(home / "cache", 0).only(["village"]).labelled()
    assert [image["file_name"] for image in coco.imgs.values()] == [s.file_name for s in demo.train + demo.test]
    for own, sample in zip(coco.imgToAnns.values(), demo.train + demo.test, strict=True):
        for annotation, instance, truth in zip(own, sample.instances, sample.masks(), strict=True):
            mask = torch.from_numpy(coco.annToMask(annotation))
            assert annotation["bbox"][:2] == pytest.approx(instance.box[:2], abs=0.01)
            assert annotation["area"] == mask.sum() and (mask * truth).sum() > 0.6 * truth.sum()


def test_predict_writes_masks(home):
    sample = small_demo(home / "cache", 0).test[-1]
    run(predict, home, "model=runs/shape/model.safetensors", f"images={sample.path}", "output_dir=found")
    coco = COCO(home / "found/annotations.json")
    mask = torch.from_numpy(coco.annToMask(coco.anns[1]))
    assert (mask * sample.masks()).sum((1, 2)).max() > 0.85 * mask.sum() > 1000


def test_a_users_box_set_becomes_a_mask_set(home, tmp_path):
    coco = json.loads((home / "runs/shape/annotations.json").read_text())
    coco["images"] = coco["images"][:8]
    coco["annotations"] = [own | {"segmentation": []} for own in coco["annotations"] if own["image_id"] <= 8]
    (tmp_path / "boxes.json").write_text(json.dumps(coco))
    data = [
        "dataset=coco",
        f"dataset.root={next(home.glob('cache/demo*0'))}",
        f"dataset.annotations={tmp_path}/boxes.json",
    ]
    run(train, home, *AGAIN, *data, f"output_dir={tmp_path / 'out'}")
    found = COCO(tmp_path / "out/annotations.json").dataset["annotations"]
    assert [own["area"] for own in found] == pytest.approx([own["area"] for own in coco["annotations"]], rel=0.1)
    assert read_metrics(tmp_path / "out") == {}


def test_training_never_sees_a_mask(home, monkeypatch):
    def with_wrong_masks(folder, seed):
        demo = small_demo(folder, seed)
        wrong = ([replace(s, masks=lambda s=s: 1 - s.masks()) for s in part] for part in (demo.train, demo.test))
        return replace(demo, train=next(wrong), test=next(wrong))

    monkeypatch.setattr(readers, "read_demo", with_wrong_masks)
    run(train, home, *SHAPE, *SHORT, "output_dir=blind")
    for name in "model.safetensors", "annotations.json":
        assert (home / "blind" / name).read_bytes() == (home / "runs/shape" / name).read_bytes()
    assert read_metrics(home / "blind")["mask_iou"] < 0.1


@pytest.mark.parametrize(
    "choice", ["ablation=best_segments", "ablation=segment_windows", "ablation=dot_product", "recipe=paper"]
)
def test_the_ablations_and_the_papers_recipe_train_other_models(home, tmp_path, choice):
    printed = run(train, home, *AGAIN, choice, f"output_dir={tmp_path}")
    ours, usual = (dpm_torch.load(folder / "model.safetensors") for folder in (tmp_path, home / "runs/shape"))
    assert ours.filters[0].weights.sum() != usual.filters[0].weights.sum()
    assert ("cross-validation chose" in printed) == (choice == "recipe=paper") == (not ours.priors)
    assert read_metrics(tmp_path)["ap"] > 0.5 and read_metrics(tmp_path)["mask_iou"] > 0.5


def test_filters_count_for_the_share_of_photos_that_they_saw(home, tmp_path):
    run(train, home, *AGAIN, "task.bags=3", "task.bag_photos=1", f"output_dir={tmp_path}")
    blends = [dpm_torch.load(own / "model.safetensors").rescoring.blend for own in (tmp_path, home / "runs/shape")]
    assert blends[0] in (0.5 * 3 / 12, 0.5 * 4 / 12) and blends[1] == 0.5


def test_a_model_without_parts_has_masks_too(home, tmp_path):
    run(train, home, *SHAPE, *SHORT, "task.parts=0", f"output_dir={tmp_path}")
    assert read_metrics(tmp_path)["mask_iou"] > 0.85


def test_splits_give_a_mean_and_a_spread(home, tmp_path):
    quick = ["task.parts=0", "task.rounds.parts=[4]", "task.rounds.roots=[]", "task.rounds.grouped=[]"]
    run(train, home, "task=detect", *SHAPE[1:], *quick, "dataset.splits=2", f"output_dir={tmp_path}")
    own = torch.tensor([read_metrics(tmp_path / f"split_{seed}")["ap"] for seed in (0, 1)])
    metrics = read_metrics(tmp_path)
    assert (metrics["ap"], metrics["ap_std/village"]) == pytest.approx((float(own.mean()), float(own.std())), abs=1e-6)
    models = [dpm_torch.load(tmp_path / f"split_{seed}/model.safetensors") for seed in (0, 1)]
    assert not torch.equal(*(model.trained_on for model in models))


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("task.grouping.groups=30", "from 1 to 10"),
        ("task.grouping.method=x", "mean_shift"),
        ("task.matching.beta=[]", "beta"),
        ("task.rescoring.blend=2", "blend"),
        ("dataset.classes=[forest]", "no class forest"),
        ("dataset=voc", "dataset.root="),
    ],
)
def test_wrong_settings_are_named(home, tmp_path, argument, message):
    with pytest.raises(SystemExit, match=message):
        run(train, home, *AGAIN, argument, f"output_dir={tmp_path}")


def test_real_swans(samples, tmp_path, monkeypatch):
    read = readers.READERS["ethz"]

    def few(settings):
        ethz = read(settings)
        return replace(ethz, train=ethz.train[-20:], test=ethz.test[-6:])

    monkeypatch.setitem(readers.READERS, "ethz", few)
    data = ["dataset=ethz", f"dataset.root={samples / 'ethz_shape'}", "dataset.classes=[swans]", "task.resolution=400"]
    twins = "task.mirrored=true"  # the swans all face right, but twenty photos are too few negatives unless mirrored
    run(train, tmp_path, "task=shape", *data, *SHORT, twins, "compile=false", "output_dir=out")
    metrics = read_metrics(tmp_path / "out")
    assert metrics["mask_iou_train"] > 0.62 > 0.5 > metrics["mask_iou_train_box"]
    assert metrics["mask_ap"] > 0.5 > metrics["mask_ap_dpm"]
    assert len(json.loads((tmp_path / "out/annotations.json").read_text())["images"]) == 22
