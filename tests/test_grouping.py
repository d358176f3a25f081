import itertools
from functools import partial

import pytest
import torch
from models import random_image

from dpm_torch.cache import Cache
from dpm_torch.grouping import segments as segments_module
from dpm_torch.grouping.cuts import connected_pieces, parametric_cuts
from dpm_torch.grouping.groups import Grouping, density_map, group, mean_shift
from dpm_torch.grouping.segments import Segments, cached_segment, segment
from dpm_torch.metrics.masks import mask_iou

CHAIN = torch.tensor([[0, 1, 2, 3], [1, 2, 3, 4]])
# Five columns of a 10 x 50 photo. The segments are the second, the second and third, and the last three.
STRIPES = Segments(
    torch.arange(5).repeat_interleave(10).expand(10, 50),
    CHAIN,
    torch.tensor([[0, 1, 0, 0, 0], [0, 1, 1, 0, 0], [0, 0, 1, 1, 1]]).bool(),
)


@pytest.mark.parametrize("seed", range(5))
def test_parametric_cuts_match_trying_every_foreground(seed):
    torch.manual_seed(seed)
    pairs = torch.combinations(torch.arange(8)).T[:, torch.rand(28) < 0.4]
    weights, slopes = torch.randint(4, (pairs.shape[1],)).float(), torch.randint(1, 3, (8,)).float()
    gains, lambdas = torch.randint(-4, 5, (6, 8)).float(), torch.arange(-3.0, 4)
    gains[:, 0], gains[::2, 5:7] = torch.inf, -torch.inf
    firsts = parametric_cuts(pairs, weights, gains, slopes, lambdas)
    every = torch.tensor(list(itertools.product([0.0, 1], repeat=8)))
    cuts = (every[:, pairs[0]] != every[:, pairs[1]]).float() @ weights
    for problem, step in itertools.product(range(6), range(7)):
        values = every @ (gains[problem].clamp(-1000, 1000) + lambdas[step] * slopes) - cuts
        assert torch.equal(firsts[problem] <= step, every[values == values.max()].amin(0).bool())


def test_pieces_are_connected_and_of_one_kind():
    pieces = connected_pieces(CHAIN, torch.tensor([[1, 1, 0, 1, 2], [3, 3, 3, 0, 0]]))
    assert pieces.tolist() == [[1, 1, 0, 2, 3], [4, 4, 4, 0, 0]]


def test_segments_find_plain_objects_and_differ_from_each_other():
    ys, xs = torch.meshgrid(torch.arange(240), torch.arange(320), indexing="ij")
    truth = torch.stack(
        [(ys - 100).hypot(xs - torch.tensor(90.0)) < 60, (ys > 150) & (ys < 200) & ((xs - 250).abs() < 30)]
    )
    image = random_image(240, 320) // 6 + torch.cat([truth * 150, truth[:1] * 40]).byte()
    found = segment(image)
    masks = found.members[:, found.labels]
    best, rows = mask_iou(masks, truth.char()).max(0)
    assert 2 < len(masks) <= 200 and best.min() > 0.9
    assert found.boxes((240, 320))[rows[1]].tolist() == pytest.approx([221, 151, 280, 200], abs=4)
    assert mask_iou(masks[:20], masks[:20].char()).fill_diagonal_(0).max() <= 0.95


@pytest.mark.parametrize("size", [(1, 1), (60, 80), (4, 3000)])
def test_any_photo_has_segments_and_groups(size):
    found = segment(torch.zeros(3, *size, dtype=torch.uint8))
    groups = group(found, size, torch.tensor([[0.0, 0, 1, 1], [0, 0, size[1], size[0]]]), Grouping())
    assert len(found.members) and groups.density.isfinite().all() and groups.numbers[1].any()


def test_the_cache_goes_by_pixels_and_mends_itself(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(segments_module, "segment", lambda image: calls.append(1) or STRIPES)
    image, cache = random_image(), partial(cached_segment, Cache(tmp_path, 1e9))
    for own in image, image.clone():
        torch.testing.assert_close(tuple(cache(own)), tuple(STRIPES))
    [entry] = tmp_path.glob("*/*/*")
    assert len(calls) == 1
    entry.write_bytes(entry.read_bytes()[:-9])
    for own in image, image.flip(2), image:
        cache(own)
    assert len(calls) == 3


def test_density_favours_segments_within_the_box():
    inside = torch.tensor([[0.0, 100, 100, 0, 0]])
    density = density_map(STRIPES.members.float(), torch.full((5,), 100.0), inside)
    torch.testing.assert_close(density, torch.tensor([[0, 1, 2 / 3, 0, 0]]))


def test_mean_shift_joins_near_densities():
    [modes] = mean_shift(torch.tensor([[0, 0.3, 0.34, 0.7, 0.97, 1]]), torch.ones(1, 6)).tolist()
    assert modes[0] == 0 < modes[1] == modes[2] < modes[3] < modes[4] == modes[5]


@pytest.mark.parametrize(
    ("grouping", "expected"),
    [
        (Grouping(), [0, 1, 2, 0, 0]),
        (Grouping(groups=1), [0, 1, 0, 0, 0]),
        (Grouping("best_segments"), [0, 1, 0, 0, 0]),
        (Grouping("best_segments", best_segments=5), [0, 1, 1, 0, 0]),
        (Grouping("segment_windows"), [0, 1, 1, 0, 0]),
    ],
)
def test_each_grouping_method(grouping, expected):
    assert group(STRIPES, (20, 100), torch.tensor([[20.0, 0, 60, 20]]), grouping).numbers.tolist() == [expected]
