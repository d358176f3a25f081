"""The tuned path: the same torch code, compiled, with filter responses in bf16 where that is fast."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")

_MOST_CASES = 64  # of a kernel: types, devices, grey or colour, and sizes of 1
_OPTIONS: dict[str, Any] = {"assert_indirect_indexing": False}  # the callers clamp their indices


@dataclass(frozen=True)
class Tuning:
    """How to run the search. Reported scores are fp32 whatever `dtype` is."""

    compiled: bool = False
    dtype: torch.dtype = torch.float32


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bf16 where the hardware multiplies it natively, else fp32: emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


class Kernel(Generic[P, R]):
    """A tensor function with a compiled form, whose sizes are symbolic so that new images cause no recompiling."""

    compiler_works = True

    def __init__(self, function: Callable[P, R]) -> None:
        self.eager = function

    def __getitem__(self, compiled: bool) -> Callable[P, R]:
        return self._run_compiled if compiled and Kernel.compiler_works else self.eager

    @functools.cached_property
    def _compiled(self) -> Callable[..., R]:
        from torch.fx.experimental import _config as shapes  # the compiler's modules take seconds to import

        # With duck shapes, sizes that happen to be equal in the first call would be tied together.
        no_ducks = shapes.patch(use_duck_shape=False)  # type: ignore[attr-defined]
        cases = torch._dynamo.config.patch(recompile_limit=_MOST_CASES)
        return cases(no_ducks(torch.compile(self.eager, dynamic=True, fullgraph=True, options=_OPTIONS)))

    def _run_compiled(self, *args: Any, **kwargs: Any) -> R:
        if any(isinstance(own, Tensor) and 0 in own.shape for own in args):  # the compiler would treat it as a new case
            return self.eager(*args, **kwargs)
        # The compiler would also tell a view from a tensor of its own, and one view's base from another's.
        plain = (own.detach() if isinstance(own, Tensor) and not own.requires_grad else own for own in args)
        try:
            return self._compiled(*plain, **kwargs)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            Kernel.compiler_works = False
            cause = str(error).strip().splitlines()[0]
            warnings.warn(f"torch.compile does not work here, so the slower eager path runs: {cause}", stacklevel=2)
            return self.eager(*args, **kwargs)
