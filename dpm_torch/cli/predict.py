"""`dpm-predict`."""

import contextlib
import math
from collections.abc import Sequence
from pathlib import Path

from omegaconf import DictConfig

from dpm_torch.cli.program import as_path, as_paths, choose_device, chosen_exports, output_folder, run_program, tune
from dpm_torch.cli.runs import RESULTS, claim
from dpm_torch.data.images import find_images, upright_size
from dpm_torch.errors import InputError, require_within
from dpm_torch.models.dpm import DPM
from dpm_torch.models.saving import detector_of, load
from dpm_torch.models.scene import SceneClassifier
from dpm_torch.models.shape import ShapeModel
from dpm_torch.tasks.output import Output
from dpm_torch.tasks.prediction import predict, write_predicted

_DETECTIONS_TO_REPAY_COMPILING = 400  # photos of _USUAL_CELLS, for one class
_USUAL_CELLS = 90_000
_SCENES_TO_REPAY_COMPILING = 2500
_PRINTED = 20


def label_photos(config: DictConfig) -> None:
    """Run a model on a photo, or on every photo below a folder."""
    if config.model is None or config.images is None:
        raise InputError("usage: dpm-predict model=FILE_OR_NAME images=FILE_OR_FOLDER [threshold=SCORE]")
    if not isinstance(config.threshold, int | float | None):
        raise InputError(f"threshold must be a number, not {config.threshold}")
    require_within("draw", [config.draw], 0, 10**9)
    source = as_path(config.images)
    if not source.exists():
        raise InputError(f"there is no photo or folder {source}")
    root, paths = (source, find_images(source)) if source.is_dir() else (source.parent, [source])
    if not paths:
        raise InputError(f"there are no photos in {source}")
    model = load(as_paths(config.model)).to(choose_device(config.device))
    if isinstance(model, SceneClassifier):
        tune(model, config, len(paths), _SCENES_TO_REPAY_COMPILING)
    else:
        tune(model, config, _work(paths, detector_of(model)), _DETECTIONS_TO_REPAY_COMPILING)
    exports = chosen_exports(config, not isinstance(model, SceneClassifier), isinstance(model, ShapeModel))

    output = Output(output_folder(config, "predict"), exports)
    claim(output.folder, config, RESULTS[1:], [*exports, "drawn"])
    photos, failures = predict(model, paths, root, config.threshold)
    for photo in photos[:_PRINTED]:
        best = [f"{model.classes[label]} {score:.2f}" for _, score, label in photo.rows()][:3]
        print(f"{photo.file_name}: {', '.join(best) or 'nothing'}")
    write_predicted(model, photos, config.threshold, config.draw, output)
    if failures:
        raise InputError("\n  ".join([f"{len(failures)} could not be read:", *failures]))


def _work(paths: Sequence[Path], dpm: DPM) -> int:
    """The search, in usual photos. Some of the photos' sizes stand for all."""
    cells = []
    for path in paths[:: max(len(paths) // 20, 1)]:
        with contextlib.suppress(InputError):  # it will be listed later
            cells.append(sum(math.prod(plan.parts.shape) for plan in dpm.layout.plan(upright_size(path))))
    return round(len(paths) * sum(cells) / max(len(cells), 1) / _USUAL_CELLS * (1 + len(dpm.classes)) / 2)


def main() -> None:
    run_program("predict", label_photos)
