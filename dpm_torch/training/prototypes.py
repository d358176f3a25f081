"""A class's prototypical cell masks (Monroy and Ommer, section 3.3)."""

import torch
from scipy.cluster import hierarchy
from torch import Tensor

from dpm_torch.models.masked import similarity

_MOST_CLUSTERED = 1500  # masks: Ward's method takes the square of their number


def medoids(masks: Tensor, count: int, kernel: str, beta: float, generator: torch.Generator) -> Tensor:
    """Cut (n, m) bool masks into at most `count` clusters by Ward's method, and take the most typical of each.

    An empty mask would see nothing, so it is left out. Without any other, the whole filter is the one prototype.
    """
    masks = masks[masks.any(1)]
    masks = masks[torch.randperm(len(masks), generator=generator)[:_MOST_CLUSTERED]]
    if len(masks) < 2:
        return masks if len(masks) else masks.new_ones(1, masks.shape[1])
    clusters = hierarchy.fcluster(hierarchy.ward(masks.cpu().numpy()), count, "maxclust")
    chosen = []
    for cluster in sorted(set(clusters)):
        own = masks[torch.from_numpy(clusters == cluster)].float()
        chosen.append(own[similarity(torch.cdist(own, own, p=1), own.sum(1), kernel, beta).mean(0).argmax()])
    return torch.stack(chosen).bool()


def learn_prototypes(
    masks: Tensor, cell_filters: Tensor, counts: tuple[int, int], kernel: str, beta: float, generator: torch.Generator
) -> Tensor:
    """The (nu, M) prototypes of (n, M) masks, with up to `counts` for the root and for each part."""
    if kernel == "dot_product":
        return torch.eye(len(cell_filters), dtype=torch.bool, device=masks.device)
    prototypes = []
    for index in cell_filters.unique().tolist():
        own = medoids(masks[:, cell_filters == index], counts[index > 0], kernel, beta, generator)
        prototypes.append(masks.new_zeros(len(own), len(cell_filters)).masked_scatter(cell_filters == index, own))
    return torch.cat(prototypes)
