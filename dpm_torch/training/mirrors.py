"""What each class's mirror image is: the class itself, another class, or neither.

Two examples are compared by their HOG patches, each of which finds its best match anywhere in the other. If a class's
objects face both ways, an example is as like the others as it is like their mirror images. If they all face one way,
it is more like the others as they are.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dpm_torch.data.samples import Box, split_pose
from dpm_torch.ops.cropping import warp_box
from dpm_torch.ops.histograms import hog_of_pixels
from dpm_torch.ops.resampling import resize
from dpm_torch.training.team import Team
from dpm_torch.training.tokens import evenly

Mirrors = dict[str, str | None]  # for each class, the class that its mirror image is; None if there is none
Example = tuple[int, Box | None]  # a photo, and where in it: None is everywhere

_EXAMPLES = 48  # of a class
_SIDE = 144  # pixels of an example
_MARGIN, _JITTER = 0.1, 0.03  # of a box. The jitter hides an annotator's habit of leaving more room on one side.
_GRIDS = 8, 10, 14  # cells along an example's side
_PATCH, _PATCH_STRIDE = 6, 2  # cells
_DIMENSIONS, _WHITENING_EXAMPLES = 96, 200
_MATCHED_SHARE = 0.15  # of an example's patches count, the best matched; the rest may be background
_COPY_DEVIATIONS = 8  # median deviations above the usual likeness, from which two examples are near copies
_CANDIDATES = 3  # partners that are tested for a class

# Evidence is in standard deviations from what would be seen if each example faced either way at random.
_ONE_WAY_EVIDENCE, _ONE_WAY_AGREEMENT = 5.5, 0.8  # highways, whose traffic keeps to one side, reach 4.6
_PAIR_EVIDENCE, _NAMED_PAIR_EVIDENCE = 4.5, 2.5
# The share of two classes' difference that mirroring one of them leaves: little for a pair, and most for strangers.
_PAIR_REMAINDER, _STRANGERS_REMAINDER = 0.35, 0.7


class _Facing(NamedTuple):
    """How surely some examples all face one way."""

    evidence: float
    agreement: float  # the share of them that are more like the others than like the others' mirror images

    @staticmethod
    def of(likeness: Tensor) -> "_Facing":
        """From the examples' (n, n, 2) `_likeness` among themselves."""
        preferences = (likeness[..., 0] - likeness[..., 1]).fill_diagonal_(0)
        evidence = preferences.sum() / (2 * preferences.square().sum()).sqrt().clamp(min=1e-3)
        return _Facing(float(evidence), float((preferences.sum(1) > 0).float().mean()))


@torch.no_grad()
def find_mirrors(examples: Mapping[str, Sequence[Example]], read: Callable[[int], Tensor], team: Team) -> Mirrors:
    """Each class's mirror image, from its examples. Where they show nothing else, that is the class itself."""
    chosen = [(name, example) for name, listed in examples.items() for example in evenly(listed, _EXAMPLES)]

    def described(number: int) -> list[Tensor]:
        photo, box = chosen[number][1]
        return _hog_maps(_warped(read(photo), box, number))

    maps = team.map(described, range(len(chosen)), "mirror images", "examples")
    mirrors = None
    if team.leads:
        mirrors = _judge(
            {name: [m for m, (label, _) in zip(maps, chosen, strict=True) if label == name] for name in examples}
        )
    return team.gather(mirrors)[0] or {}


def describe_mirrors(mirrors: Mirrors, setting: str) -> str:
    """What was found, and what follows from it. `setting` is the one that overrules it."""
    itself = [name for name, mirror in mirrors.items() if mirror == name]
    pairs = [f"{name} and {mirror}" for name, mirror in mirrors.items() if mirror is not None and name < mirror]
    neither = [name for name, mirror in mirrors.items() if mirror is None]
    findings = {
        "each its own mirror image, and trained facing both ways": itself,
        "each other's mirror image, and trained to be told apart": pairs,
        "facing one way, with no class for a mirror image, and so never mirrored": neither,
    }
    lines = [f"  {finding}: {', '.join(names)}" for finding, names in findings.items() if names]
    return "\n".join(
        [f"Mirror images, as the training photos show them ({setting}=true or false overrules this):", *lines]
    )


def _warped(image: Tensor, box: Box | None, seed: int) -> Tensor:
    if box is None:
        return resize(image, (_SIDE, _SIDE))
    x1, y1, x2, y2 = box
    shift = (x2 - x1) * _JITTER * float(torch.randn((), generator=torch.Generator().manual_seed(seed)))
    return warp_box(image, (x1 + shift, y1, x2 + shift, y2), (_MARGIN, _MARGIN), (_SIDE, _SIDE))


def _hog_maps(pixels: Tensor) -> list[Tensor]:
    """For each grid, the (2, 31, h, w) HOG of an example and of its mirror image, on the CPU.

    The pixels are flipped, and not the features, whose bins favour one side for an exactly level edge.
    """
    both = torch.stack([pixels, pixels.flip(-1)])
    sides = (8 * (cells + 2) for cells in _GRIDS)
    return [hog_of_pixels(resize(both, (side, side)), (8, 8)).half().cpu() for side in sides]


def _patches(maps: Sequence[Tensor]) -> Tensor:
    """An example's (2, patches, D) patches."""
    return torch.cat([F.unfold(grid.float(), _PATCH, stride=_PATCH_STRIDE).mT for grid in maps], 1)


