"""A job's results, in its folder."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dpm_torch.data.exports import EXPORTS
from dpm_torch.data.images import mark
from dpm_torch.data.writers import Detections, write_coco, write_json
from dpm_torch.files import write_atomically
from dpm_torch.models.dpm import DPM
from dpm_torch.viz.report import Findings, report


@dataclass
class Output:
    """Writes files as they are ready, and gathers what the report will show."""

    folder: Path
    exports: Sequence[str]
    metrics: dict[str, float] = field(default_factory=dict)
    tables: list[str] = field(default_factory=list)
    findings: Findings | None = None

    def show(self, table: str) -> None:
        self.tables.append(f"\n{table}\n")
        print(self.tables[-1], flush=True)

    def write_annotations(self, classes: Sequence[str], photos: Sequence[Detections]) -> None:
        """`annotations.json`, and a folder for each further format."""
        write_coco(self.folder / "annotations.json", classes, photos)
        print(f"Saved {self.folder / 'annotations.json'}, for {len(photos):,} photos", flush=True)
        for name in self.exports:
            EXPORTS[name](mark(self.folder / name), classes, photos)
            print(f"Saved {self.folder / name}/")

    def add_metrics(self, metrics: dict[str, float]) -> None:
        """Write `metrics.json`, with all figures so far."""
        self.metrics |= metrics
        write_json(self.folder / "metrics.json", self.metrics)

    def write_report(self, title: str, dpm: DPM) -> None:
        page = report(title, self.metrics, self.tables, self.findings, dpm)
        write_atomically(self.folder / "report.html", page.encode(errors="backslashreplace"))
        print(f"Saved {self.folder / 'report.html'}" + (" and metrics.json" if self.metrics else ""))
