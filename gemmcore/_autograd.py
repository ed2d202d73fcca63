"""Gradients. Kernels write through pointers, which autograd cannot see, so it is told here."""

import sys
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from gemmcore._dispatch import execute, route_for
from gemmcore._elementwise import Bound
from gemmcore._errors import SpecError
from gemmcore._geometry import named_tensors
from gemmcore._prepared import unwrap
from gemmcore._quantize import dequantize, quantize
from gemmcore._quantized import Matrix, Quantized, stored
from gemmcore._ready import as_ready, wait_on_host
from gemmcore._spec import GemmSpec


def is_tracked(*operands: object) -> bool:
    """Whether autograd or torch.compile may be watching a call. Malformed operands are reported later."""
    if is_dynamo_compiling():
        return True
    if torch.is_grad_enabled():
        for operand in operands:
            if getattr(operand, "requires_grad", False):
                return True
    return forward_ad._current_level >= 0


def execute_tracked(spec: GemmSpec) -> torch.Tensor:
    # After a graph break this frame is not being compiled, yet the next one would be.
    return _untraced(spec) if is_dynamo_compiling() or "torch._dynamo" in sys.modules else _record(spec)


def _record(spec: GemmSpec) -> torch.Tensor:
    route_for(spec)
    tensors = named_tensors(spec)
    for name, tensor in tensors.items():
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise SpecError(f"{name} has a forward-mode tangent; gemmcore has only reverse-mode gradients")
        if spec.out is not None and tensor.requires_grad and torch.is_grad_enabled():
            raise SpecError(
                f"{name} requires grad, which out= cannot record; drop out= or use torch.no_grad()"
            )
    if spec.quantize_a and spec.a.requires_grad and torch.is_grad_enabled():
        raise SpecError("a requires grad, but quantize_a has no gradient; use torch.no_grad(), or detach a")
    if spec.out is not None:
        return execute(spec)
    if any(isinstance(each, Bound) for each in (spec.a, spec.b, spec.epilogue)):
        tracked = torch.is_grad_enabled() and any(each.requires_grad for each in tensors.values())
        return _unfused(spec) if tracked else execute(spec)
    result: torch.Tensor = _Gemm.apply(spec, spec.a, unwrap(spec.b), spec.bias)
    return result


def _unfused(spec: GemmSpec) -> torch.Tensor:
    """The same numbers from steps that autograd knows, since it would have to keep their results anyway."""
    if spec.ready is not None:
        wait_on_host(as_ready(spec.ready))
    a, b = (each._evaluated() if isinstance(each, Bound) else each for each in (spec.a, spec.b))
    plain = spec.replace(a=a, b=b, epilogue=None, ready=None)
    if spec.epilogue is None:
        return _record(plain)
    return spec.epilogue._applied(_record(plain.replace(out_dtype=torch.float32, kernel=None))).to(
        route_for(spec).dtype
    )


# torch.compile breaks its graph here and runs the call as it is. Unlike torch.compiler.disable, this
# spelling does not import the compiler until it is called.
_untraced = _disable_dynamo(_record)


class _Gemm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: GemmSpec, a: Matrix, b: Matrix, bias: torch.Tensor | None) -> torch.Tensor:
        if spec.quantize_a and ctx.needs_input_grad[2]:
            a = quantize(spec.a, spec.quantize_a, rounding=spec.rounding)
        ctx.save_for_backward(stored(a), stored(b))
        ctx.quantized = [each if isinstance(each, Quantized) else None for each in (a, b)]
        ctx.bias_shape = None if bias is None else bias.shape
        return execute(spec)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """Autograd itself sums each gradient over broadcast dimensions and casts it to its operand's type."""
        pairs = zip(ctx.saved_tensors, ctx.quantized, strict=True)
        a, b = (tensor if matrix is None else dequantize(matrix) for tensor, matrix in pairs)
        _, needs_a, needs_b, needs_bias = ctx.needs_input_grad
        dtype = torch.promote_types(grad.dtype, a.dtype)
        rows, grad_rows = (a.unsqueeze(0), grad.unsqueeze(-2)) if a.dim() == 1 else (a, grad)
        grad_rows = grad_rows.to(dtype)
        grad_a = grad_rows @ b.to(dtype) if needs_a else None
        if b.dim() == 2:  # one product over all rows, rather than one weight-sized product per batch
            rows, grad_rows = rows.flatten(0, -2), grad_rows.flatten(0, -2)
        grad_b = grad_rows.mT @ rows.to(dtype) if needs_b else None
        return None, grad_a, grad_b, grad.float().sum_to_size(ctx.bias_shape) if needs_bias else None
