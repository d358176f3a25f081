import os
from pathlib import Path

import pytest
import torch

SHARED = Path(__file__).parents[2] / "shared"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]

if "PYTEST_XDIST_WORKER" in os.environ:  # each worker, and whatever it starts, has one core
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def _shared(folder):
    if not (SHARED / folder).is_dir():
        unavailable(f"needs {SHARED / folder}")
    return SHARED / folder


@pytest.fixture(scope="session")
def reference():
    """voc-release5's models, and its outputs on five photos."""
    return _shared("reference")


@pytest.fixture(scope="session")
def samples():
    """Small parts of the real data sets."""
    return _shared("data/samples")


@pytest.fixture(scope="session")
def cases():
    """Data sets as other tools lay them out."""
    return _shared("cases")


@pytest.fixture(params=DEVICES)
def device(request):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield torch.device(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
