"""Gradients. Kernels write through pointers, which autograd cannot see, so it is told here."""

from collections.abc import Sequence
from typing import Any

import torch

from gemmcore._dispatch.routes import execute
from gemmcore._spec.prepared import unwrap
from gemmcore._spec.spec import GemmSpec
from gemmcore._weights.flat import flattened, restored
from gemmcore._weights.quantize import dequantize, quantize_activations
from gemmcore.formats._quantized import Quantized

Gradients = tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]


def remember(ctx: Any, spec: GemmSpec) -> None:
    """What `gradients` needs, for a spec with no functions."""
    (a, a_kind), (b, b_kind) = flattened(spec.a), flattened(unwrap(spec.b))
    ctx.save_for_backward(*a, *b)
    ctx.kinds, ctx.b_start = (a_kind, b_kind), len(a)
    ctx.quantize_a, ctx.rounding, ctx.a_scale = spec.quantize_a, spec.rounding, spec.a_scale
    ctx.bias_shape = None if spec.bias is None else spec.bias.shape


def gradients(ctx: Any, grad: torch.Tensor, needed: Sequence[bool]) -> Gradients:
    """The gradients of a, b and the bias. Autograd sums each over broadcast dimensions, and casts it."""
    saved, (needs_a, needs_b, needs_bias) = ctx.saved_tensors, needed
    a, b = map(restored, (saved[: ctx.b_start], saved[ctx.b_start :]), ctx.kinds)
    if ctx.quantize_a and needs_b:
        a = quantize_activations(a, ctx.quantize_a, ctx.rounding, ctx.a_scale)
    a, b = (dequantize(each) if isinstance(each, Quantized) else each for each in (a, b))
    dtype = torch.promote_types(grad.dtype, a.dtype)
    rows, grad_rows = (a.unsqueeze(0), grad.unsqueeze(-2)) if a.dim() == 1 else (a, grad)
    grad_rows = grad_rows.to(dtype)
    grad_a = grad_rows @ b.to(dtype) if needs_a else None
    if b.dim() == 2:  # one product over all rows, rather than one weight-sized product per batch
        rows, grad_rows = rows.flatten(0, -2), grad_rows.flatten(0, -2)
    grad_b = grad_rows.mT @ rows.to(dtype) if needs_b else None
    return grad_a, grad_b, grad.float().sum_to_size(ctx.bias_shape) if needs_bias else None


class Recorded(torch.autograd.Function):
    """For eager calls, to which the operator would add tens of microseconds."""

    @staticmethod
    def forward(ctx: Any, spec: GemmSpec, *a_b_and_bias: object) -> torch.Tensor:
        remember(ctx, spec)
        return execute(spec)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *gradients(ctx, grad, ctx.needs_input_grad[1:])
