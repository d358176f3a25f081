"""Messages for command lines that Hydra refuses, with the valid choices."""

import difflib
import sys
from pathlib import Path

from hydra import compose, initialize_config_dir
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig


def explain(error: HydraException, conf: Path, program: str) -> str:
    """Name the first argument that is wrong."""
    groups = {path.name: sorted(file.stem for file in path.glob("*.yaml")) for path in conf.iterdir() if path.is_dir()}
    arguments = [own.partition("=") for own in sys.argv[1:] if own[:1] not in "-+~"]
    if unpaired := [key for key, equals, _ in arguments if not equals]:
        return f"settings are written as key=value, and {unpaired[0]} is not. --help lists them."
    for key, _, value in arguments if isinstance(error, MissingConfigException) else ():
        if key in groups and not set(value.split(",")) <= {*groups[key], "null"}:
            return f"there is no {key}={value}. The choices are: {', '.join(groups[key])}"
    chosen = [f"{key}={value.split(',')[0]}" for key, _, value in arguments if key in groups and program != "predict"]
    try:
        with initialize_config_dir(str(conf), version_base="1.3"):
            config = compose(program, chosen)
    except HydraException:
        return str(error).splitlines()[0]
    for key, _, _ in arguments:
        node, names = config, key.split(".")
        for depth, name in enumerate(names if names[0] != "hydra" else ()):
            known = [*map(str, node)] if isinstance(node, DictConfig) else []
            known += ["recipe", "ablation"] * (not depth and program != "predict")
            if name not in known:
                close = difflib.get_close_matches(name, known, 1)
                guess = f" Did you mean {'.'.join([*names[:depth], *close])}?" if close else ""
                return (
                    f"there is no setting {key}.{guess} {'.'.join(names[:depth]) or program} takes: {', '.join(known)}"
                )
            node = node.get(name) if depth < len(names) - 1 else node
    return str(error).splitlines()[0]
