"""Running the commands in this process."""

import contextlib
import io
import json
import sys

import pytest


def run(command, folder, *arguments):
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as printed:
        patch.chdir(folder)
        patch.setenv("DPM_CACHE", str(folder / "cache"))
        patch.setattr(sys, "argv", [f"{command.__name__.split('.')[-1]}.py", *map(str, arguments)])
        command.main()
    return printed.getvalue()


def read_metrics(folder):
    return json.loads((folder / "metrics.json").read_text())
