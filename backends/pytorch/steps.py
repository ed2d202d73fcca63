"""One GEMM or a batch of them, in steps whose temporaries are bounded."""

import itertools
from typing import Any, NamedTuple

import torch

from gemmcore import (
    Bound,
    Quantized,
)
from gemmcore.backends.pytorch import products, quantized
from gemmcore.formats import each_tensor, plain
from gemmcore.plugin import (
    contiguous_copy,
)

DECODED_STEP = 2**22  # the most weights that are decoded at a time


class Method(NamedTuple):
    product: products.Product
    dtype: Any
    """The type in which the operands are multiplied."""
    step: int
    copies: bool
    """Whether the operands become temporaries too."""
    by_rows: bool
    """For batch invariance: each row makes the same calls to torch, whatever M is."""
    span_sums: int
    """Where scales vary along K, the most sums that one batched GEMM may make for several spans at once."""


def multiply(
    method: Method, a: Any, b: Any, bias: torch.Tensor | None, epilogue: Bound | None, out: torch.Tensor
) -> None:
    """The operands have the batch dimensions of `out`."""
    bias = None if bias is None else bias.expand(*out.shape[:-1], b.shape[-2])
    is_gated = epilogue and epilogue.function.expression.gated
    (_gated if is_gated else _multiply)(method, a, b, bias, epilogue, out)


def _gated(
    method: Method, a: Any, b: Any, bias: torch.Tensor | None, epilogue: Any, out: torch.Tensor
) -> None:
    """N cannot be cut between a gate and its up, so the sums of some whole rows are kept in fp32."""
    if 2 * out.numel() > method.step and out.shape[:-1].numel() > 1:
        dim = max(range(-out.dim(), -1), key=lambda dim: out.shape[dim])
        for half in _halves(out.shape[dim]):
            own_b = b if dim == -2 else _cut(b, dim, half)
            _gated(
                method, _cut(a, dim, half), own_b, *(_cut(each, dim, half) for each in (bias, epilogue, out))
            )
        return
    sums = out.new_empty((*out.shape[:-1], b.shape[-2]), dtype=torch.float32)
    _multiply(method, a, b, bias, None, sums)
    for row in itertools.product(*map(range, out.shape[:-1])) if method.by_rows else ():
        out[row] = epilogue[row].map(contiguous_copy).applied(contiguous_copy(sums[row]))
    if not method.by_rows:
        out.copy_(epilogue.applied(sums))


def _multiply(
    method: Method, a: Any, b: Any, bias: torch.Tensor | None, epilogue: Bound | None, out: torch.Tensor
) -> None:
    """Halves the problem until its temporaries are small enough."""
    dims, weights = list(range(-out.dim(), 0)), b.shape.numel()
    too_many = (
        weights > DECODED_STEP and b.shape[:-1].numel() > 1 and (method.by_rows or isinstance(b, Quantized))
    )
    if too_many or (method.by_rows and out.shape[:-2].numel() > 1):
        dims.remove(-2)
    elif method.by_rows:
        return _row_by_row(method, a, b, bias, epilogue, out)
    elif out.numel() == 1 or out.numel() + method.copies * (a.shape.numel() + weights) <= method.step:
        return _finish(method, a, quantized.decoded(values_of(b), method.dtype), bias, epilogue, out)
    dim = max(dims, key=lambda dim: (out.shape[dim] > 1, dim < -2, out.shape[dim]))
    for half in _halves(out.shape[dim]):
        own_a, own_b = a if dim == -1 else _cut(a, dim, half), b if dim == -2 else _cut(b, min(dim, -2), half)
        _multiply(method, own_a, own_b, *(_cut(each, dim, half) for each in (bias, epilogue, out)))


def _row_by_row(
    method: Method, a: Any, b: Any, bias: torch.Tensor | None, epilogue: Bound | None, out: torch.Tensor
) -> None:
    """On copies: torch chooses its order of a sum, and its way to an exponential, by the layouts too."""
    weights = quantized.decoded(values_of(b), method.dtype)
    for row in range(out.shape[-2]):
        own_a, own_bias, own_epilogue, own_out = (
            _cut(each, -2, slice(row, row + 1)) for each in (a, bias, epilogue, out)
        )
        own_a = (
            own_a.map(contiguous_copy) if isinstance(own_a, Bound) else each_tensor(contiguous_copy, own_a)
        )
        _finish(method, own_a, weights, own_bias, own_epilogue and own_epilogue.map(contiguous_copy), own_out)


def _finish(
    method: Method,
    a: Any,
    b: quantized.Decoded,
    bias: torch.Tensor | None,
    epilogue: Bound | None,
    out: torch.Tensor,
) -> None:
    spans = max(1, method.span_sums // max(1, out.numel()))
    total = quantized.product(method.product, quantized.decoded(values_of(a), method.dtype), b, spans)
    if out.is_floating_point():
        total = total.float()
    if epilogue:
        out.copy_(epilogue.applied(total if bias is None else total + bias))
    elif bias is None:
        out.copy_(total)
    else:
        torch.add(total, bias, out=out)  # adds in the sum's type, then rounds once


def values_of(operand: Any) -> Any:
    return operand.evaluated() if isinstance(operand, Bound) else plain(operand)


def _cut(matrix: Any, dim: int, part: slice) -> Any:
    if matrix is None or (isinstance(matrix, Bound) and not matrix.tensors):
        return matrix
    return matrix[(*[slice(None)] * (len(matrix.shape) + dim), part)]


def _halves(size: int) -> tuple[slice, slice]:
    return slice((size + 1) // 2), slice((size + 1) // 2, None)
