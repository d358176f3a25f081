"""The tasks as `train` and `evaluate` see them: settings, data, a way to train, and a way to score."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

from omegaconf import DictConfig

from dpm_torch.cli.datasets import checked, read_dataset, with_test_set
from dpm_torch.cli.program import as_settings, chosen_exports, use_cache
from dpm_torch.cli.runs import export_files
from dpm_torch.data.readers.pascal07 import TABLE_3
from dpm_torch.data.samples import Dataset, Sample
from dpm_torch.data.splits import without_leaks
from dpm_torch.data.summary import summarise
from dpm_torch.errors import require
from dpm_torch.features.extractors import Extractor
from dpm_torch.features.layouts import SlidingLayout
from dpm_torch.models.dpm import DPM
from dpm_torch.models.localizer import Localizer, Located
from dpm_torch.models.saving import Model, detector_of, load
from dpm_torch.models.scene import SceneClassifier
from dpm_torch.models.shape import ShapeModel
from dpm_torch.tasks.detect import train_detectors
from dpm_torch.tasks.detection_evaluation import evaluate_detections
from dpm_torch.tasks.detector_settings import DetectorSettings
from dpm_torch.tasks.localization_evaluation import LocalizationResults
from dpm_torch.tasks.localize import LocalizeSettings, locate, train_localizer
from dpm_torch.tasks.output import ANNOTATIONS, METRICS, PREDICTIONS, REPORT, Output
from dpm_torch.tasks.prediction import require_known
from dpm_torch.tasks.run import Run
from dpm_torch.tasks.scene import SceneSettings, train_scenes
from dpm_torch.tasks.scene_evaluation import evaluate_scenes, write_results
from dpm_torch.tasks.shape import ShapeSettings, train_shapes
from dpm_torch.tasks.shape_evaluation import evaluate_shapes, mask_given_boxes
from dpm_torch.training.team import Team
from dpm_torch.viz.board import Board
from dpm_torch.viz.report import Findings

_NAMED = 20  # photos in a message


class Task(ABC):
    """A task on the configured data set."""

    models: ClassVar[tuple[type, ...]]  # that it can score
    photos_to_repay_compiling: ClassVar[int] = 200  # in training
    scores_to_repay_compiling: ClassVar[int] = 400
    results: ClassVar[tuple[str, ...]]  # the files that it writes besides its figures and its report
    writes_boxes: ClassVar[bool] = False
    writes_masks: ClassVar[bool] = False
    dataset: Dataset

    @abstractmethod
    def __init__(self, config: DictConfig) -> None: ...

    @property
    def scored_photos(self) -> list[Sample]:
        """Those that `evaluate` reads."""
        return self.dataset.for_scoring().test

    @property
    def annotated_photos(self) -> list[Sample]:
        """Those for which it may write boxes."""
        return []

    def check(self, config: DictConfig, trains: bool, team: Team) -> tuple[list[str], list[str]]:
        """Say what was read, and try all that can fail in it. Returns the exports, and the files of the results."""
        exports = chosen_exports(config, self.writes_boxes, self.writes_masks)
        print(summarise(self.dataset), flush=True)
        needed = self.dataset.train * trains + self.scored_photos
        self.dataset = checked(self.dataset, needed, self.writes_masks, config.dataset.skip_bad, team)
        file_names = [sample.file_name for sample in self.annotated_photos]
        return exports, [*self.results, METRICS, REPORT, *export_files(exports, file_names)]

    @abstractmethod
    def train(self, extractor: Extractor, run: Run) -> Model: ...

    @abstractmethod
    def evaluate(self, model: Any, output: Output, board: Board) -> dict[str, float]:
        """Give `output` the results. Returns the headline figures, if the labels allow any."""

    def report(self, model: Model, output: Output, board: Board) -> dict[str, float]:
        """`evaluate`, and then the page."""
        figures = self.evaluate(model, output, board)
        output.finish(f"{type(self).__name__.lower()} on {self.dataset.name}", detector_of(model))
        return figures


class Scene(Task):
    models, results = (SceneClassifier,), (PREDICTIONS,)
    photos_to_repay_compiling, scores_to_repay_compiling = 1000, 2500

    def __init__(self, config: DictConfig) -> None:
        self.settings, dataset = as_settings(SceneSettings, config.task), read_dataset(config)
        if unlabelled := tuple(sample.file_name for sample in dataset.train + dataset.test if not sample.labels):
            passed_over = {**dataset.passed_over, "photos of none of the classes": unlabelled}
            dataset = replace(dataset.labelled(), passed_over=passed_over)
        single = all(len(sample.labels) == 1 for sample in dataset.train + dataset.test)
        require(single, f"task=scene needs one class a photo, but some photos of {dataset.name} have several")
        self.dataset = with_test_set(dataset, config)

    def train(self, extractor: Extractor, run: Run) -> Model:
        return train_scenes(self.dataset.train, self.settings, extractor, run)

    def evaluate(self, model: SceneClassifier, output: Output, board: Board) -> dict[str, float]:
        dataset = self.dataset.for_scoring()
        if not dataset.test:
            return {}
        results = evaluate_scenes(model, dataset)
        write_results(results, output, board)
        return results.headline()


class Detect(Task):
    models, results = (DPM, Localizer, ShapeModel), ()

    def __init__(self, config: DictConfig) -> None:
        self.settings, dataset = as_settings(DetectorSettings, config.task), _with_boxes(config)
        self.dataset, self.all_classes = with_test_set(dataset, config), config.dataset.classes is None

    def train(self, extractor: Extractor, run: Run) -> Model:
        return train_detectors(self.dataset.train, self.settings, extractor, run)

    def evaluate(self, model: DPM | Localizer | ShapeModel, output: Output, board: Board) -> dict[str, float]:
        dataset = self.dataset.for_scoring()
        if not dataset.test:
            return {}
        classes = _scored_classes(dataset, model.classes, self.all_classes)
        results = evaluate_detections(detector_of(model), dataset, classes)
        board.log(results.log)
        output.findings = Findings("Detections in the test photos", classes, results.photos)
        output.show(results.tables())
        return _saved(results.metrics(), output)


class Localize(Task):
    models, results, writes_boxes = (Localizer,), (ANNOTATIONS,), True

    def __init__(self, config: DictConfig) -> None:
        self.settings, dataset = as_settings(LocalizeSettings, config.task), read_dataset(config)
        dataset = dataset.without_poses() if self.settings.ignore_pose else dataset
        self.dataset = with_test_set(dataset, config, needed=False)
        # Testing takes far longer than training, and the paper has no Table 5 for its 42 pairs.
        usual = "model" in config and self.dataset.name != "pascal07_all"
        wanted = usual if self.settings.test is None else self.settings.test
        self.tests = wanted and _has_boxes(self.dataset.for_scoring().test)
        self.located: list[Located] | None = None  # training leaves these

    @property
    def scored_photos(self) -> list[Sample]:
        return self.dataset.labelled().train + self.dataset.test * self.tests

    @property
    def annotated_photos(self) -> list[Sample]:
        return self.dataset.labelled().train

    def train(self, extractor: Extractor, run: Run) -> Model:
        model, self.located = train_localizer(self.dataset, self.settings, extractor, run)
        return model

    def evaluate(self, model: Localizer, output: Output, board: Board) -> dict[str, float]:
        require_known(self.dataset.classes, model.classes)
        positives = self.dataset.labelled()
        results = LocalizationResults(positives, self.located or locate(model, positives.train, Team()))
        output.findings = Findings("Boxes", positives.classes, results.boxes(model, self.settings.instances))
        output.show(results.tables())
        if misses := results.misses():
            listed = ", ".join(misses[:_NAMED]) + ", ..." * (len(misses) > _NAMED)
            output.show(f"No box in {len(misses):,} photo(s), which are blank or fit no window: {listed}")
        output.write_annotations(positives.classes, output.findings.photos)
        output.add_metrics(metrics := results.metrics())
        board.log(results.log)
        if self.tests:
            detections = evaluate_detections(model.dpm, self.dataset.for_scoring(), self.dataset.classes)
            board.log(detections.log)
            output.show(detections.tables("Table 5. Average precision (VOC 2007) on the test photos, in %"))
            metrics |= detections.metrics()
        return _saved(metrics, output)


class Shape(Task):
    models, results, writes_boxes, writes_masks = (ShapeModel,), (ANNOTATIONS,), True, True

    def __init__(self, config: DictConfig) -> None:
        self.settings, dataset = as_settings(ShapeSettings, config.task), _with_boxes(config)
        self.all_classes, self.trained = config.dataset.classes is None, False
        if dataset.name == "pascal07" and self.all_classes and set(TABLE_3) <= set(dataset.classes):
            dataset = dataset.only(TABLE_3)
        self.dataset = with_test_set(dataset, config, needed=False)

    @property
    def scored_photos(self) -> list[Sample]:
        return self.dataset.test or self.dataset.train

    @property
    def annotated_photos(self) -> list[Sample]:
        return [sample for sample in self.dataset.train + self.dataset.test if sample.instances]

    def train(self, extractor: Extractor, run: Run) -> Model:
        self.trained = True
        if self.settings.detector is None:
            dpm = train_detectors(self.dataset.train, self.settings, extractor, run)
        else:
            dpm = detector_of(load(self.settings.detector))
            require(isinstance(dpm.layout, SlidingLayout), f"task.detector={self.settings.detector} is no detector")
            require_known(self.dataset.classes, dpm.classes)
            dpm = run.prepare(dpm.only(self.dataset.classes))
            use_cache(dpm, run.cache)
        return train_shapes(self.dataset.train, dpm, self.settings, run)

    def evaluate(self, model: ShapeModel, output: Output, board: Board) -> dict[str, float]:
        classes, dataset = _scored_classes(self.dataset, model.classes, self.all_classes), self.dataset
        require_known(classes, model.classes)
        parts = {"training": dataset.train if self.trained or not dataset.test else [], "test": dataset.test}
        masked = {name: mask_given_boxes(model, samples, classes, board, name) for name, samples in parts.items()}
        output.findings = Findings("Masks in given boxes", classes, [p for own in masked.values() for p in own.photos])
        for table in (own.table(name) for name, own in masked.items() if own.overlaps):
            output.show(table)
        output.write_annotations(classes, output.findings.photos)
        metrics = masked["training"].metrics("mask_iou_train")
        metrics |= masked["test"].metrics("mask_iou") or masked["training"].metrics("mask_iou")
        if (scored := dataset.for_scoring()).test:
            results = evaluate_shapes(model, without_leaks(scored, model.dpm.trained_on), classes)
            board.log(results.log)
            output.show(results.tables())
            metrics |= results.metrics()
        return _saved(metrics, output)


TASKS: dict[str, type[Task]] = {"scene": Scene, "detect": Detect, "localize": Localize, "shape": Shape}


def _with_boxes(config: DictConfig) -> Dataset:
    dataset = read_dataset(config)
    if dataset.name.startswith("pascal07_"):  # their labels have poses, and their boxes do not
        dataset = dataset.without_poses()
    lack = f"task={config.task.name} needs boxes, and {dataset.name} has none. task=localize finds them."
    require(_has_boxes(dataset.train), lack)
    return dataset


def _scored_classes(dataset: Dataset, known: list[str], all_classes: bool) -> list[str]:
    """Unless classes were chosen, a model of some of the set's classes is scored on those."""
    return [name for name in dataset.classes if name in known and all_classes] or dataset.classes


def _has_boxes(samples: list[Sample]) -> bool:
    return any(sample.instances for sample in samples)


def _saved(metrics: dict[str, float], output: Output) -> dict[str, float]:
    """Write the figures, and return their means."""
    output.add_metrics(metrics)
    return {name: value for name, value in metrics.items() if "/" not in name}
