"""The extractors that settings and model files can name."""

from typing import Any

from dpm_torch.errors import require
from dpm_torch.features.backbones import NETWORKS, Backbone
from dpm_torch.features.extractors import HOG, Extractor


def make_extractor(name: str, **settings: Any) -> Extractor:
    """The inverse of `Extractor.settings`."""
    require(name == "hog" or name in NETWORKS, f"the features must be one of hog, {', '.join(NETWORKS)}, not {name}")
    return HOG(**settings) if name == "hog" else Backbone(name, **settings)
