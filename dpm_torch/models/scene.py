"""The scene classifier of Pandey and Lazebnik, section 3: a DPM fused with classifiers of the whole image."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from dpm_torch.features.descriptors import describe
from dpm_torch.models.dpm import DPM, Found
from dpm_torch.ops.boxes import clip_boxes

FUSED = "dpm", "gist", "sp", "probe"  # the other baselines are only there to compare with


def fuse(scores: Iterable[Tensor]) -> Tensor:
    """The product of the softmaxes of (..., K) scores, rescaled to sum to 1: the softmax of their sum."""
    return torch.stack(list(scores)).sum(0).softmax(-1)


def linear_probe(weight: Tensor, bias: Tensor) -> nn.Linear:
    """From (K, D) weights and (K,) offsets."""
    probe = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    probe.load_state_dict({"weight": weight, "bias": bias}, assign=True)
    return probe.requires_grad_(False)


class SceneClassifier(nn.Module):
    """A one-vs-all `dpm`, and classifiers of the descriptors that `baselines` names: kernel SVMs, or a linear `probe`.

    `vocabulary` holds the spatial pyramid's words. `trained_on` holds the fingerprints of the training photos, so that
    an evaluation can tell them from test photos.
    """

    vocabulary: Tensor
    trained_on: Tensor

    def __init__(self, dpm: DPM, baselines: Mapping[str, nn.Module], vocabulary: Tensor, trained_on: Tensor) -> None:
        super().__init__()
        self.dpm = dpm
        self.baselines = nn.ModuleDict(baselines)
        self.register_buffer("vocabulary", vocabulary)
        self.register_buffer("trained_on", trained_on)

    @property
    def classes(self) -> list[str]:
        return self.dpm.classes

    @property
    def fused(self) -> list[str]:
        """The classifiers behind this model's answer."""
        return [name for name in FUSED if name == "dpm" or name in self.baselines]

    def compile(self, dtype: torch.dtype | None = None) -> None:
        """See `DPM.compile`."""
        self.dpm.compile(dtype)

    def forward(self, images: Sequence[Tensor], threshold: float | None = None) -> list[Found]:
        """Classify (3, H, W) images. Returns a dict for each, with a row for each class, best first.

        `scores` are the fused confidences, which sum to 1; `threshold` drops those not above it. `boxes` and `parts`
        show each class's best placement.
        """
        if len(images) == 0:
            return []
        scores, best = self.score(images, self.fused)
        confidences, labels = fuse(scores.values()).sort(descending=True, stable=True)
        results = []
        for i, image in enumerate(images):
            kept = confidences[i] > (-1 if threshold is None else threshold)
            order = labels[i, kept]
            boxes = clip_boxes(best["boxes"][i, order], torch.tensor(image.shape[1:]))
            results.append(
                {"boxes": boxes, "scores": confidences[i, kept], "labels": order, "parts": best["parts"][i, order]}
            )
        return results

    def score(self, images: Sequence[Tensor], names: Sequence[str] | None = None) -> tuple[dict[str, Tensor], Found]:
        """The (B, K) scores of the DPM and of the named baselines (default: all), and the DPM's best placements."""
        wanted = [name for name in self.baselines if names is None or name in names]
        described = [
            describe(image.to(self.dpm.device), wanted, self.vocabulary, self.dpm.extractor) for image in images
        ]
        best = self.dpm.best_placements(images)
        scores = {name: self.baselines[name](torch.stack([one[name] for one in described])) for name in wanted}
        return {"dpm": best["scores"]} | scores, best
