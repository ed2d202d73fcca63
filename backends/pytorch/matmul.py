"""The numerical contract, from torch's own operations.

`F.linear` does not keep it: torch lets cuBLAS add split-K partial sums in 16 bits, may round before the
bias, and follows autocast and the TF32 setting. So the sums come from products.py, and are finished here.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from gemmcore import Access, Dim, GemmSpec, Kernel, Launch, Problem, Quantized, Support, Target, Verified
from gemmcore._codec import PIECE, encoded
from gemmcore._elementwise import Bound
from gemmcore._formats import ALL_SCALINGS, FLOATS, VALID_FORMATS
from gemmcore._problem import LAYOUTS, REPACKED
from gemmcore._quantized import plain
from gemmcore._ready import wait_on_host
from gemmcore._support import arch_matches
from gemmcore.backends.pytorch import products, quantized

# The most elements in one step's temporaries: a CPU wants them in its cache, a GPU wants few launches.
CPU_STEP = 2**21
GPU_STEP = 2**26


def build(problem: Problem, target: Target) -> Launch:
    step, splits = CPU_STEP if target.vendor == "cpu" else GPU_STEP, problem.split_k or 1
    narrow = quantized.narrow_dtype(problem)
    cublas_widens = narrow and problem.k and arch_matches("sm_80+", target.arch)

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        is_narrow = cublas_widens and out.is_cuda and not torch.backends.cuda.matmul.allow_fp16_accumulation
        product: Any = products.fp32_product if is_narrow else products.widened_product
        if problem.formats[:2] == ("int8", "int8"):
            product = products.int8_product
        if splits > 1:
            product = functools.partial(products.in_slices, product, max(1, math.ceil(problem.k / splits)))
        if problem.is_quantized:
            product = functools.partial(quantized.product, product, narrow if is_narrow else torch.float32)
        if spec.ready:
            wait_on_host(spec.ready)
        a = spec.a
        if problem.quantize_a:
            a = encoded(_values(a), problem.quantize_a, problem.multiplied_a.scale, problem.rounding)
        bias = None if spec.bias is None else spec.bias.expand(out.shape)
        copies = not is_narrow or problem.is_quantized or bool(problem.fused_a or problem.fused_b)
        _multiply(product, step, copies, a, spec.b, bias, spec.epilogue, out)

    return launch


def _multiply(
    product: Callable[[Any, Any], torch.Tensor],
    step: int,
    copies: bool,
    a: Any,
    b: Any,
    bias: torch.Tensor | None,
    epilogue: Bound | None,
    out: torch.Tensor,
) -> None:
    """Halves the problem until its temporaries are small enough."""
    dims = list(range(-out.dim(), 0))
    if isinstance(b, Quantized) and b.shape.numel() > PIECE and b.shape[:-1].numel() > 1:
        dims.remove(-2)
    elif out.numel() == 1 or out.numel() + copies * (a.shape.numel() + b.shape.numel()) <= step:
        total = product(_values(a), _values(b))
        if out.is_floating_point():
            total = total.float()
        if epilogue:
            out.copy_(epilogue._applied(total if bias is None else total + bias))
        elif bias is None:
            out.copy_(total)
        else:
            torch.add(total, bias, out=out)  # adds in the sum's type, then rounds once
        return
    dim = max(dims, key=lambda dim: (out.shape[dim] > 1, dim < -2, out.shape[dim]))
    a_parts = (a, a) if dim == -1 else _halves(a, dim)
    b_parts = (b, b) if dim == -2 else _halves(b, min(dim, -2))
    bias_parts = (None, None) if bias is None else _halves(bias, dim)
    epilogues = _halves(epilogue, dim) if epilogue and epilogue.tensors else [epilogue] * 2
    for parts in zip(a_parts, b_parts, bias_parts, epilogues, _halves(out, dim), strict=True):
        _multiply(product, step, copies, *parts)


def _values(operand: Any) -> Any:
    return operand._evaluated() if isinstance(operand, Bound) else plain(operand)


def _halves(matrix: Any, dim: int) -> list[Any]:
    before, middle = (slice(None),) * (len(matrix.shape) + dim), (matrix.shape[dim] + 1) // 2
    return [matrix[(*before, half)] for half in (slice(middle), slice(middle, None))]


MATMUL = Kernel(
    "torch.matmul",
    Support(
        archs=("*",),
        formats=VALID_FORMATS,
        m=Dim(min=0),
        n=Dim(min=0),
        k=Dim(min=0),
        batch_dims=None,
        a=Access.any(),
        b=Access(layouts=LAYOUTS + REPACKED, alignment=1),
        out=Access.any(),
        bias=Access.any(),
        bias_formats=FLOATS,
        fp16_sums=True,
        split_k=Dim(),
        a_scales=ALL_SCALINGS,
        b_scales=ALL_SCALINGS,
        quantizes=FLOATS,
        epilogues=True,
        fused_operands=True,
        ready=True,
    ),
    build,
    priority=-100,
    summary="Every valid spec on any device, through torch's products with fp32 results.",
    verified=(Verified("cpu", "hardware", "x86-64"), Verified("sm_90", "hardware", "H100")),
)