def _whitened_patches(maps: Mapping[str, Sequence[Sequence[Tensor]]]) -> dict[str, Tensor]:
    """Each class's (n, 2, patches, d) patches, whitened and of length 1."""
    everyone = list(itertools.chain(*maps.values()))
    background = torch.cat([_patches(example).flatten(0, 1) for example in evenly(everyone, _WHITENING_EXAMPLES)])
    mean = background.mean(0)
    variances, directions = torch.linalg.eigh(background.T.cov(correction=0))
    projection = directions[:, -_DIMENSIONS:] / (variances[-_DIMENSIONS:].clamp(min=0) + 1e-6).sqrt()
    return {
        name: F.normalize((torch.stack(list(map(_patches, examples))) - mean) @ projection, dim=-1)
        for name, examples in maps.items()
    }


def _likeness(first: Tensor, second: Tensor) -> Tensor:
    """(n, m, 2): how alike two classes' examples are, as they are and with the second mirrored."""
    patches = first.shape[2]
    matched = max(round(_MATCHED_SHARE * patches), 1)
    rows = []
    for example in first[:, 0]:
        cosines = second @ example.T  # (m, 2, patches, patches)
        best_matches = torch.stack([cosines.amax(2), cosines.amax(3)])  # of this one's patches, and of the others'
        rows.append(best_matches.topk(matched).values.mean((0, 3)))
    return torch.stack(rows)


def _distinct_examples(likeness: Tensor) -> list[int]:
    """One of each run of near copies, such as augmented photos or a video's frames. Those agree for no good reason."""
    closeness = likeness.amax(2)
    usual = closeness.median()
    limit = usual + _COPY_DEVIATIONS * (closeness - usual).abs().median()
    kept: list[int] = []
    for example in range(len(closeness)):
        if not (likeness[example, kept, 0] > limit).any():
            kept.append(example)
    return kept


def _judge(maps: Mapping[str, Sequence[Sequence[Tensor]]]) -> Mirrors:
    patches = _whitened_patches(maps)
    within = {}
    for name, examples in patches.items():
        likeness = _likeness(examples, examples)
        distinct = _distinct_examples(likeness)
        patches[name], within[name] = examples[distinct], likeness[distinct][:, distinct]
    mirrors: Mirrors = {}
    for name, likeness in within.items():
        facing = _Facing.of(likeness)
        faces_one_way = facing.evidence >= _ONE_WAY_EVIDENCE and facing.agreement >= _ONE_WAY_AGREEMENT
        mirrors[name] = None if faces_one_way else name

    pairs = []
    for first, second in _candidate_pairs(patches):
        evidence, remainder = _pair_fit(within[first], within[second], _likeness(patches[first], patches[second]))
        is_named = _are_named_as_pair(first, second)
        if evidence >= (_NAMED_PAIR_EVIDENCE if is_named else _PAIR_EVIDENCE) and remainder <= _STRANGERS_REMAINDER:
            mirrors[first] = mirrors[second] = None  # mirroring either would blur what tells them apart
            if is_named or remainder <= _PAIR_REMAINDER:
                pairs.append((remainder, first, second))
    for _, first, second in sorted(pairs):
        if mirrors[first] is None and mirrors[second] is None:
            mirrors[first], mirrors[second] = second, first
    return mirrors


def _are_named_as_pair(first: str, second: str) -> bool:
    """Whether two labels are the left and the right pose of one class."""
    (kind, pose), (other_kind, other_pose) = split_pose(first), split_pose(second)
    return kind == other_kind and {pose, other_pose} == {"left", "right"}


def _candidate_pairs(patches: Mapping[str, Tensor]) -> list[tuple[str, str]]:
    """Each class with those whose mean patch is most like its mirrored one, and with the one that its name suggests."""
    names = [name for name in patches if len(patches[name]) > 1]
    if len(names) < 2:
        return []
    means = torch.stack([patches[name].mean((0, 2)) for name in names])  # (K, 2, d)
    distances = torch.cdist(means[:, 1], means[:, 0]).fill_diagonal_(torch.inf)
    nearest = distances.topk(min(_CANDIDATES, len(names) - 1), largest=False).indices.tolist()
    pairs = {(min(row, column), max(row, column)) for row, columns in enumerate(nearest) for column in columns}
    pairs |= {
        pair for pair in itertools.combinations(range(len(names)), 2) if _are_named_as_pair(*(names[k] for k in pair))
    }
    return [(names[first], names[second]) for first, second in sorted(pairs)]


def _pair_fit(within_first: Tensor, within_second: Tensor, between: Tensor) -> tuple[float, float]:
    """The evidence that two classes face opposite ways, and the share of their difference that mirroring leaves.

    The difference is the maximum mean discrepancy (Gretton et al. 2012).
    """
    mirrored = between.flip(2)
    together = torch.cat(
        [torch.cat([within_first, mirrored], 1), torch.cat([mirrored.transpose(0, 1), within_second], 1)]
    )
    alike = sum(_mean_off_diagonal(within[..., 0]) for within in (within_first, within_second))
    difference, remainder = (alike - 2 * between.mean((0, 1))).tolist()
    return _Facing.of(together).evidence, remainder / difference if difference > 0 else 1.0


def _mean_off_diagonal(matrix: Tensor) -> Tensor:
    return (matrix.sum() - matrix.trace()) / (matrix.numel() - len(matrix))
