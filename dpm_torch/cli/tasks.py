"""The tasks as `train` and `evaluate` see them: settings, data, a way to train, and a way to score."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from omegaconf import DictConfig
from torch.utils.tensorboard import SummaryWriter

from dpm_torch.cli.datasets import read_dataset, with_test_set
from dpm_torch.cli.program import as_settings
from dpm_torch.data.samples import Dataset, Sample
from dpm_torch.data.writers import write_json
from dpm_torch.errors import require
from dpm_torch.features.extractors import Extractor
from dpm_torch.models.dpm import DPM
from dpm_torch.models.localizer import Localizer, Located
from dpm_torch.models.saving import Model
from dpm_torch.models.scene import SceneClassifier
from dpm_torch.tasks.detect import train_detectors
from dpm_torch.tasks.detection_evaluation import evaluate_detections
from dpm_torch.tasks.detector_settings import DetectorSettings
from dpm_torch.tasks.localization_evaluation import LocalizationResults
from dpm_torch.tasks.localize import LocalizeSettings, locate, train_localizer
from dpm_torch.tasks.prediction import require_known
from dpm_torch.tasks.run import Run
from dpm_torch.tasks.scene import SceneSettings, train_scenes
from dpm_torch.tasks.scene_evaluation import evaluate_scenes, write_results


class Task(ABC):
    """A task on the configured data set."""

    models: ClassVar[tuple[type, ...]]  # that it can score
    photos_to_repay_compiling: ClassVar[int] = 200  # in training
    scores_to_repay_compiling: ClassVar[int] = 400
    dataset: Dataset

    @abstractmethod
    def __init__(self, config: DictConfig) -> None: ...

    @property
    def scored_photos(self) -> list[Sample]:
        """Those that `evaluate` reads."""
        return self.dataset.test

    @abstractmethod
    def train(self, extractor: Extractor, run: Run) -> Model: ...

    @abstractmethod
    def evaluate(self, model: Any, folder: Path, writer: SummaryWriter) -> dict[str, float]:
        """Print the tables and write the results. Returns the headline figures, if the labels allow any."""


class Scene(Task):
    models = (SceneClassifier,)
    photos_to_repay_compiling, scores_to_repay_compiling = 1000, 2500

    def __init__(self, config: DictConfig) -> None:
        self.settings, dataset = as_settings(SceneSettings, config.task), read_dataset(config).labelled()
        single = all(len(sample.labels) == 1 for sample in dataset.train + dataset.test)
        require(single, f"task=scene needs one class a photo, but some photos of {dataset.name} have several")
        self.dataset = with_test_set(dataset, config)

    def train(self, extractor: Extractor, run: Run) -> Model:
        return train_scenes(self.dataset.train, self.settings, extractor, run)

    def evaluate(self, model: SceneClassifier, folder: Path, writer: SummaryWriter) -> dict[str, float]:
        if not self.dataset.test:
            return {}
        results = evaluate_scenes(model, self.dataset)
        write_results(results, folder, writer)
        print(f"\n{results.tables()}\n\nSaved {folder / 'metrics.json'}")
        return results.headline()


class Detect(Task):
    models = DPM, Localizer

    def __init__(self, config: DictConfig) -> None:
        self.settings, dataset = as_settings(DetectorSettings, config.task), read_dataset(config)
        if dataset.name.startswith("pascal07_"):  # their labels have poses, and their boxes do not
            dataset = dataset.without_poses()
        require(
            _has_boxes(dataset.train),
            f"task=detect needs boxes, and {dataset.name} has none. task=localize finds them.",
        )
        self.dataset, self.all_classes = with_test_set(dataset, config), config.dataset.classes is None

    def train(self, extractor: Extractor, run: Run) -> Model:
        return train_detectors(self.dataset.train, self.settings, extractor, run)

    def evaluate(self, model: DPM | Localizer, folder: Path, writer: SummaryWriter) -> dict[str, float]:
        if not self.dataset.test:
            return {}
        classes = self.dataset.classes
        if self.all_classes:  # a model of some of the set's classes is scored on those
            classes = [name for name in classes if name in model.classes] or classes
        results = evaluate_detections(model if isinstance(model, DPM) else model.dpm, self.dataset, classes)
        results.log(writer)
        print(f"\n{results.tables()}\n")
        return _saved(results.metrics(), folder)


class Localize(Task):
    models = (Localizer,)

    def __init__(self, config: DictConfig) -> None:
        self.settings, dataset = as_settings(LocalizeSettings, config.task), read_dataset(config)
        dataset = dataset.without_poses() if self.settings.ignore_pose else dataset
        self.dataset = with_test_set(dataset, config, needed=False)
        self.positives = self.dataset.labelled()
        # Testing takes far longer than training, and the paper has no Table 5 for its 42 pairs.
        usual = "model" in config and self.dataset.name != "pascal07_all"
        self.tests = (usual if self.settings.test is None else self.settings.test) and _has_boxes(self.dataset.test)
        self.located: list[Located] | None = None  # training leaves these

    @property
    def scored_photos(self) -> list[Sample]:
        return self.positives.train + self.dataset.test * self.tests

    def train(self, extractor: Extractor, run: Run) -> Model:
        model, self.located = train_localizer(self.dataset.train, self.settings, extractor, run)
        return model

    def evaluate(self, model: Localizer, folder: Path, writer: SummaryWriter) -> dict[str, float]:
        require_known(self.dataset.classes, model.classes)
        results = LocalizationResults(self.positives, self.located or locate(model, self.positives.train))
        results.write_boxes(folder / "annotations.json")
        results.log(writer)
        metrics = results.metrics()
        write_json(folder / "metrics.json", metrics)
        print(f"\n{results.tables()}\n\nSaved {folder / 'annotations.json'}", flush=True)
        if self.tests:
            detections = evaluate_detections(model.dpm, self.dataset, self.dataset.classes)
            detections.log(writer)
            print(f"\n{detections.tables('Table 5. Average precision (VOC 2007) on the test photos, in %')}\n")
            metrics |= detections.metrics()
        return _saved(metrics, folder)


TASKS: dict[str, type[Task]] = {"scene": Scene, "detect": Detect, "localize": Localize}


def _has_boxes(samples: list[Sample]) -> bool:
    return any(sample.instances for sample in samples)


def _saved(metrics: dict[str, float], folder: Path) -> dict[str, float]:
    """Write `metrics.json`, and return its means."""
    write_json(folder / "metrics.json", metrics)
    print(f"Saved {folder / 'metrics.json'}")
    return {name: value for name, value in metrics.items() if "/" not in name}
