"""Features from a pretrained network. One pass gives a photo's tokens, and every level is resampled from those."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dpm_torch.cache import Cache, Entry, digest
from dpm_torch.errors import InputError, require
from dpm_torch.features.extractors import Extractor
from dpm_torch.features.layouts import Grid
from dpm_torch.ops.cropping import Region
from dpm_torch.ops.histograms import resized_pixels
from dpm_torch.ops.resampling import interpolation
from dpm_torch.ops.tuning import fastest_dtype

MOST_TOKENS = 4096

_TEMPERATURE = 0.1
_RIDGE = 1.0  # times the mean variance
_RECENT = 80  # photos whose tokens stay in memory, for the steps that share a batch
_FORMAT = 1  # raise it whenever the same photo would give other tokens


class _Network(NamedTuple):
    weights: str  # timm's name. A model file can only choose among these.
    options: dict[str, Any]
    stride: int
    width: int
    power: float  # that evens out its class maps. A ResNet's peak on an object's most telling piece.


NETWORKS = {
    "resnet": _Network("resnet18.a1_in1k", {}, 16, 768, 0.4),
    "dinov2": _Network("vit_small_patch14_reg4_dinov2.lvd142m", {"dynamic_img_size": True}, 14, 384, 1.0),
}


class Tokens(NamedTuple):
    """What a network makes of a photo."""

    maps: Tensor  # (h, w, D), which tile it
    summary: Tensor  # (n,): the network's own pooled output and the tokens' mean, as linear probes take them


def affinities(tokens: Tensor) -> Tensor:
    """(..., h, w, D) tokens -> (..., h * w, h * w): each row shares a weight of 1 among the tokens that look alike."""
    directions = F.normalize(tokens.flatten(-3, -2), dim=-1)
    return (directions @ directions.mT / _TEMPERATURE).softmax(-1)


def whitened(differences: Tensor, tokens: Tensor) -> Tensor:
    """The (K, D) filters for (K, D) differences of means, against (n, D) background tokens."""
    covariance = tokens.T.cov(correction=0)
    covariance.diagonal().add_(_RIDGE * covariance.diagonal().mean() + 1e-6)
    return torch.linalg.solve(covariance, differences.T).T


@functools.cache
def _network(name: str, device: torch.device) -> nn.Module:
    try:
        import timm  # optional, and slow to import
        from huggingface_hub import try_to_load_from_cache
    except ImportError as error:
        raise InputError(f"features={name} needs timm: pip install 'dpm-torch[pretrained]'") from error
    weights, options, *_ = NETWORKS[name]
    cached = try_to_load_from_cache(f"timm/{weights}", "model.safetensors")
    if isinstance(cached, str):  # asking the hub for news would take most of a minute without a network
        options = options | {"pretrained_cfg_overlay": {"file": cached}}
    try:
        network: Any = timm.create_model(weights, pretrained=True, num_classes=0, **options)
    except Exception as error:  # the hub's client has errors of many kinds
        raise InputError(f"cannot get the weights timm/{weights} from the Hugging Face Hub: {error}") from error
    for module in network.modules() if device.type == "cpu" and fastest_dtype(device) == torch.bfloat16 else ():
        if hasattr(module, "fused_attn"):
            module.fused_attn = False  # in bf16, plain products take half of its time
    return network.eval().requires_grad_(False).to(device, fastest_dtype(device), memory_format=torch.channels_last)


class Backbone(Extractor):
    """The network `name` on a photo resized to about `tokens` tokens, projected to `channels`.

    The last channel marks cells beyond the image, as HOG's does. A token is taken to look the same in a mirror.
    `training.tokens` fits `mean` and `projection`. With a `cache`, tokens are kept on disk.
    """

    mean: Tensor  # (D,)
    projection: Tensor  # (D, channels - 1)

    def __init__(self, name: str, tokens: int, channels: int) -> None:
        width = NETWORKS[name].width
        require(isinstance(tokens, int) and 16 <= tokens <= MOST_TOKENS, f"features.tokens must be 16 to {MOST_TOKENS}")
        require(isinstance(channels, int) and 8 <= channels <= width, f"features.channels must be 8 to {width}")
        super().__init__(torch.eye(channels)[-1].clone(), torch.arange(channels))
        self.name, self.count = name, tokens
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("projection", torch.eye(width, channels - 1))
        self.cache: Cache | None = None
        self._recent: dict[str, Entry] = {}

    def settings(self) -> dict[str, Any]:
        return {"name": self.name, "tokens": self.count, "channels": self.channels}

    @torch.no_grad()
    def tokens(self, image: Tensor, count: int | None = None) -> Tokens:
        """Of a (3, H, W) image, uint8 or float in 0..1."""
        count, (_, height, width) = count or self.count, image.shape
        rows = min(max(round(math.sqrt(count * height / width)), 2), count // 2)
        shape = rows, max(round(count / rows), 2)
        key = digest(_FORMAT, NETWORKS[self.name], shape, fastest_dtype(self.mean.device), image)
        compute = functools.partial(self._run, image, shape)
        entry = self._recent.pop(key, None) or (self.cache.get("tokens", key, compute) if self.cache else compute())
        self._recent = dict([*self._recent.items(), (key, entry)][-_RECENT:])
        return Tokens(*(entry[name].to(self.mean) for name in Tokens._fields))

    def _run(self, image: Tensor, shape: tuple[int, int]) -> Entry:
        device, stride = self.mean.device, NETWORKS[self.name].stride
        network: Any = _network(self.name, device)
        pixels = resized_pixels(image.to(device), (shape[0] * stride, shape[1] * stride)) / 255
        mean, deviation = (pixels.new_tensor(network.pretrained_cfg[own])[:, None, None] for own in ("mean", "std"))
        pixels = ((pixels - mean) / deviation)[None].to(fastest_dtype(device))
        if self.name == "resnet":  # its last two stages, whose roots are less dominated by a few strong responses
            output, stages = network.forward_intermediates(pixels, indices=[3, 4])
            stages = [F.normalize(F.interpolate(own.float(), shape, mode="bilinear").sqrt()) for own in stages]
            maps = torch.cat(stages, 1)[0].permute(1, 2, 0)
        else:
            output = network.forward_features(pixels)
            maps = output[0, -math.prod(shape) :].unflatten(0, shape)
        summary = torch.cat([network.forward_head(output, pre_logits=True)[0], maps.float().mean((0, 1))])
        return {"maps": maps.half().contiguous().cpu(), "summary": summary.half().cpu()}

    def project(self, tokens: Tensor) -> Tensor:
        """(..., D) tokens -> (..., channels) cells of length 1."""
        return F.pad(F.normalize((tokens - self.mean) @ self.projection, dim=-1), (0, 1))

    def forward(self, image: Tensor, grids: Sequence[Grid], compiled: bool = False) -> list[Tensor]:
        return self.in_region(image, (0, 0, image.shape[2], image.shape[1]), grids)

    def in_region(self, image: Tensor, region: Region, grids: Sequence[Grid], compiled: bool = False) -> list[Tensor]:
        """From the whole photo's tokens. A crop's own would differ from any that a search meets."""
        cells, maps = self.project(self.tokens(image).maps), []
        for grid in grids:
            weights = []
            for axis, (start, end) in enumerate([region[1::2], region[::2]]):
                unit = cells.shape[axis] / image.shape[1 + axis]  # tokens a pixel
                step = grid.cell[axis] / grid.sizes[-1][axis] * (end - start) * unit
                weights.append(interpolation(cells.shape[axis], start * unit, step, grid.shape[axis], cells.device))
            maps.append((weights[0] @ (weights[1] @ cells).flatten(1)).view(*grid.shape, self.channels))
        return maps
