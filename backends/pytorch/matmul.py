"""The numerical contract, from torch's own operations.

`F.linear` does not keep it: torch lets cuBLAS add split-K partial sums in 16 bits, may round before the
bias, and follows autocast and the TF32 setting. So the sums come from products.py, and are finished here.
"""

import functools
import math
from typing import Any, NamedTuple

import torch

from gemmcore import (
    Access,
    Bound,
    Dim,
    GemmSpec,
    Kernel,
    Launch,
    Problem,
    Quantized,
    Support,
    Target,
    Verified,
)
from gemmcore.backends.pytorch import products, quantized
from gemmcore.formats import FLOATS, each_tensor, packings, plain, registered
from gemmcore.plugin import (
    LAYOUTS,
    SCALE_KINDS,
    arch_matches,
    contiguous_copy,
    multiplied_a,
    valid_rows,
    wait_on_host,
)

# The most elements in one step's temporaries: a CPU wants them in its cache, a GPU wants few launches.
CPU_STEP = 2**21
GPU_STEP = 2**26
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


def build(problem: Problem, target: Target) -> Launch:
    step, splits = CPU_STEP if target.vendor == "cpu" else GPU_STEP, problem.split_k or 1
    narrow = quantized.narrow_dtype(problem)
    cublas_widens = narrow and problem.k and arch_matches("sm_80+", target.arch)

    def method(out: torch.Tensor) -> Method:
        is_narrow = cublas_widens and out.is_cuda and not torch.backends.cuda.matmul.allow_fp16_accumulation
        product: Any = products.fp32_product if is_narrow else products.widened_product
        if quantized.sums_integers(problem):
            product = products.int8_product
        if splits > 1:
            product = functools.partial(products.in_slices, product, max(1, math.ceil(problem.k / splits)))
        copies = not is_narrow or problem.is_quantized or bool(problem.fused_a or problem.fused_b)
        return Method(product, narrow if is_narrow else torch.float32, step, copies, problem.batch_invariant)

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        if spec.ready:
            wait_on_host(spec.ready)
        a = spec.a
        if problem.quantize_a:
            a = multiplied_a(_values(a), problem, spec.a_scale)
        bias = None if spec.bias is None else spec.bias.expand(out.shape)
        _multiply(method(out), a, spec.b, bias, spec.epilogue, out)

    return launch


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
        return _finish(method, a, quantized.decoded(_values(b), method.dtype), bias, epilogue, out)
    dim = max(dims, key=lambda dim: (out.shape[dim] > 1, dim < -2, out.shape[dim]))
    middle = (out.shape[dim] + 1) // 2
    for half in (slice(middle), slice(middle, None)):
        own_a, own_b = a if dim == -1 else _cut(a, dim, half), b if dim == -2 else _cut(b, min(dim, -2), half)
        _multiply(method, own_a, own_b, *(_cut(each, dim, half) for each in (bias, epilogue, out)))


def _row_by_row(
    method: Method, a: Any, b: Any, bias: torch.Tensor | None, epilogue: Bound | None, out: torch.Tensor
) -> None:
    """On copies: torch chooses its order of a sum, and its way to an exponential, by the layouts too."""
    weights = quantized.decoded(_values(b), method.dtype)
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
    total = quantized.product(method.product, quantized.decoded(_values(a), method.dtype), b)
    if out.is_floating_point():
        total = total.float()
    if epilogue:
        out.copy_(epilogue.applied(total if bias is None else total + bias))
    elif bias is None:
        out.copy_(total)
    else:
        torch.add(total, bias, out=out)  # adds in the sum's type, then rounds once


def _values(operand: Any) -> Any:
    return operand.evaluated() if isinstance(operand, Bound) else plain(operand)


def _cut(matrix: Any, dim: int, part: slice) -> Any:
    if matrix is None or (isinstance(matrix, Bound) and not matrix.tensors):
        return matrix
    return matrix[(*[slice(None)] * (len(matrix.shape) + dim), part)]


def kernel() -> Kernel:
    """It takes every format and packing that is registered now, the plugins' among them."""
    scalings = tuple(f"{name}:*" for name, each in registered().items() if any(each.scalings))
    return Kernel(
        "torch.matmul",
        Support(
            archs=("*",),
            formats=valid_rows(),
            m=Dim(min=0),
            n=Dim(min=0),
            k=Dim(min=0),
            batch_dims=None,
            a=Access.any(),
            b=Access(layouts=(*LAYOUTS, *sorted({each.name for each in packings()})), alignment=1),
            out=Access.any(),
            bias=Access.any(),
            bias_formats=FLOATS,
            fp16_sums=True,
            split_k=Dim(),
            a_scales=scalings,
            b_scales=scalings,
            quantizes=FLOATS,
            a_scale_kinds=SCALE_KINDS,
            epilogues=True,
            fused_operands=True,
            ready=True,
            batch_invariant=True,
        ),
        build,
        priority=-100,
        summary="Every valid spec on any device, through torch's GEMMs with fp32 results.",
        verified=(Verified("cpu", "hardware", "x86-64"), Verified("sm_90", "hardware", "H100")),
    )
