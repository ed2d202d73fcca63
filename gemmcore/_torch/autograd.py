"""Gradients. Kernels write through pointers, which autograd cannot see, so it is told here."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from gemmcore._dispatch.routes import execute
from gemmcore._spec.prepared import unwrap
from gemmcore._spec.spec import GemmSpec
from gemmcore._weights.flat import flattened, restored
from gemmcore._weights.quantize import dequantize, quantize_activations
from gemmcore.formats._quantized import Quantized
from gemmcore.plugin._groups import group_tiles

STEP_ELEMENTS = 2**26  # the most fp32 products of tiles that are held at once

Gradients = tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]


def remember(ctx: Any, spec: GemmSpec) -> None:
    """What `gradients` needs, for a spec with no functions."""
    (a, a_kind), (b, b_kind) = flattened(spec.a), flattened(unwrap(spec.b))
    is_static = isinstance(spec.a_scale, torch.Tensor)
    ctx.save_for_backward(*a, *b, spec.offsets, spec.a_scale if is_static else None)
    ctx.kinds, ctx.b_start = (a_kind, b_kind), len(a)
    ctx.quantize_a, ctx.rounding, ctx.a_scale = (
        spec.quantize_a,
        spec.rounding,
        None if is_static else spec.a_scale,
    )
    ctx.bias_shape = None if spec.bias is None else spec.bias.shape


def gradients(ctx: Any, grad: torch.Tensor, needed: Sequence[bool]) -> Gradients:
    """The gradients of a, b and the bias. Autograd sums each over broadcast dimensions, and casts it."""
    (*saved, offsets, static), (needs_a, needs_b, needs_bias) = ctx.saved_tensors, needed
    a, b = map(restored, (saved[: ctx.b_start], saved[ctx.b_start :]), ctx.kinds)
    if ctx.quantize_a and needs_b:
        a = quantize_activations(a, ctx.quantize_a, ctx.rounding, ctx.a_scale if static is None else static)
    a, b = (dequantize(each) if isinstance(each, Quantized) else each for each in (a, b))
    dtype = torch.promote_types(grad.dtype, a.dtype)
    if offsets is not None:
        return _of_groups(a.to(dtype), b, grad.to(dtype), offsets, needed)
    rows, grad_rows = (a.unsqueeze(0), grad.unsqueeze(-2)) if a.dim() == 1 else (a, grad)
    grad_rows = grad_rows.to(dtype)
    grad_a = grad_rows @ b.to(dtype) if needs_a else None
    if b.dim() == 2:  # one product over all rows, rather than one weight-sized product per batch
        rows, grad_rows = rows.flatten(0, -2), grad_rows.flatten(0, -2)
    grad_b = grad_rows.mT @ rows.to(dtype) if needs_b else None
    return grad_a, grad_b, grad.float().sum_to_size(ctx.bias_shape) if needs_bias else None


def _of_groups(
    a: torch.Tensor, b: torch.Tensor, grad: torch.Tensor, offsets: torch.Tensor, needed: Sequence[bool]
) -> Gradients:
    """Through operators, which a compiler can follow, and which never wait for the host."""
    (needs_a, needs_b, needs_bias), operators = needed, torch.ops.gemmcore
    grad_a = grad_b = grad_bias = None
    if needs_a:
        operands = *flattened(grad), *flattened(b.to(grad.dtype).mT), None, *flattened(None)
        grad_a = operators.gemm(*operands, *[None] * 6, False, offsets=offsets)  # with no options
    if needs_b:
        grad_b = operators.grouped_outer_sums(grad, a, offsets)
    if needs_bias:
        wide = grad.float()
        grad_bias = operators.grouped_outer_sums(wide, wide.new_ones((grad.shape[0], 1)), offsets).squeeze(-1)
    return grad_a, grad_b, grad_bias


def grouped_outer_sums(left: torch.Tensor, right: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """`left[rows].T @ right[rows]` for each group's rows: a batched GEMM over tiles, then sums in order."""
    sums = left.new_zeros((len(offsets), left.shape[1], right.shape[1]))
    if not (sums.numel() and len(left)):
        return sums
    groups, rows = group_tiles(offsets, len(left))
    left, right = (F.pad(each.detach(), (0, 0, 0, 1))[rows].mT for each in (left, right))  # zeros for padding
    bounds = torch.searchsorted(groups, torch.arange(len(offsets) + 1, device=groups.device))
    step = max(1, STEP_ELEMENTS // (len(groups) * right.shape[1]))
    for some, into in zip(left.split(step, 1), sums.split(step, 1), strict=True):
        products = execute(GemmSpec(some, right, out_dtype=torch.float32))
        into.copy_(torch.segment_reduce(products, "sum", offsets=bounds, unsafe=True))
    return sums


class Recorded(torch.autograd.Function):
    """For eager calls, to which the operator would add tens of microseconds."""

    @staticmethod
    def forward(ctx: Any, spec: GemmSpec, *a_b_and_bias: object) -> torch.Tensor:
        remember(ctx, spec)
        return execute(spec)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *gradients(ctx, grad, ctx.needs_input_grad[1:])
