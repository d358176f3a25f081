"""Drawing a test set from the training photos, and keeping the two apart."""

import random
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from dpm_torch.data.images import fingerprint
from dpm_torch.data.samples import Dataset, Sample
from dpm_torch.errors import require

_ROBOFLOW_VARIANT = re.compile(r"(.+)\.rf\.[0-9A-Za-z]{8,}")


def group_copies(samples: Sequence[Sample]) -> list[list[tuple[Sample, int]]]:
    """The samples with their fingerprints, grouped by photo: identical files, and Roboflow's variants of one."""
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    hashes = [fingerprint(sample.path) for sample in samples]
    copies = DisjointSet(hashes)
    first_variants: dict[str, int] = {}
    for sample, file_hash in zip(samples, hashes, strict=True):
        if variant := _ROBOFLOW_VARIANT.fullmatch(sample.path.stem):
            copies.merge(file_hash, first_variants.setdefault(variant[1], file_hash))
    groups: dict[int, list[tuple[Sample, int]]] = {}
    for sample, file_hash in zip(samples, hashes, strict=True):
        groups.setdefault(copies[file_hash], []).append((sample, file_hash))
    return list(groups.values())


def hold_out(dataset: Dataset, share: float, seed: int) -> Dataset:
    """Test on a seeded `share` of the training photos with each set of labels, leaving at least one to train on.

    Copies of one photo stay on the same side, and the draw depends on content alone, not on names. Model-labelled
    photos are not drawn, since they could not be scored.
    """
    require(0 <= share < 1, f"the share to hold out must be at least 0 and below 1, not {share}")
    missing = {s.path: f"there is no photo {s.path}" for s in dataset.train if not s.path.is_file()}
    dataset = dataset.without(missing)
    draws: dict[tuple[str, ...], list[tuple[float, list[Path]]]] = {}
    for group in group_copies(dataset.train) if share else []:
        if not all(sample.model_labelled for sample, _ in group):
            first, file_hash = min(group, key=lambda member: member[1])
            paths = [sample.path for sample, _ in group]
            draws.setdefault(first.labels, []).append((random.Random(f"{seed} {file_hash}").random(), paths))
    held: set[Path] = set()
    for groups in draws.values():
        count = min(max(round(share * len(groups)), 1), len(groups) - 1)
        held.update(path for _, paths in sorted(groups)[:count] for path in paths)
    train = [sample for sample in dataset.train if sample.path not in held]
    test = [sample for sample in dataset.train if sample.path in held]
    note = f"held out from the training photos ({share:.0%}, dataset.seed={seed})"
    unused = tuple(sample.file_name for sample in dataset.test)
    passed_over = {"test photos, which dataset.hold_out ignores": unused} if unused else {}
    dataset = replace(dataset, passed_over={**dataset.passed_over, **passed_over})
    return replace(dataset, train=train, test=test, notes=(*dataset.notes, note), held_out=True)


def fingerprints(samples: Iterable[Sample]) -> Tensor:
    """What a model remembers of its training photos."""
    return torch.tensor([fingerprint(sample.path) for sample in samples], dtype=torch.long).unique()


def without_leaks(dataset: Dataset, trained_on: Tensor) -> Dataset:
    """Drop training photos from a test set that was drawn here, maybe not as in training. A given split stays whole."""
    known, seen_paths = set(trained_on.tolist()), set[Path]()
    for group in group_copies(dataset.test) if known else []:
        if any(file_hash in known for _, file_hash in group):
            seen_paths.update(sample.path for sample, _ in group)
    fresh = [sample for sample in dataset.test if sample.path not in seen_paths]
    seen = len(dataset.test) - len(fresh)
    if seen and dataset.held_out:
        dataset = replace(dataset, test=fresh, notes=(*dataset.notes, f"{seen} more were trained on, and are left out"))
    elif seen:
        dataset = replace(dataset, notes=(*dataset.notes, f"{seen} of them are copies of training photos"))
    require(dataset.test, f"{dataset.name} has no test photos that the model was not trained on")
    return dataset
