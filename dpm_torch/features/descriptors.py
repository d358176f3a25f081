"""Descriptors of a whole image, which the scene baselines classify."""

from collections.abc import Collection

import torch
from torch import Tensor

from dpm_torch.features.backbones import Backbone
from dpm_torch.features.extractors import Extractor
from dpm_torch.features.gist import gist
from dpm_torch.features.layouts import FittedLayout
from dpm_torch.features.spatial_pyramid import dense_sift, spatial_pyramid
from dpm_torch.ops.histograms import hog_of_pixels, resized_pixels

DESCRIPTORS = "hog", "gist_grey", "gist", "sp", "probe"
_HOG_LAYOUT = FittedLayout(root_size=9, whole_image=True)


@torch.no_grad()
def describe(image: Tensor, names: Collection[str], vocabulary: Tensor, extractor: Extractor) -> dict[str, Tensor]:
    """The named descriptors of a (3, H, W) image. `gist` is in colour.

    Only `sp` reads the (words, 128) vocabulary, and only `probe` the extractor, which must be pretrained.
    """
    found = {}
    if "hog" in names:
        [([size], cell)] = [plan.roots for plan in _HOG_LAYOUT.plan((image.shape[1], image.shape[2]))]
        found["hog"] = hog_of_pixels(resized_pixels(image, size)[None], cell, keep_border=True).flatten()
    if "gist" in names or "gist_grey" in names:
        found["gist_grey"], found["gist"] = gist(image)
    if "sp" in names:
        found["sp"] = spatial_pyramid(dense_sift(image), vocabulary)
    if "probe" in names and isinstance(extractor, Backbone):
        found["probe"] = extractor.tokens(image).summary
    return {name: found[name] for name in names}
