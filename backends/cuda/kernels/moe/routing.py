"""The arguments of csrc_cuda/moe/routing.cuh, and the specs of a layer's two GEMMs."""

from collections.abc import Callable
from typing import Any

import torch

from gemmcore import Problem
from gemmcore.backends.cuda.kernels.epilogue import FORMAT_CODES
from gemmcore.formats import named
from gemmcore.jit import I32, POINTER, Struct

ROUTING = Struct(ids=POINTER, weights=POINTER, id_bytes=I32, weight_format=I32, experts=I32)


def routing_packer(problem: Problem) -> Callable[[Any], bytes]:
    """A function from a `MoeSpec` to a packed `Routing`."""
    assert problem.moe
    weight_format = FORMAT_CODES[named(problem.moe.weights).dtype]
    pack = ROUTING.packer(
        id_bytes=8 if problem.moe.ids == "int64" else 4, weight_format=weight_format, experts=problem.groups
    )
    return lambda spec: pack(ids=spec.expert_ids.data_ptr(), weights=spec.expert_weights.data_ptr())


def down_spec(spec: Any, activated: torch.Tensor) -> Any:
    """From the first GEMM's spec, the second's. A static `a_scale` has a value for each."""
    a_scale = spec.a_scale[1] if isinstance(spec.a_scale, torch.Tensor) else spec.a_scale
    return spec.replace(a=activated, b=spec.down, bias=spec.down_bias, epilogue=None, a_scale=a_scale)
