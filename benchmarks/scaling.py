"""Time each step that users wait for on a small input and on larger ones, with the memory that it adds. For Linux.

    python benchmarks/scaling.py photo.jpg [--only detect segments] [--compile]

The photo is resized to each size. A time is the better of two runs, unless the first takes more than three seconds.
"""

import argparse
import contextlib
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from PIL import Image

import dpm_torch
import dpm_torch.cli  # which sets the allocator as the commands do
from dpm_torch.data.writers import Detections, coco_file
from dpm_torch.features.gist import gist
from dpm_torch.features.layouts import FittedLayout
from dpm_torch.features.pyramid import extract_levels
from dpm_torch.features.spatial_pyramid import dense_sift, spatial_pyramid
from dpm_torch.grouping.segments import segment
from dpm_torch.metrics.detection import Ranking
from dpm_torch.models.saving import detector_of
from dpm_torch.storage.run_folder import RunFolder
from dpm_torch.tasks.output import Output
from dpm_torch.training.baselines import fit_kernel_svm
from dpm_torch.training.solver import Block, solve
from dpm_torch.viz.detections import draw_detections
from dpm_torch.viz.report import Findings

Case = tuple[str, str, Callable[[], object]]


def photo_cases(photo: Path, folder: Path, compiled: bool) -> Iterator[Case]:
    shapes, vocabulary = dpm_torch.load("car"), torch.rand(200, 128)
    dpm = detector_of(shapes)
    if compiled:
        dpm.compile()

    def words(image: torch.Tensor) -> object:
        return spatial_pyramid(dense_sift(image), vocabulary)

    for megapixels in 0.2, 2, 20:
        with Image.open(photo) as file:
            scale = (megapixels * 1e6 / (file.width * file.height)) ** 0.5
            file.resize((round(file.width * scale), round(file.height * scale))).save(path := folder / "photo.jpg")
        image = dpm_torch.read_image(path)
        size, label = (image.shape[1], image.shape[2]), torch.zeros(1, dtype=torch.long)
        box = torch.tensor([[0.2, 0.2, 0.8, 0.8]]) * torch.tensor(size[::-1] * 2)
        steps: dict[str, Callable[[], object]] = {
            "decode": partial(dpm_torch.read_image, path),
            "detect": partial(dpm, [image]),
            "scene-pyramid": partial(extract_levels, image, dpm.extractor, FittedLayout(), 0, compiled),
            "gist": partial(gist, image),
            "spatial-pyramid": partial(words, image),
            "segments": partial(segment, image),
            "mask": partial(dpm_torch.ShapeModel.masks_in_boxes, shapes, image, box, label),  # type: ignore[arg-type]
            "draw": partial(draw_detections, Detections(path, "", size, {"boxes": box}), [0], 1600),
        }
        yield from ((name, f"{megapixels} MP", step) for name, step in steps.items())


def count_cases(photo: Path, folder: Path, compiled: bool) -> Iterator[Case]:
    image = dpm_torch.read_image(photo)
    for times in 1, 10:
        dpm = detector_of(dpm_torch.load(["car", "horse"] * times))
        if compiled:
            dpm.compile()
        yield "classes", f"{2 * times} classes", partial(dpm, [image])
        yield "batch", f"{2 * times} photos", partial(dpm.only(["car"]), [image] * 2 * times)

        count, length = 500 * times, 12_000
        signs, ones = torch.arange(count) % 2 * 2 - 1, torch.ones(length)
        features = (0.1 * torch.randn(count, length) + 0.002 * signs[:, None]).half()
        examples = torch.arange(count), torch.full((count,), 0.003), torch.zeros(count)
        block = Block(features, signs, *examples, 0 * ones, ones, -torch.inf * ones)
        yield "solver", f"{count:,} vectors", partial(solve, [[block]], 0.02)
        histograms = torch.rand(count, 4200).softmax(1), torch.arange(count) % 15
        yield "baseline", f"{count:,} photos", partial(fit_kernel_svm, *histograms, 10.0, None)

        scores = torch.rand(200 * count)
        ranking = partial(Ranking.of, scores, (scores > torch.rand_like(scores)).long(), len(scores))
        yield "ap", f"{len(scores):,} boxes", partial(lambda rank: rank().average_precision(), ranking)
        found = {"boxes": torch.tensor([[9.0, 9, 99, 99]] * 5), "scores": scores[:5], "labels": torch.arange(5) % 2}
        photos = [Detections(photo, "photo.jpg", (image.shape[1], image.shape[2]), found)] * count
        output = Output(RunFolder(folder), [], findings=Findings("", dpm.classes, photos))
        yield "coco", f"{count:,} photos", partial(coco_file, dpm.classes, photos)
        yield "report", f"{count:,} photos", partial(output.finish, "", dpm.only(["car", "horse"]))


def measure(step: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and the gigabytes by which the peak exceeds the memory in use before."""

    def resident(field: str) -> float:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1e6

    Path("/proc/self/clear_refs").write_text("5")
    before, times = resident("VmRSS"), list[float]()
    while len(times) < 2 and sum(times) < 3:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return min(times), max(resident("VmHWM") - before, 0)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--only", nargs="+", help="the steps' names")
    parser.add_argument("--compile", action="store_true", help="take the tuned path")
    args, rows = parser.parse_args(), dict[str, list[str]]()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        for cases in photo_cases, count_cases:
            for name, size, step in cases(args.photo, Path(folder), args.compile):
                if not args.only or name in args.only:
                    if name not in rows:
                        step()  # imports and compiles
                    seconds, memory = measure(step)
                    rows.setdefault(name, []).append(f"{size:>16}: {1000 * seconds:7,.0f} ms {memory:4.1f} GB")
    print("\n".join(f"{name:16}{''.join(row)}" for name, row in rows.items()))


if __name__ == "__main__":
    main()
