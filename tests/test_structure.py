"""Imports point one way."""

import re
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "dpm_torch"
LAYERS = "ops", "storage", "metrics", "data", "features", "grouping", "models", "viz", "training", "tasks", "cli"


def test_a_package_imports_only_earlier_ones_and_only_the_last_knows_hydra():
    for number, layer in enumerate(LAYERS):
        source = "".join(path.read_text() for path in (PACKAGE / layer).rglob("*.py"))
        imported = set(re.findall(r"^\s*(?:from|import) (?:dpm_torch\.)?(\w+)", source, re.MULTILINE))
        assert not imported & set(LAYERS[number + 1 :]), layer
        assert bool(imported & {"hydra", "omegaconf"}) == (layer == "cli"), layer
