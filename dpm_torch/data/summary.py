"""What was read, as every job prints it first."""

from collections import Counter
from collections.abc import Mapping, Sequence

from dpm_torch.data.listing import UNREADABLE
from dpm_torch.data.samples import Dataset, Sample, split_pose

_MOST_CLASSES = 200
_EXAMPLES, _UNREADABLE_EXAMPLES = 3, 200


def summarise(dataset: Dataset) -> str:
    """Photos, boxes and negatives by split and class; the files that were passed over; and the reader's remarks."""
    splits = {"train": dataset.train, "held out" if dataset.held_out else "test": dataset.test}
    splits = {name: samples for name, samples in splits.items() if samples}
    has_boxes = any(sample.instances for samples in splits.values() for sample in samples)
    labels = sorted({label for samples in splits.values() for sample in samples for label in sample.labels})
    shown = labels[:_MOST_CLASSES]
    columns = [["class", *shown, "(all)"]]
    for name, samples in splits.items():
        counts = _counts(samples, shown)
        columns.append([f"{name} photos", *counts["photos"]])
        columns += [["boxes", *counts["boxes"]]] * has_boxes
        columns.append(["negatives", *counts["negatives"]])
    widths = [max(map(len, column)) for column in columns]
    lines = [f"Read {dataset.name}. A class's negatives are the photos without it; those of (all) have no class."]
    for name, *cells in zip(*columns, strict=True):
        numbers = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
        lines.append("  ".join(["", name.ljust(widths[0]), *numbers]))
    if len(labels) > len(shown):
        lines.append(f"  The first {len(shown)} of {len(labels):,} classes are shown.")
    lines += summarise_passed_over(dataset.passed_over)
    lines += [f"Note: {remark}" for remark in dataset.remarks]
    if count := sum(sample.model_labelled for samples in splits.values() for sample in samples):
        lines.append(f"Note: {count:,} photo(s) are model-labelled. No figure takes their labels for ground truth.")
    return "\n".join(lines)


def summarise_passed_over(passed_over: Mapping[str, Sequence[str]]) -> list[str]:
    """A line for each reason, with examples. Pictures that cannot be read are named in full."""
    lines = [f"Passed over {sum(map(len, passed_over.values())):,} file(s) or folder(s)" + ":" * bool(passed_over)]
    for reason, names in passed_over.items():
        most = _UNREADABLE_EXAMPLES if reason == UNREADABLE else _EXAMPLES
        lines.append(f"  {len(names):,} {reason}: {', '.join(names[:most])}" + ", ..." * (len(names) > most))
    return lines


def _counts(samples: Sequence[Sample], labels: Sequence[str]) -> dict[str, list[str]]:
    """Each column's cells: one for each label, and one for all."""
    photos = Counter(label for sample in samples for label in sample.labels)
    shown = Counter(frozenset(sample.labels + sample.also_shows) for sample in samples)
    showing = {
        label: sum(count for names, count in shown.items() if label in names or split_pose(label)[0] in names)
        for label in labels
    }
    boxes: Counter[str] = Counter()
    for sample in samples:
        for instance in sample.instances or ():
            names = {instance.name, f"{instance.name}-{instance.pose}"}
            boxes.update(names.intersection(sample.labels + sample.also_shows))
    counts = {
        "photos": [*(photos[label] for label in labels), len(samples)],
        "boxes": [*(boxes[label] for label in labels), sum(boxes[label] for label in labels)],
        "negatives": [*(len(samples) - showing[label] for label in labels), sum(not s.labels for s in samples)],
    }
    return {name: [f"{count:,}" for count in column] for name, column in counts.items()}
