"""Calls that autograd, torch.compile, a tracer or a dispatch mode may be watching."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C import _is_tracing, _len_torch_dispatch_stack, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils import _python_dispatch

from gemmcore._base.errors import SpecError
from gemmcore._base.tracers import is_intercepted, uncompiled
from gemmcore._dispatch.routes import check_spec, execute, route_for
from gemmcore._functions.elementwise import Bound
from gemmcore._spec.operands import named_operands, named_tensors, routing
from gemmcore._spec.prepared import unwrap
from gemmcore._spec.ready import as_ready, wait_on_host
from gemmcore._spec.result import result_dtype
from gemmcore._spec.spec import GemmSpec, MoeSpec
from gemmcore._torch import operators
from gemmcore._torch.autograd import Recorded
from gemmcore._weights.flat import flattened
from gemmcore.formats._plain import PLAIN
from gemmcore.formats._quantized import Quantized
from gemmcore.plugin._groups import group_ends
from gemmcore.plugin._moe import layer_sums


def is_tracked(a: object, b: Any, bias: object, out: object, epilogue: object) -> bool:
    """A quick look, which may say yes in vain. Malformed operands are reported later."""
    if is_dynamo_compiling() or torch.compiler._is_compiling_flag:  # `is_compiling`, in half the time
        return True
    if _len_torch_dispatch_stack() or _is_tracing() or _python_dispatch._is_in_torch_dispatch_mode:
        return True
    if is_grad_enabled():
        for operand in (a, unwrap(b), bias, out, epilogue):
            if operand is not None and getattr(operand, "requires_grad", False) is True:
                return True
    return forward_ad._current_level >= 0


def is_layer_tracked(spec: MoeSpec) -> bool:
    """The same for all of a MoE layer's tensors."""
    return is_tracked(spec.a, spec.b, spec.bias, spec.out, spec.expert_weights) or (
        is_grad_enabled() and is_tracked(None, spec.down, spec.down_bias, None, None)
    )


def execute_tracked(spec: GemmSpec) -> torch.Tensor:
    is_seen = not is_dynamo_compiling() and is_intercepted()
    if (is_seen or is_compiling()) and _fits_a_graph(spec):
        return _in_a_graph(spec)
    if is_seen:  # and there is no graph to break
        check_spec(spec)
        raise SpecError(
            "the operator gemmcore::gemm takes no ready=, so a tracer or a dispatch mode cannot see this call"
        )
    # After a graph break this frame is not being compiled, yet the next one would be.
    return _untraced(spec)


def _fits_a_graph(spec: GemmSpec) -> bool:
    """A compiler may copy an input before its rows have come. A malformed spec needs the eager checks."""
    tensors = [each for operand in named_operands(spec).values() for each in flattened(operand)[0]]
    tensors += routing(spec).values()
    if spec.ready is not None or not all(isinstance(each, torch.Tensor) for each in tensors):
        return False
    if spec._is_moe:
        return isinstance(spec.a, torch.Tensor) and isinstance(spec.epilogue, Bound)
    return isinstance(spec.a, Quantized) or getattr(spec.a, "dtype", None) in PLAIN


def _in_a_graph(spec: GemmSpec) -> torch.Tensor:
    unfuses, out = _records_gradients(spec) and spec._has_functions, spec.out
    own = spec.replace(out=None, out_dtype=result_dtype(spec))
    result = _unfused(own, operators.gemm) if unfuses else operators.gemm(own)
    if out is None:
        return result
    if out.shape != result.shape or spec.out_dtype not in (None, out.dtype):
        return _untraced(spec)  # which raises
    return out.copy_(result)


def _eagerly(spec: GemmSpec) -> torch.Tensor:
    route_for(spec)
    for name, tensor in named_tensors(spec).items():
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise SpecError(f"{name} has a forward-mode tangent; gemmcore has only reverse-mode gradients")
    if not _records_gradients(spec):
        return execute(spec)
    if spec._has_functions:
        return _unfused(spec, _eagerly)
    return Recorded.apply(spec, spec.a, unwrap(spec.b), spec.bias)  # type: ignore[no-any-return]


# torch.compile breaks its graph here and runs the call as it is.
_untraced = uncompiled(_eagerly)


def _records_gradients(spec: GemmSpec) -> bool:
    """Raises rather than drop one."""
    if not torch.is_grad_enabled():
        return False
    names = [name for name, tensor in named_tensors(spec).items() if tensor.requires_grad]
    if names and spec.out is not None:
        raise SpecError(
            f"{names[0]} requires grad, which out= cannot record; drop out= or use torch.no_grad()"
        )
    if spec.quantize_a and getattr(spec.a, "requires_grad", False):
        raise SpecError("a requires grad, but quantize_a has no gradient; use torch.no_grad(), or detach a")
    if spec._is_moe and spec.quantize_a and ("b" in names or "bias" in names):
        raise SpecError(
            "gate_up or its bias requires grad, but quantize_a has no gradient; use torch.no_grad()"
        )
    return len(names) > 0


def _unfused(spec: GemmSpec, multiply: Callable[[GemmSpec], torch.Tensor]) -> torch.Tensor:
    """The same numbers from steps that autograd knows, since it would have to keep their results anyway."""
    if isinstance(spec, MoeSpec):
        each = functools.partial(_unfused, multiply=multiply)
        return layer_sums(spec.replace(kernel=None), each).to(spec.a.dtype)
    if spec.ready is not None:
        wait_on_host(as_ready(spec.ready))
    a, b = (each.evaluated() if isinstance(each, Bound) else each for each in (spec.a, spec.b))
    plain = spec.replace(a=a, b=b, epilogue=None, ready=None)
    if spec.epilogue is None:
        return multiply(plain)
    sums = multiply(plain.replace(out_dtype=torch.float32, kernel=None))
    result = spec.epilogue.applied(sums).to(result_dtype(spec))
    if spec.offsets is None:
        return result
    rows = torch.arange(sums.shape[0], device=sums.device).unsqueeze(1)
    return result.masked_fill(rows >= group_ends(spec.offsets, sums.shape[0])[-1], 0)
