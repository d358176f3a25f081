"""The tuned path gives the eager path's answers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models import random_dpm, random_image

from dpm_torch.ops.tuning import Kernel


@torch.no_grad()
def test_compiled_kernels_agree_with_eager_and_serve_new_sizes(device):
    model = random_dpm().to(device)
    images = [random_image(*size) for size in [(96, 96), (131, 77), (88, 203)]]
    expected = model.best_placements(images)
    model.compile(torch.float32)
    model.best_placements(images[:1])
    if not Kernel.compiler_works and os.environ.get("CI") != "true":
        pytest.skip("needs a C++ compiler")
    with torch.compiler.set_stance("fail_on_recompile"):
        found = model.best_placements(images)
    assert Kernel.compiler_works
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4, equal_nan=True)


@torch.no_grad()
def test_a_bf16_search_reports_fp32_scores(device):
    model, image = random_dpm().to(device), random_image()
    [expected] = model([image], threshold=0.2)
    model.search_dtype = torch.bfloat16
    rough = model.search(model.pack([model.levels(image)]), model.banks()[0]).scores.max()
    [found] = model([image], threshold=0.2)
    assert abs(rough - expected["scores"][expected["labels"] == 0][0]) > 1e-4
    assert found["scores"].dtype == torch.float32
    # Most placements are the same, and so are their scores. In the rest a part took a nearly equal position.
    errors = (found["scores"][:, None] - expected["scores"]).abs().amin(0)
    assert errors.median() < 1e-5 and errors[0] < 0.01


def test_compiling_without_a_compiler_falls_back(tmp_path):
    script = """
import torch
from models import random_dpm, random_image
model, images = random_dpm(), [random_image()]
expected = model.best_placements(images)["scores"]
model.compile(torch.float32)
assert torch.equal(model.best_placements(images)["scores"], expected)
"""
    tests = Path(__file__).parent
    environment = os.environ | {
        "CXX": str(tmp_path / "no-compiler"),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": os.pathsep.join([str(tests), str(tests.parent)]),
    }
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("the slower eager path runs") == 1
