"""A job's results, in its folder."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from dpm_torch.data.exports import EXPORTS
from dpm_torch.data.writers import Detections, as_json, coco_file, predictions_file
from dpm_torch.errors import side_product
from dpm_torch.models.dpm import DPM
from dpm_torch.storage.run_folder import RunFolder
from dpm_torch.viz.report import Findings, report

ANNOTATIONS = "annotations.json"
METRICS = "metrics.json"
PREDICTIONS = "predictions.csv"
REPORT = "report.html"
DRAWN = "drawn"


@dataclass
class Output:
    """Writes files as they are ready, and gathers what the report will show."""

    folder: RunFolder
    exports: Sequence[str]
    metrics: dict[str, float] = field(default_factory=dict)
    tables: list[str] = field(default_factory=list)
    findings: Findings | None = None

    def show(self, table: str) -> None:
        self.tables.append(f"\n{table}\n")
        print(self.tables[-1], flush=True)

    def write_annotations(self, classes: Sequence[str], photos: Sequence[Detections]) -> None:
        """`annotations.json`, and a folder for each further format."""
        content, earlier = coco_file(classes, photos), self.folder.path / ANNOTATIONS
        if not earlier.is_file() or earlier.read_bytes() != content:  # then an earlier job's exports are out of date
            self.folder.remove_stale(set(EXPORTS) - set(self.exports))
        print(f"Saved {self.folder.write(ANNOTATIONS, content)}, for {len(photos):,} photos", flush=True)
        for export in self.exports:
            for name, content in EXPORTS[export].files(classes, photos):
                self.folder.write(f"{export}/{name}", content, durable=False)
            print(f"Saved {self.folder.path / export}/")

    def write_predictions(self, rows: Iterable[tuple[str, str, float]]) -> None:
        """Each photo's name, label and confidence."""
        rows = list(rows)
        print(f"Saved {self.folder.write(PREDICTIONS, predictions_file(rows))}, for {len(rows):,} photos")

    def add_metrics(self, metrics: dict[str, float]) -> None:
        """Write `metrics.json`, with all figures so far."""
        self.metrics |= metrics
        self.folder.write(METRICS, as_json(self.metrics))

    def finish(self, title: str, dpm: DPM) -> None:
        """Write the report, and remove the results of earlier jobs that this one has not renewed."""
        with side_product(REPORT):
            page = report(title, self.metrics, self.tables, self.findings, dpm)
            path = self.folder.write(REPORT, page.encode(errors="backslashreplace"))
            print(f"Saved {path}" + f" and {METRICS}" * bool(self.metrics))
        self.folder.remove_stale({ANNOTATIONS, METRICS, PREDICTIONS, REPORT, DRAWN, *self.exports})
        self.folder.tidy()
