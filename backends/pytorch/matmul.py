"""The numerical contract, from torch's own products.

`F.linear` does not keep it: torch lets cuBLAS add split-K partial sums in 16 bits, may round before the
bias, and follows autocast and the TF32 setting. So every product here is asked for in fp32 or wider, with
`out=` (which autocast leaves alone), and no global setting is ever changed.
"""

import functools
import math
from collections.abc import Callable

import torch

from gemmcore import Access, Dim, GemmSpec, Kernel, Launch, Problem, Support, Target, Verified
from gemmcore._formats import FLOATS, VALID_FORMATS
from gemmcore._support import arch_matches

Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

# The most elements in one step's temporaries: a CPU wants them in its cache, a GPU wants few launches.
CPU_STEP = 2**21
GPU_STEP = 2**26

# 1024 products of at most 128 × 128 sum to at most 2^24, which fp32 holds exactly.
INT8_EXACT_K = 1024


def build(problem: Problem, target: Target) -> Launch:
    step = CPU_STEP if target.vendor == "cpu" else GPU_STEP
    cublas_widens = problem.a.format in ("fp16", "bf16") and problem.k and arch_matches("sm_80+", target.arch)

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        product: Product = _int8_product if problem.a.format == "int8" else _widened_product
        if cublas_widens and out.is_cuda and not torch.backends.cuda.matmul.allow_fp16_accumulation:
            product = _product
        bias = None if spec.bias is None else spec.bias.expand(out.shape)
        _multiply(product, step, problem.split_k or 1, spec.a, spec.b, bias, out)

    return launch


def _multiply(
    product: Product,
    step: int,
    splits: int,
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    widens = product is not _product
    temporaries = out.numel() + (a.numel() + b.numel() if widens else 0)
    if temporaries > step and out.numel() > 1:
        dim = max(range(-out.dim(), 0), key=lambda dim: (out.shape[dim] > 1, dim < -2, out.shape[dim]))
        a_parts = (a, a) if dim == -1 else a.chunk(2, dim)
        b_parts = (b, b) if dim == -2 else b.chunk(2, min(dim, -2))
        bias_parts = (None, None) if bias is None else bias.chunk(2, dim)
        for parts in zip(a_parts, b_parts, bias_parts, out.chunk(2, dim), strict=True):
            _multiply(product, step, splits, *parts)
        return
    total = (
        product(a, b) if splits == 1 else _in_slices(product, max(1, math.ceil(a.shape[-1] / splits)), a, b)
    )
    if out.is_floating_point():
        total = total.float()
    if bias is None:
        out.copy_(total)
    else:
        torch.add(total, bias, out=out)  # adds in the sum's type, then rounds once


def _product(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    (*batch, m, k), n = a.shape, b.shape[-2]
    total = a.new_empty((*batch, m, n), dtype=dtype)
    wider = () if dtype == a.dtype else (dtype,)
    if batch:
        count = math.prod(batch)
        torch.bmm(a.reshape(count, m, k), b.reshape(count, n, k).mT, *wider, out=total.view(count, m, n))
    else:
        torch.mm(a, b.mT, *wider, out=total)
    return total


def _widened_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    library = torch.backends.cuda if a.is_cuda else torch.backends.mkldnn
    fp32_is_rounded = a.device.type != "mps" and library.matmul.fp32_precision not in ("none", "ieee")
    dtype = torch.float64 if fp32_is_rounded else torch.float32
    return _product(a.to(dtype), b.to(dtype), dtype)


def _int8_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`torch._int_mm` refuses many sizes and devices; exact slices in floating point refuse none."""
    return _in_slices(lambda *pair: _widened_product(*pair).int(), INT8_EXACT_K, a, b)


def _in_slices(product: Product, length: int, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The products of slices of K, added in order."""
    return functools.reduce(torch.Tensor.add_, map(product, a.split(length, -1), b.split(length, -1)))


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
        b=Access.any(),
        out=Access.any(),
        bias=Access.any(),
        bias_formats=FLOATS,
        fp16_sums=True,
        split_k=Dim(),
    ),
    build,
    priority=-100,
    summary="Every valid spec on any device, through torch's products with fp32 results.",
    verified=(Verified("cpu", "hardware", "x86-64"), Verified("sm_90", "hardware", "H100")),
)
