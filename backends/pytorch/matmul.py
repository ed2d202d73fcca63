"""The numerical contract, from torch's own operations.

`F.linear` does not keep it: torch lets cuBLAS add split-K partial sums in 16 bits, may round before the
bias, and follows autocast and the TF32 setting. So products.py makes the sums, and steps.py finishes them.
"""

import functools
import math
from typing import Any

import torch

from gemmcore import (
    Access,
    Dim,
    GemmSpec,
    Kernel,
    Launch,
    Problem,
    Support,
    Target,
    Verified,
    run,
)
from gemmcore.backends.pytorch import grouped, libraries, products, quantized
from gemmcore.backends.pytorch.steps import Method, multiply, values_of
from gemmcore.formats import FLOATS, packings, registered
from gemmcore.plugin import (
    GATINGS,
    KINDS,
    LAYOUTS,
    SCALE_KINDS,
    by_grouped_gemms,
    grouped_gemms_scratch,
    multiplied_a,
    valid_rows,
    wait_on_host,
)

# The most elements in one step's temporaries: a CPU wants them in its cache, a GPU wants few launches.
CPU_STEP = 2**21
GPU_STEP = 2**26
# Bounds on what a step holds at once, in bytes for each element: codes, indices, fp32 or fp64 values, copies.
STEP_BYTES, QUANTIZING_BYTES, SPAN_SUM_BYTES = 48, 32, 16


def build(problem: Problem, target: Target) -> Launch:
    if problem.moe:
        return by_grouped_gemms(run, problem)
    step, splits = _step(target), problem.split_k or 1
    narrow, span_sums = libraries.narrow_dtype(problem, target), _span_sums(problem, target)

    def method(out: torch.Tensor) -> Method:
        is_narrow = narrow and libraries.gives_fp32_sums(out)
        product: Any = products.fp32_product if is_narrow else products.widened_product
        if quantized.sums_integers(problem):
            product = products.int8_product
        if splits > 1:
            product = functools.partial(products.in_slices, product, max(1, math.ceil(problem.k / splits)))
        copies = not is_narrow or problem.is_quantized or bool(problem.fused_a or problem.fused_b)
        dtype = narrow if is_narrow else torch.float32
        return Method(product, dtype, step, copies, problem.batch_invariant, span_sums)

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        if spec.ready:
            wait_on_host(spec.ready)
        a = spec.a
        if problem.quantize_a:
            a = multiplied_a(values_of(a), problem, spec.a_scale)
        if problem.groups:
            (grouped.by_groups if target.vendor == "cpu" else grouped.by_tiles)(method(out), a, spec, out)
        else:
            multiply(method(out), a, spec.b, spec.bias, spec.epilogue, out)

    return launch


def scratch(problem: Problem, target: Target) -> int:
    """An upper bound. In a MoE layer, a grouped GEMM that another kernel takes has that one's scratch."""
    if problem.moe:
        return grouped_gemms_scratch(problem) + max(scratch(each, target) for each in problem.stages)
    m, n, k, count = problem.m, problem.n, problem.k, math.prod(problem.batch)
    groups = problem.groups if target.vendor != "cpu" else None
    weights, rows = (2 * groups, 3 * m) if groups else (count, count * m)  # tiles have copies, and padding
    total = STEP_BYTES * min(max(_step(target), n + k), weights * n * k + rows * (n + k))
    total += SPAN_SUM_BYTES * min(_span_sums(problem, target), rows * n * quantized.span_count(problem))
    if groups:  # the result, one tile's operands, which may be more than a step, and the indices
        total += 4 * ((m + 1) * n + n * k + -(-m // groups) * (n + k)) + STEP_BYTES * (rows + groups)
    return total + QUANTIZING_BYTES * count * m * k * bool(problem.quantize_a)


def _step(target: Target) -> int:
    return CPU_STEP if target.vendor == "cpu" else GPU_STEP


def _span_sums(problem: Problem, target: Target) -> int:
    return GPU_STEP if target.vendor == "amd" and quantized.span_count(problem) > 1 else 0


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
            gated=GATINGS,
            kinds=KINDS,
        ),
        build,
        priority=-100,
        scratch=scratch,
        summary="Every valid spec on any device, through torch's GEMMs with fp32 results. "
        "It makes a MoE layer of two grouped GEMMs, which go to the best kernels that take them.",
        verified=(Verified("cpu", "hardware", "x86-64"), Verified("sm_90", "hardware", "H100")),
    )
