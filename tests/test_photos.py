"""Photos of every format and depth."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from conftest import unavailable
from PIL import Image

from dpm_torch import InputError, read_image
from dpm_torch.data.images import read_small, upright_size
from dpm_torch.data.listing import find_images

FIXTURES = Path(__file__).parent / "fixtures"
GREY = np.add.outer(np.arange(24) * 2, np.arange(40) * 5).astype(np.uint8)
STORED = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}


def assert_is_the_ramp(path, tolerance):
    expected = torch.tensor(GREY).float().expand(3, -1, -1)
    assert find_images(path.parent) == [path] and upright_size(path) == GREY.shape
    torch.testing.assert_close(read_image(path).float(), expected, atol=tolerance, rtol=0)
    assert abs(np.asarray(read_small(path, 40), float)[..., 0] - GREY).max() <= tolerance


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize(
    ("suffix", "options"),
    [("tif", {}), ("tiff", {"compression": "tiff_lzw"}), ("jpg", {}), ("mpo", {}), ("png", {}), ("webp", {})],
)
def test_a_photo_is_turned_once(tmp_path, suffix, options, mode, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    stored = Image.fromarray(GREY).convert(mode).transpose(Image.Transpose[STORED[orientation]])
    stored.save(tmp_path / f"a.{suffix}", exif=exif, **options)
    assert_is_the_ramp(tmp_path / f"a.{suffix}", 12)


@pytest.mark.parametrize(
    "levels",
    [
        GREY.astype(np.float32) / 255,
        GREY.astype(np.float32),
        GREY.astype(np.float32) * 16,
        GREY.astype(np.uint16) * 16,
        GREY.astype(np.uint16) * 4,
        (GREY.astype(np.uint16) * 257).astype(">u2"),
        GREY.astype(np.int32),
        GREY.astype(np.int32) * 2**22,
        GREY.astype(np.int16) * 10 - 1000,
        np.dstack([GREY.astype(np.uint16) * 16] * 3),
    ],
    ids=lambda levels: f"{levels.dtype} to {levels.max():.0f} in {levels.ndim}",
)
def test_deep_tiffs_keep_their_tones(tmp_path, levels):
    tifffile.imwrite(tmp_path / "a.tif", levels)
    assert_is_the_ramp(tmp_path / "a.tif", 15)


def test_jpeg_2000(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "a.jp2")
    assert_is_the_ramp(tmp_path / "a.jp2", 0)


@pytest.mark.parametrize("name", ["IMG_1.HEIC", "renamed.jpg"])
def test_heic(tmp_path, name):
    """The fixture is the ramp, stored on its side."""
    (tmp_path / name).write_bytes((FIXTURES / "ramp.heic").read_bytes())
    try:
        assert_is_the_ramp(tmp_path / name, 6)
    except InputError as error:
        if "libheif to be installed" not in str(error):
            raise
        unavailable("needs libheif")


def test_a_cut_heic_is_named(tmp_path):
    (tmp_path / "a.heic").write_bytes((FIXTURES / "ramp.heic").read_bytes()[:300])
    with pytest.raises(InputError, match=r"a\.heic"):
        read_image(tmp_path / "a.heic")


def test_pillow_is_left_as_it_was():
    script = """if True:
        import contextlib, sys, warnings
        from PIL import Image, ImageFile
        Image.init()
        def state():
            filters = [entry for entry in warnings.filters if entry[2].__module__.startswith("PIL")]
            return Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, list(Image.ID), filters
        before = state()
        import dpm_torch
        with contextlib.suppress(dpm_torch.InputError):
            dpm_torch.read_image(sys.argv[1])
        sys.exit(state() != before)
    """
    assert (
        subprocess.run([sys.executable, "-c", script, FIXTURES / "ramp.heic"], cwd=FIXTURES.parents[1]).returncode == 0
    )
