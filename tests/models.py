"""Small random models and images."""

import torch

from dpm_torch import DPM, ShapeModel
from dpm_torch.features.extractors import HOG
from dpm_torch.features.layouts import SlidingLayout
from dpm_torch.grouping.groups import Grouping
from dpm_torch.models.component import Component
from dpm_torch.models.masked import MaskedFilters, cell_filters
from dpm_torch.models.shape import Rescoring
from dpm_torch.models.silhouettes import ShapePrior
from dpm_torch.training.prototypes import learn_prototypes


def random_image(height=72, width=90):
    blocks = torch.rand(1, 3, height // 5 + 1, width // 5 + 1)
    smooth = torch.nn.functional.interpolate(blocks, (height, width), mode="bilinear")[0]
    return (smooth * 220 + torch.rand(3, height, width) * 35).byte()


def random_component(size=(3, 4), parts=2, part_size=(3, 2), **settings):
    room = torch.tensor(size) * 2 - torch.tensor(part_size) + 1
    return Component(
        torch.randn(*size, 32) * 0.1,
        torch.randn(parts, *part_size, 32) * 0.1,
        torch.rand(parts, 4) * 0.04 - torch.tensor([0, 0.02, 0, 0.02]),
        torch.randn(2) * 0.1,
        (torch.rand(parts, 2) * room).long(),
        **settings,
    )


def random_dpm(radius=4, **settings):
    """Three classes that differ in all that a class may: root sizes, parts, padding and twins."""
    components = [
        random_component((3, 4), label=0, padding=(3, 2), mirrored=True),
        random_component((4, 2), label=0, padding=(3, 2)),
        random_component((2, 2), parts=0, label=1, padding=(1, 0), mirrored=True),
        random_component((3, 3), parts=3, part_size=(2, 2), label=2),
    ]
    return DPM(["a", "b", "c"], components, HOG(), SlidingLayout(2), radius=radius, **settings)


def random_shape_model():
    components = [
        random_component((3, 4), label=0, padding=(1, 1), mirrored=True),
        random_component((4, 2), label=0, padding=(1, 1)),
        random_component((3, 3), label=1),
    ]
    priors = [ShapePrior(torch.rand(96, 96), torch.rand(2, 12, 12)) for _ in components]
    model = ShapeModel(
        DPM(["a", "b"], components, HOG(), SlidingLayout(2)), priors, Grouping(groups=4), Rescoring(0.3, 0.5, 0.7)
    )
    filters = []
    for cells in map(cell_filters, components):
        prototypes = learn_prototypes(torch.rand(9, len(cells)) < 0.6, cells, (2, 2), "norm", 1, torch.Generator())
        weights = torch.rand(int(prototypes.sum()) * 32 + 10) * 0.02
        filters.append(MaskedFilters(prototypes, cells, weights, channels=32, kernel="norm", beta=1.0))
    model.set_filters(filters)
    return model
