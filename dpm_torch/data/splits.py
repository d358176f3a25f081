"""Drawing a test set from the training photos, and keeping the two apart."""

import random
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from dpm_torch.data.images import fingerprint
from dpm_torch.data.samples import Dataset, Sample
from dpm_torch.errors import require


def hold_out(dataset: Dataset, share: float, seed: int) -> Dataset:
    """Test on a seeded `share` of the training photos with each set of labels, leaving at least one to train on.

    Copies of one file stay on the same side, and the choice depends on content alone, not on names.
    """
    require(0 <= share < 1, f"the share to hold out must be at least 0 and below 1, not {share}")
    draws = {sample: random.Random(f"{seed} {fingerprint(sample.path)}").random() for sample in dataset.train}
    held: set[float] = set()
    for labels in {sample.labels for sample in dataset.train}:
        distinct = sorted({draw for sample, draw in draws.items() if sample.labels == labels})
        count = min(max(round(share * len(distinct)), share > 0), len(distinct) - 1)
        held.update(distinct[:count])
    train, test = ([s for s in dataset.train if (draws[s] in held) == side] for side in (False, True))
    notes = *dataset.notes, f"held out from the training photos ({share:.0%}, dataset.seed={seed})"
    return replace(dataset, train=train, test=test, notes=notes, held_out=True)


def fingerprints(samples: Iterable[Sample]) -> Tensor:
    """What a model remembers of its training photos."""
    return torch.tensor([fingerprint(sample.path) for sample in samples], dtype=torch.long).unique()


def without_leaks(dataset: Dataset, trained_on: Tensor) -> Dataset:
    """Drop training photos from a test set that was drawn here, maybe not as in training. A given split stays whole."""
    known = set(trained_on.tolist())
    fresh = [sample for sample in dataset.test if not known or fingerprint(sample.path) not in known]
    seen = len(dataset.test) - len(fresh)
    if seen and dataset.held_out:
        dataset = replace(dataset, test=fresh, notes=(*dataset.notes, f"{seen} more were trained on, and are left out"))
    elif seen:
        dataset = replace(dataset, notes=(*dataset.notes, f"{seen} of them are copies of training photos"))
    require(dataset.test, f"{dataset.name} has no test photos that the model was not trained on")
    return dataset
