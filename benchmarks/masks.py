"""Score masks inside given boxes beside the filled box and OpenCV's GrabCut; and the segments' best overlap and time.

    python benchmarks/masks.py pennfudan $DPM_DATA/PennFudanPed model.safetensors

GrabCut needs `pip install opencv-python-headless`. It starts from the box, and takes five iterations.
"""

import argparse
import statistics
import time
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import dpm_torch
from dpm_torch.data.readers.pascal07 import read_pascal07
from dpm_torch.data.readers.shape_sets import read_pennfudan
from dpm_torch.data.samples import Sample
from dpm_torch.grouping.segments import segment
from dpm_torch.metrics.masks import mask_iou
from dpm_torch.tasks.shape import difficult, given_boxes
from dpm_torch.viz.tables import percent_table


def rivals(image: Tensor, box: Tensor, grabcut: bool) -> Tensor:
    """The filled box and GrabCut, as (2, H, W). A box that leaves GrabCut no background counts as filled."""
    x1, y1, x2, y2 = box.round().long().tolist()
    filled, labels = np.zeros(image.shape[1:], bool), np.zeros(image.shape[1:], np.uint8)
    filled[y1:y2, x1:x2] = True
    if not grabcut:
        return torch.from_numpy(filled)[None]
    if not filled.all():
        pixels, models = image.permute(1, 2, 0).contiguous().numpy(), (np.zeros((1, 65)), np.zeros((1, 65)))
        cv2.grabCut(pixels, labels, (x1, y1, x2 - x1, y2 - y1), *models, 5, cv2.GC_INIT_WITH_RECT)
    return torch.from_numpy(np.stack([filled, filled.all() | (labels % 2 == 1)]))


def compare(models: list[dpm_torch.ShapeModel], samples: list[Sample], grabcut: bool) -> str:
    overlaps: dict[str, list[Tensor]] = {}
    for model, sample in ((model, sample) for model in models for sample in samples):
        rows, boxes, labels = given_boxes(sample, model.classes)
        if rows and sample.masks:
            image, truth = dpm_torch.read_image(sample.path), sample.masks()[rows]
            masks = model.masks_in_boxes(image, boxes, labels)
            for row in ((truth == 1).flatten(1).any(1) & ~difficult(sample, rows)).nonzero()[:, 0].tolist():
                own = mask_iou(torch.cat([masks[row, None], rivals(image, boxes[row], grabcut)]), truth[row, None])
                overlaps.setdefault(model.classes[labels[row]], []).append(own[:, 0])
    means = {f"{name} ({len(own)})": torch.stack(own).mean(0).tolist() for name, own in overlaps.items()}
    return percent_table(["mask IoU, in %", "ours", "filled box", "GrabCut"][: 3 + grabcut], means)


def score_segments(samples: list[Sample]) -> str:
    seconds, best = [], []
    for sample, read_truth in ((sample, sample.masks) for sample in samples if sample.masks):
        image, start = dpm_torch.read_image(sample.path), time.perf_counter()
        labels, _, members = segment(image)
        seconds.append(time.perf_counter() - start)
        labels = F.interpolate(labels[None, None].float(), image.shape[1:], mode="nearest-exact")[0, 0].long()
        for truth, instance in zip(read_truth(), sample.instances or (), strict=True):
            inside, outside = (labels[truth == value].bincount(minlength=members.shape[1]).float() for value in (1, 0))
            if inside.any() and not instance.difficult:
                best.append(float((members.float() @ inside / (inside.sum() + members.float() @ outside)).max()))
    speed = f"{statistics.median(seconds):.2f} s a photo on {torch.get_num_threads()} threads"
    return f"segments: best overlap {statistics.mean(best):.3f} over {len(best)} objects; {speed}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", choices=["pascal07", "pennfudan"])
    parser.add_argument("root", type=Path)
    parser.add_argument("models", nargs="*", type=Path, help="shape models; without any, the segments are scored")
    parser.add_argument("--quick", action="store_true", help="leave out GrabCut")
    args = parser.parse_args()
    dataset = read_pascal07(args.root) if args.dataset == "pascal07" else read_pennfudan(args.root, 0)
    models = [model for model in map(dpm_torch.load, args.models) if isinstance(model, dpm_torch.ShapeModel)]
    if not models:
        print(score_segments(dataset.test))
    for name, samples in (("Training", dataset.train), ("Test", dataset.test)) if models else ():
        print(f"{name} photos\n{compare(models, samples, not args.quick)}\n")


if __name__ == "__main__":
    main()
