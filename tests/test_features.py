import math

import pytest
import torch
from models import random_dpm, random_image
from PIL import Image

from dpm_torch import read_image
from dpm_torch.cache import Cache
from dpm_torch.features import extractors
from dpm_torch.features.cache import PyramidCache
from dpm_torch.features.extractors import HOG, Extractor
from dpm_torch.features.gist import gist
from dpm_torch.features.layouts import FittedLayout, SlidingLayout
from dpm_torch.features.pyramid import extract_levels
from dpm_torch.features.spatial_pyramid import dense_sift, spatial_pyramid
from dpm_torch.models.component import Component
from dpm_torch.models.dpm import DPM
from dpm_torch.models.kernel_svm import kernel_matrix
from dpm_torch.ops import histograms, resize


@pytest.mark.parametrize("steps", [1, 3, 16])
def test_any_number_of_levels_an_octave(steps):
    levels = extract_levels(random_image(170, 200), HOG(), SlidingLayout(steps)).levels
    assert [level.stride[0] for level in levels[: 2 * steps + 1 : steps]] == [8, 16, 32]
    assert all(abs(level.parts.shape[1] - 2 * level.roots.shape[1]) <= 1 for level in levels)


def test_another_extractor_plugs_in():
    class Colours(Extractor):
        def __init__(self):
            super().__init__(torch.zeros(3), torch.arange(3))

        def forward(self, image, grids, compiled=False):
            return [resize(image, grid.shape).permute(1, 2, 0) for grid in grids]

    image = torch.zeros(3, 80, 96)
    image[0, 16:40, 32:48] = 1
    red = Component(torch.tensor([1.0, 0, 0]).expand(3, 2, 3), mirrored=True)
    [found] = DPM(["red"], [red], Colours(), SlidingLayout(2))([image])
    assert found["boxes"][0].tolist() == [32, 16, 48, 40]


def test_the_cache_is_keyed_by_content_and_settings(tmp_path):
    reads = []

    def cached(path, layout=FittedLayout(), keep_border=True):  # noqa: B008
        def read(path):
            reads.append(path.name)
            return read_image(path)

        return PyramidCache(Cache(tmp_path / "cache", 1e9), HOG(keep_border), layout, read)[path]

    def save(name, image):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(tmp_path / name)
        return tmp_path / name

    image = random_image()
    first = cached(save("a.png", image))
    direct = extract_levels(image, HOG(True), FittedLayout())
    torch.testing.assert_close(first, direct, atol=1e-3, rtol=0, check_dtype=False)
    torch.testing.assert_close(cached(save("copy.png", image)), first, atol=0, rtol=0)
    assert reads == ["a.png"]

    [entry] = (tmp_path / "cache").glob("*/*/*")
    entry.write_bytes(entry.read_bytes()[:500])
    torch.testing.assert_close(cached(tmp_path / "a.png"), first, atol=0, rtol=0)
    cached(tmp_path / "a.png", FittedLayout(root_size=7))
    cached(tmp_path / "a.png", keep_border=False)
    cached(save("a.png", random_image()))
    assert len(reads) == 5


@pytest.mark.parametrize(("scale", "step", "index"), [(0, 0, 0), (0, 3, 3), (1, 6, 14), (2, 2, 17)])
def test_gist_answers_a_grating_in_its_own_channel_and_cell(scale, step, index):
    y, x = torch.meshgrid(torch.arange(256), torch.arange(256), indexing="ij")
    angle, frequency = step * math.pi / 8, 0.3 / 1.85**scale
    grating = torch.sin(2 * math.pi * frequency * (x * math.cos(angle) + y * math.sin(angle)))
    image = 0.5 + 0.3 * grating * (y // 64 == 1) * (x // 64 == 2)
    grey, colour = gist(image.expand(3, -1, -1))
    assert (grey.shape, colour.shape) == ((320,), (960,))
    assert divmod(int(grey.argmax()), 16) == (index, 1 * 4 + 2)


def test_colour_gist_is_the_gist_of_each_channel():
    image = random_image()
    torch.testing.assert_close(gist(image)[1], torch.cat([gist(channel[None])[0] for channel in image]))


def test_the_spatial_pyramid_gives_the_pyramid_match_kernel():
    vocabulary, words = torch.randn(5, 128), torch.randint(5, (2, 8, 12))

    def matches(side):
        cells = words.view(2, side, 8 // side, side, 12 // side)
        return torch.nn.functional.one_hot(cells, 5).sum((2, 4)).amin(0).sum() / 96

    a, b = (spatial_pyramid(vocabulary[own], vocabulary)[None] for own in words)
    expected = matches(4) + (matches(2) - matches(4)) / 2 + (matches(1) - matches(2)) / 4  # Lazebnik et al., eq. 2
    assert kernel_matrix(a, b, None).item() == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("size", [(1, 1), (10, 2000), (900, 700)])
def test_descriptors_of_odd_images_are_finite_and_bounded(size):
    image = torch.full((3, *size), 7, dtype=torch.uint8)
    patches = dense_sift(image)
    assert patches.isfinite().all() and gist(image)[1].isfinite().all()
    assert min(patches.shape[:2]) >= 4 and max(patches.shape[:2]) <= 100


@pytest.mark.parametrize("keep_border", [False, True])
@pytest.mark.parametrize("size", [(131, 187), (9, 300), (2, 2)])
def test_batches_and_strips_change_no_level(monkeypatch, keep_border, size):
    image, pyramids = random_image(*size), []
    for spare, strip in (-1, 10**9), (10**9, 10**9), (3000, 1):
        monkeypatch.setitem(extractors._SPARE_PIXELS, True, spare)
        monkeypatch.setattr(histograms, "_STRIP", strip)
        pyramids.append(extract_levels(image, HOG(keep_border), SlidingLayout(3, stretches=(0.8, 1.2)), -1))
    for pyramid in pyramids[1:]:
        torch.testing.assert_close(pyramid, pyramids[0], atol=1e-6, rtol=0)


def test_a_large_photos_lazy_levels_give_the_same_detections(monkeypatch):
    model, images = random_dpm(), [random_image(100, 140)]
    expected = model(images, 0.3)
    monkeypatch.setattr("dpm_torch.models.dpm._LARGE_PIXELS", 100)
    monkeypatch.setattr("dpm_torch.ops.deformation._STRIP", 1)
    assert len(expected[0]["scores"]) > 5
    torch.testing.assert_close(model(images, 0.3), expected, equal_nan=True)


def test_the_intersection_kernel_of_a_set_with_itself():
    histograms = torch.rand(29, 7)
    expected = histograms[:, None].minimum(histograms).sum(2)
    for other in histograms, histograms.clone():
        torch.testing.assert_close(kernel_matrix(histograms, other, None), expected)
