"""Time detection with imported models, from decoded pixels to final boxes, beside a peer on the same cores.

    python benchmarks/detection.py car_final.mat --photos photos/ --peer 'my-peer {}'

The peer is a command of yours. It gets a photo's path for {}, and its last line of output must be the milliseconds
that it took for the same work. Each side's time for a photo is the best of `--repeats`, and they take turns.
"""

import argparse
import shlex
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import dpm_torch
from dpm_torch.cli.program import choose_device
from dpm_torch.data.images import find_images
from dpm_torch.models.saving import Model
from dpm_torch.ops.tuning import fastest_dtype


def time_model(model: Model, threshold: float, path: Path) -> float:
    image = dpm_torch.read_image(path)
    start = time.perf_counter()
    model([image], threshold)[0]["boxes"].cpu()
    return 1000 * (time.perf_counter() - start)


def time_peer(command: str, path: Path) -> float:
    words = [word.replace("{}", str(path)) for word in shlex.split(command)]
    return float(subprocess.run(words, capture_output=True, text=True, check=True).stdout.splitlines()[-1])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path, help="voc-release5 .mat files, searched as one bank")
    parser.add_argument("--photos", type=Path, required=True, help="a folder")
    parser.add_argument("--count", type=int, default=20, help="photos to take, evenly spaced through the folder")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threshold", type=float, default=-1.0)
    parser.add_argument("--device")
    parser.add_argument("--peer")
    args = parser.parse_args()

    device, paths = choose_device(args.device), find_images(args.photos)
    paths = paths[:: max(len(paths) // args.count, 1)][: args.count]
    eager, tuned = dpm_torch.load(args.models).to(device), dpm_torch.load(args.models).to(device)
    tuned.compile()
    sides: dict[str, Callable[[Path], float]] = {
        "eager": partial(time_model, eager, args.threshold),
        "tuned": partial(time_model, tuned, args.threshold),
    }
    if args.peer:
        sides["peer"] = partial(time_peer, args.peer)

    first = {name: side(paths[0]) for name, side in sides.items()}
    times: dict[str, list[float]] = {name: [] for name in sides}
    for path in paths:
        for name, side in sides.items():
            times[name].append(min(side(path) for _ in range(args.repeats)))

    print(f"{len(eager.classes)} class(es), {len(paths)} photos, {device}, {torch.get_num_threads()} threads")
    print(f"torch {torch.__version__}; the tuned path searches in {fastest_dtype(device)}")
    for name, values in times.items():
        mean = statistics.mean(values)
        ratio = f", {statistics.mean(times['peer']) / mean:.2f}x the peer's speed" if args.peer else ""
        print(f"{name:6}{mean:8.1f} ms a photo{ratio}; first call {first[name] / 1000:.1f} s")


if __name__ == "__main__":
    main()
