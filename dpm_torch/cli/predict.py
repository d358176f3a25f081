"""`dpm-predict`."""

import math
from collections.abc import Sequence
from pathlib import Path

from omegaconf import DictConfig

from dpm_torch.cli.program import (
    as_path,
    as_paths,
    choose_device,
    chosen_exports,
    output_folder,
    run_program,
    set_resolution,
    tune,
)
from dpm_torch.cli.runs import claimed, export_files
from dpm_torch.data.images import stated_size
from dpm_torch.data.listing import Listing
from dpm_torch.data.summary import summarise_passed_over
from dpm_torch.errors import InputError, require_within
from dpm_torch.models.dpm import DPM
from dpm_torch.models.saving import detector_of, load
from dpm_torch.models.scene import SceneClassifier
from dpm_torch.models.shape import ShapeModel
from dpm_torch.tasks.output import ANNOTATIONS, DRAWN, PREDICTIONS, REPORT, Output
from dpm_torch.tasks.prediction import drawn_name, predict, write_predicted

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
    names = _find_photos(as_path(config.images))
    paths = list(names)
    model = load(as_paths(config.model)).to(choose_device(config.device))
    set_resolution(model, config.resolution)
    if isinstance(model, SceneClassifier):
        tune(model, config, len(paths), _SCENES_TO_REPAY_COMPILING)
    else:
        tune(model, config, _work(paths, detector_of(model)), _DETECTIONS_TO_REPAY_COMPILING)
    exports = chosen_exports(config, not isinstance(model, SceneClassifier), isinstance(model, ShapeModel))

    file_names = list(names.values())
    files = [PREDICTIONS if isinstance(model, SceneClassifier) else ANNOTATIONS, REPORT]
    files += [*export_files(exports, file_names), *map(drawn_name, file_names[: config.draw])]
    subfolders = [*exports, DRAWN] if config.draw else exports
    with claimed(output_folder(config, "predict"), config, files, subfolders) as folder:
        photos, failures = predict(model, names, config.threshold, config.draw)
        for photo in photos[:_PRINTED]:
            best = [f"{model.classes[label]} {score:.2f}" for _, score, label in photo.rows()][:3]
            print(f"{photo.file_name}: {', '.join(best) or 'nothing'}")
        write_predicted(model, photos, config.threshold, config.draw, Output(folder, exports))
    if failures:
        raise InputError("\n  ".join([f"{len(failures)} could not be read or searched:", *failures]))


def _find_photos(source: Path) -> dict[Path, str]:
    """One photo, or those below a folder, with their names. Says what was found."""
    if not source.exists():
        raise InputError(f"there is no photo or folder {source}")
    if not source.is_dir():
        return {source: source.name}
    listing = Listing(source)
    names = {path: listing.name(path) for path in listing.photos()}
    listing.use(names)
    print("\n".join([f"Found {len(names):,} photo(s) in {source}.", *summarise_passed_over(listing.account())]))
    if not names:
        raise InputError(f"there are no photos in {source}")
    return names


def _work(paths: Sequence[Path], dpm: DPM) -> int:
    """The search, in usual photos. Some of the photos' sizes stand for all."""
    sizes = [size for size in map(stated_size, paths[:: max(len(paths) // 20, 1)]) if min(size)]
    cells = [sum(math.prod(plan.parts.shape) for plan in dpm.search_layout().plan(size)) for size in sizes]
    return round(len(paths) * sum(cells) / max(len(cells), 1) / _USUAL_CELLS * (1 + len(dpm.classes)) / 2)


def main() -> None:
    run_program("predict", label_photos)
