"""The screened search gives the exhaustive one's detections, and both are fit for a GPU."""

import dataclasses

import pytest
import torch
from models import random_component, random_image
from torch.utils._python_dispatch import TorchDispatchMode

import dpm_torch
from dpm_torch.features.extractors import HOG
from dpm_torch.features.layouts import SlidingLayout
from dpm_torch.models.dpm import DPM
from dpm_torch.models.rules import PlacementRule
from dpm_torch.models.scoring import score_roots
from dpm_torch.models.screening import ScreenedScores
from dpm_torch.ops.boxes import nms, nms_by_group
from dpm_torch.ops.tuning import Kernel, Tuning


@pytest.fixture
def model(reference):
    """Their paddings differ, and they share a bank."""
    return dpm_torch.load([reference / f"models/{name}_final.mat" for name in ("car", "horse")])


@pytest.fixture
def photos(reference):
    return [dpm_torch.read_image(reference / f"images/{name}.png") for name in ("voc_000009_crop", "voc_000091_grey")]


@torch.no_grad()
@pytest.mark.parametrize("arguments", [(-1.0,), (-0.5,), (-1.0, 200, True)])
def test_a_screen_keeps_the_exhaustive_detections(model, photos, arguments, device):
    screened = model.to(device)(photos, *arguments)
    assert all(isinstance(own, ScreenedScores) for own in model.sweep(model.pack([model.levels(photos[0])])))
    model.exhaustive = True
    assert not any(isinstance(own, ScreenedScores) for own in model.sweep(model.pack([model.levels(photos[0])])))
    assert sum(len(own["scores"]) for own in screened) >= (3 if arguments[0] == -1 else 1)
    torch.testing.assert_close(screened, model(photos, *arguments), atol=1e-3, rtol=0)


@torch.no_grad()
def test_screened_placements_are_exact_even_far_outside_the_photo(model, photos):
    pyramid = model.pack([model.levels(photos[0])])
    [rough] = model.sweep(pyramid)
    exact = model.search(pyramid, rough.bank)
    assert torch.equal(rough.scores.isfinite(), exact.scores.isfinite())
    assert (exact.scores - rough.scores < rough.margins)[exact.scores.isfinite()].float().mean() > 0.999
    allowed = exact.scores.isfinite().nonzero()
    windows, views = allowed[torch.randperm(len(allowed))[:300]].unbind(1)
    placed = rough.place(windows, views)
    assert placed.cells.min() < -3
    torch.testing.assert_close(placed.scores, model.rescore(placed), atol=1e-4, rtol=0)
    shortfall = exact.scores[windows, views] - placed.scores
    assert shortfall.min() > -1e-4 and shortfall.quantile(0.95) < 1e-4


@torch.no_grad()
def test_classes_of_unlike_padding_score_in_one_bank_as_they_do_apart(model, photos):
    levels = [model.levels(photos[0][:, :90, :120])]
    [together] = model.banks()
    scores = model.search(model.pack(levels), together).scores
    for label, name in enumerate(model.classes):
        alone = model.only([name])
        expected, own = alone.search(alone.pack(levels), alone.banks()[0]).scores, scores[:, together.labels == label]
        torch.testing.assert_close(own[own.isfinite()], expected[expected.isfinite()], atol=1e-4, rtol=0)


@torch.no_grad()
def test_changed_weights_are_noticed(model, photos):
    [before] = model(photos[:1], -0.9)
    for component in model.components:
        component.offsets.data += 0.25
    torch.testing.assert_close(model(photos[:1], -0.65)[0]["scores"], before["scores"] + 0.25)


@torch.no_grad()
def test_filters_that_are_mere_noise_get_wide_margins():
    components = [random_component((5, 7), 4, (6, 5), padding=(4, 4), mirrored=True) for _ in range(3)]
    model, images = DPM(["a"], components, HOG(), SlidingLayout(2)), [random_image(120, 160)]
    threshold = float(model.best_placements(images)["scores"]) - 1
    screened = model(images, threshold)
    assert isinstance(next(model.sweep(model.pack([model.levels(images[0])]))), ScreenedScores)
    model.exhaustive = True
    torch.testing.assert_close(screened, model(images, threshold), atol=1e-3, rtol=0)


def test_nms_by_group_is_nms_in_each_group():
    corners, scores, groups = torch.rand(1500, 2) * 100, torch.rand(1500), (torch.rand(1500) ** 3 * 30).long()
    boxes, expected = torch.cat([corners, corners + 5 + torch.rand(1500, 2) * 20], 1), torch.zeros(1500).bool()
    for group in range(30):
        rows = (groups == group).nonzero()[:, 0]
        rows = rows[scores[rows].argsort(descending=True)[:400]]
        expected[rows[nms(boxes[rows], scores[rows])]] = True
    assert torch.equal(nms_by_group(boxes, scores, groups, 400), expected)


def moved(value, move):
    if isinstance(value, torch.Tensor):
        return move(value)
    if dataclasses.is_dataclass(value):
        fields = {name: own if name == "bounds" else moved(own, move) for name, own in vars(value).items()}
        return type(value)(**fields)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(moved(own, move) for own in value))
    return [moved(own, move) for own in value] if isinstance(value, list) else value


@torch.no_grad()
def test_scoring_stays_on_its_device_and_never_waits_for_it(model):
    """Meta tensors have no values to wait for, and most ops refuse to mix them with others."""
    screen = moved(model._current()[1], lambda tensor: tensor.to("meta"))
    model.to("meta")
    pyramid = model.pack([model.levels(random_image(*size)) for size in [(120, 90), (80, 200)]])
    for scored in (
        *screen.search(pyramid, Tuning(), -1),
        score_roots(pyramid, screen.banks[0], PlacementRule(), Tuning()),
    ):
        assert scored.scores.is_meta and scored.scores.shape[1] == 12 and len(scored.scores) > 1000


class Counter(TorchDispatchMode):
    """Counts the ops that wait for a GPU, and the convolutions."""

    WAITING = "nonzero", "_local_scalar_dense", "equal", "_unique2", "bincount"

    def __init__(self):
        super().__init__()
        self.waits = self.convolutions = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.__name__.split(".")[0]
        self.waits += name in self.WAITING or (
            name == "index" and any(getattr(i, "dtype", 0) == torch.bool for i in args[1])
        )
        self.convolutions += name in ("convolution", "conv2d")
        return op(*args, **(kwargs or {}))


@torch.no_grad()
def test_a_batch_waits_and_convolves_no_more_often_than_one_photo(model, photos, monkeypatch):
    monkeypatch.setattr(DPM, "batch_cells", 500_000)
    image, counts = photos[0][:1, :120, :160], []
    model([image], -1.0)
    for size in 1, 6:
        with Counter() as counter:
            found = model([image] * size, -1.0)
        counts.append((counter.waits, counter.convolutions))
    assert len(found[5]["scores"]) and counts[0] == counts[1] and counts[0][1] == 3


@torch.no_grad()
def test_the_compiled_screen_agrees_with_eager_and_serves_new_sizes(model, photos, device):
    """Kernels compile with `fullgraph`, so a graph break would raise."""
    images = [photos[0], photos[0][:, 7:, 20:], photos[0].flip(2)[:, :-15]]
    expected = model.to(device)(images, -1.0)
    model.compile()
    model(images[:1], -1.0)
    with torch.compiler.set_stance("fail_on_recompile" if Kernel.compiler_works else "default"):
        torch.testing.assert_close([model([image], -1.0)[0] for image in images], expected, atol=1e-3, rtol=0)
