"""The package works away from the checkout, and so does the notebook."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import nbclient
import nbformat
import pytest

CHECKOUT = Path(__file__).parents[1]


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.skipif(os.name != "posix" or not shutil.which("git"), reason="needs git, and POSIX paths")
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_installed_commands(kind, tmp_path):
    source, venv = tmp_path / "source", tmp_path / "venv"
    for name in "dpm_torch", "conf":
        shutil.copytree(CHECKOUT / name, source / name)
    for name in "pyproject.toml", "README.md", "LICENSE", ".gitignore", "train.py":
        shutil.copy(CHECKOUT / name, source)
    # A new environment that borrows this one's dependencies, but not its editable install.
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip, offline = [venv / "bin/python", "-m", "pip"], ["--no-deps", "--no-build-isolation", "--no-index"]
    if kind == "wheel":
        call(*pip, "wheel", *offline, "--wheel-dir", tmp_path, source)
        target = next(tmp_path.glob("*.whl"))
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for step in ["init"], ["add", "."], ["commit", "-m", "test"]:
            call(*git, *step, cwd=source)
        target = f"git+{source.as_uri()}"
    call(*pip, "install", *offline, "--ignore-installed", target)

    away = {"cwd": tmp_path, "env": os.environ | {"DPM_CACHE": str(tmp_path / "cache"), "PYTHONPATH": ""}}
    assert str(venv) in call(venv / "bin/python", "-c", "import dpm_torch; print(dpm_torch.__file__)", **away)
    call(
        venv / "bin/dpm-train",
        "task=scene",
        "ablation=parts_0",
        "dataset.classes=[road,forest]",
        "output_dir=out",
        **away,
    )
    assert json.loads((tmp_path / "out/metrics.json").read_text())["accuracy"] > 0.7
    if kind == "wheel":
        assert "model:" in call(venv / "bin/dpm-predict", "--help", **away)
        assert "scene15" in call(venv / "bin/dpm-evaluate", "--help", **away)
        assert "scene15" in call(venv / "bin/python", source / "train.py", "--help", **away)  # shadows the wheel


@pytest.mark.parametrize("path", sorted(CHECKOUT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebooks_run(path, tmp_path, monkeypatch):
    monkeypatch.setenv("DPM_CACHE", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    notebook = nbclient.execute(nbformat.read(path, as_version=4), cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
