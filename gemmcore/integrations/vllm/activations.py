"""vLLM's activations of experts, as gemmcore's functions."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from gemmcore._base.errors import SpecError
from gemmcore._functions.elementwise import elementwise, gated

GPT_OSS_LIMIT, GPT_OSS_ALPHA = 7.0, 1.702

_FUNCTIONS: dict[str, Any] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: F.relu(x) ** 2,
}


@functools.cache
def activation_of(name: str, limit: float | None, alpha: float | None, beta: float | None) -> Any:
    """For a value of vLLM's `MoEActivation`, and the layer's `swiglu_*` settings."""
    if name == "swigluoai" and (limit, alpha, beta) in ((None,) * 3, (GPT_OSS_LIMIT, GPT_OSS_ALPHA, 1)):
        return _clamped_swiglu(GPT_OSS_LIMIT, GPT_OSS_ALPHA, 1.0, interleaved=True)
    if name == "swigluoai_uninterleave" and limit is not None:
        return _clamped_swiglu(limit, 1.0 if alpha is None else alpha, beta or 0.0)
    if alpha in (None, 1) and not beta:
        if name == "silu" and limit is not None:
            return _clamped_swiglu(limit, 1.0, 0.0)
        if limit is None and (function := _FUNCTIONS.get(name.removesuffix("_no_mul"))):
            if name.endswith("_no_mul"):
                return elementwise(lambda x: function(x)).bind()
            return gated(lambda gate, up: function(gate) * up)
    raise SpecError(f"gemmcore has no activation {name} with limit={limit}, alpha={alpha} and beta={beta}")


def _clamped_swiglu(limit: float, alpha: float, beta: float, interleaved: bool = False) -> Any:
    def function(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)

    return gated(function, interleaved=interleaved)
