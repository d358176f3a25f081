import json
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import scipy.io
import torch
from models import random_dpm, random_image

import dpm_torch
from dpm_torch import InputError

FIXTURES = Path(__file__).parent / "fixtures"


def pattern():
    """An image that depends on no random generator."""
    channel, y, x = torch.meshgrid(torch.arange(3), torch.arange(100), torch.arange(130), indexing="ij")
    return ((x * x // 23 + y * (x + 40 * channel) // 17 + 90 * (y // 20)) % 256).byte()


def test_a_saved_model_gives_the_same_results(tmp_path):
    model, images = random_dpm(radius=3, thresholds=[0.1, 0.2, 0.3]), [random_image()]
    dpm_torch.save(model, tmp_path / "m.safetensors")
    loaded = dpm_torch.load(tmp_path / "m.safetensors")
    assert loaded.classes == model.classes
    torch.testing.assert_close(loaded(images), model(images), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["detector_v1", "scene_v1", "localizer_v2", "shape_v2", "detector_v4"])
def test_released_formats_still_open_and_give_their_results(name):
    """Never regenerate these fixtures. A new format version adds its own."""
    [found] = dpm_torch.load(FIXTURES / f"{name}.safetensors")([pattern()])
    for key, expected in json.loads((FIXTURES / f"{name}.json").read_text()).items():
        values = found[key][: len(expected)].nan_to_num(-1)
        torch.testing.assert_close(values, torch.tensor(expected), atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", ["m.safetensors", "m.mat"])
@pytest.mark.parametrize("kind", ["empty", "pickle", "foreign", "cut"])
def test_other_files_are_refused_by_name(tmp_path, name, kind):
    path = tmp_path / name
    if kind == "pickle":
        torch.save({"model": torch.zeros(1)}, path)
    elif kind == "foreign" and name == "m.mat":
        scipy.io.savemat(path, {"model": {"type": "M"}})
    elif kind == "foreign":
        safetensors.torch.save_file({"weight": torch.zeros(1)}, path)
    else:
        path.write_bytes((FIXTURES / "detector_v1.safetensors").read_bytes()[: 0 if kind == "empty" else -100])
    with pytest.raises(InputError, match=name):
        dpm_torch.load(path)


@pytest.mark.parametrize("kind", ["zeros", "cells"])
def test_a_mat_file_is_limited_by_what_it_inflates_to(tmp_path, kind):
    if kind == "zeros":
        scipy.io.savemat(tmp_path / "m.mat", {"model": {"type": np.zeros(8_000_000)}}, do_compression=True)
    else:  # an array that claims a billion cells
        scipy.io.savemat(tmp_path / "m.mat", {"model": np.zeros((1, 3), object)})
        content = (tmp_path / "m.mat").read_bytes()
        (tmp_path / "m.mat").write_bytes(content.replace(struct.pack("<II", 1, 3), struct.pack("<II", 1, 10**9), 1))
    assert (tmp_path / "m.mat").stat().st_size < 100_000
    with pytest.raises(InputError, match="inflates to over" if kind == "zeros" else "claims 1,000,000,000 values"):
        dpm_torch.load(tmp_path / "m.mat")


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    safetensors.torch.save_file({}, tmp_path / "m.safetensors", {"dpm_torch": '{"format_version": 99}'})
    with pytest.raises(InputError, match="Upgrade"):
        dpm_torch.load(tmp_path / "m.safetensors")


def test_models_that_cannot_share_a_pyramid_do_not_merge(tmp_path):
    for radius in 3, 4:
        dpm_torch.save(random_dpm(radius), tmp_path / f"{radius}.safetensors")
    with pytest.raises(InputError, match="cannot share"):
        dpm_torch.load(sorted(tmp_path.iterdir()))


def test_a_released_localizer_keeps_its_stages():
    located = dpm_torch.load(FIXTURES / "localizer_v2.safetensors").locate(pattern(), [0, 1])
    expected = json.loads((FIXTURES / "localizer_v2_located.json").read_text())
    torch.testing.assert_close(located.cropped, torch.tensor(expected["cropped"]), atol=2e-3, rtol=0)
    torch.testing.assert_close(located.scores, torch.tensor(expected["scores"]), atol=2e-3, rtol=0)


def test_importing_the_package_loads_no_framework():
    script = "import sys, dpm_torch; print(*{'hydra', 'lightning', 'kornia', 'sklearn', 'skimage'} & set(sys.modules))"
    result = subprocess.run([sys.executable, "-c", script], cwd=FIXTURES.parents[1], capture_output=True, check=True)
    assert result.stdout.strip() == b""
