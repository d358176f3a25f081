"""Time detection from decoded pixels to final boxes, beside a peer on the same cores and in the same run.

    python benchmarks/detection.py car_final.mat --photos photos/ --peer 'my-peer {}'

A peer is a command of yours. It gets a photo's path for {}, and its last line of output must be the milliseconds that
it took for the same work. Each side's time for a photo is the best of `--repeats`, and they take turns.
"""

import argparse
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import dpm_torch
from dpm_torch import DPM
from dpm_torch.cli.program import choose_device
from dpm_torch.data.listing import find_images
from dpm_torch.models.saving import detector_of
from dpm_torch.ops.boxes import iou
from dpm_torch.ops.tuning import fastest_dtype

PATHS = "tuned", "eager", "exhaustive"  # the last is tuned too


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start)


def time_photo(work: Callable[[torch.Tensor], object], path: Path) -> float:
    return milliseconds(partial(work, dpm_torch.read_image(path)))


def time_peer(command: str, path: Path) -> float:
    words = [word.replace("{}", str(path)) for word in shlex.split(command)]
    return float(subprocess.run(words, capture_output=True, text=True, check=True).stdout.splitlines()[-1])


def loaded(args: argparse.Namespace, path: str) -> DPM:
    model = detector_of(dpm_torch.load(args.models)).to(choose_device(args.device))
    model.exhaustive = path == "exhaustive"
    if path != "eager":
        model.compile()
    return model


def convolution_limit(device: torch.device) -> float:
    """The best GFLOP/s of a large `conv2d` in the tuned path's type."""
    maps, filters = (
        torch.rand(*shape, 32, device=device).permute(0, 3, 1, 2) for shape in ((1, 405, 305), (192, 6, 6))
    )
    work = partial(F.conv2d, maps.to(fastest_dtype(device)), filters.to(fastest_dtype(device)))
    return 2 * 400 * 300 * filters.numel() / min(milliseconds(work) for _ in range(5)) / 1e6


def report_times(args: argparse.Namespace, paths: list[Path]) -> None:
    models = {name: loaded(args, name) for name in args.paths}
    first = next(iter(models.values()))
    sides: dict[str, Callable[[Path], float]] = {
        name: partial(time_photo, partial(lambda model, image: model([image], args.threshold), model))
        for name, model in models.items()
    }
    sides["pyramid"] = partial(time_photo, first.levels)
    sides |= {
        name: partial(time_peer, own) for name, own in (("peer", args.peer), ("its pyramid", args.pyramid_peer)) if own
    }
    starts = {name: side(paths[0]) for name, side in sides.items()}
    rows = [[min(side(path) for _ in range(args.repeats)) for side in sides.values()] for path in paths]
    means = dict(zip(sides, map(statistics.mean, zip(*rows, strict=True)), strict=True))
    for name, mean in means.items():
        rival = means.get("peer" if name in models else "its pyramid" if name == "pyramid" else "")
        ratio = f", {rival / mean:.2f}x the peer's speed" if rival else ""
        print(f"{name:12}{mean:8.1f} ms a photo{ratio}; first call {starts[name] / 1000:.1f} s")

    images = [dpm_torch.read_image(path) for path in paths]
    together = min(milliseconds(partial(first, images, args.threshold)) for _ in range(2))
    print(f"{args.paths[0]}, all in one call: {1000 * len(images) / together:.1f} photos a second")
    first.compiled = False  # the counter cannot see into compiled code, which has no convolution anyway
    with FlopCounterMode(display=False) as counter:
        first(images[:4], args.threshold)
    rate, limit = counter.get_total_flops() / sum(row[0] for row in rows[:4]) / 1e6, convolution_limit(first.device)
    print(f"{args.paths[0]}: {rate:.0f} GFLOP/s, {rate / limit:.0%} of conv2d's {limit:.0f}")
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB, with all paths loaded")


def report_agreement(args: argparse.Namespace, paths: list[Path]) -> None:
    """A detection is kept if one of its class has nearly its box, and its score to within 0.01."""
    tuned, exact = loaded(args, "tuned"), loaded(args, "exhaustive")
    exact.compile(torch.float32)
    kept = []
    for image in map(dpm_torch.read_image, paths):
        [ours], [all_] = tuned([image], args.threshold), exact([image], args.threshold)
        same = (all_["labels"][:, None] == ours["labels"]) & ((all_["scores"][:, None] - ours["scores"]).abs() < 0.01)
        kept += (same & (iou(all_["boxes"][:, None], ours["boxes"]) > 0.9)).any(1).tolist()
    print(f"the tuned path keeps {sum(kept):,} of the exhaustive fp32 search's {len(kept):,} detections")


def report_cold_start(args: argparse.Namespace, path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"model=[{','.join(map(str, args.models))}]", f"images={path}", f"output_dir={folder}"]
        scripts = {
            "importing torch and torchvision": ["import torch, torchvision"],
            "dpm-predict on one photo": ["from dpm_torch.cli.predict import main; main()", *settings],
        }
        for name, script in scripts.items():
            command = partial(subprocess.run, [sys.executable, "-c", *script], capture_output=True, check=True)
            print(f"{name}: {min(milliseconds(command) for _ in range(2)) / 1000:.1f} s")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path, help="detectors, which are searched together")
    parser.add_argument("--photos", type=Path, required=True, help="a folder")
    parser.add_argument("--count", type=int, default=20, help="photos to take, evenly spaced through the folder")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threshold", type=float, default=-1.0)
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=PATHS)
    parser.add_argument("--device")
    parser.add_argument("--peer", help="a command that detects")
    parser.add_argument("--pyramid-peer", help="a command that computes a HOG pyramid")
    parser.add_argument("--agreement", action="store_true", help="compare with the exhaustive search, and time nothing")
    args = parser.parse_args()

    torch.backends.cudnn.allow_tf32 = False
    device, paths = choose_device(args.device), find_images(args.photos)
    paths = paths[:: max(len(paths) // args.count, 1)][: args.count]
    print(f"{len(args.models)} model(s), {len(paths)} photos, {device}, {torch.get_num_threads()} threads")
    print(f"torch {torch.__version__}; the tuned path searches in {fastest_dtype(device)}")
    if args.agreement:
        report_agreement(args, paths)
    else:
        report_times(args, paths)
        report_cold_start(args, paths[0])


if __name__ == "__main__":
    main()
