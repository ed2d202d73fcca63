"""Quantised weights at the library's speed: a slice of rows is decoded to 16 bits, and then multiplied.

The decoded values are exact, or rounded as the contract allows for integers in groups. The library applies
any per-channel scale to its fp32 sums.
"""

import math

import torch

from gemmcore import GemmSpec, Launch, Problem, Target
from gemmcore.backends.cuda.kernels import expander
from gemmcore.backends.cuda.kernels.library import cublaslt
from gemmcore.backends.cuda.kernels.scheme import Scheme, gain
from gemmcore.formats import named
from gemmcore.jit import ahead

MAX_SLICE_BYTES = 128 * 2**20
SLICE_ROWS = 256  # a slice is a multiple of these: the library's widest tile
MAX_K = MAX_SLICE_BYTES // 2 // SLICE_ROWS


def slice_rows(problem: Problem) -> int:
    """Of the fewest equal slices."""
    slices = math.ceil(problem.n / (MAX_SLICE_BYTES // (2 * problem.k) // SLICE_ROWS * SLICE_ROWS))
    return min(problem.n, math.ceil(problem.n / slices / SLICE_ROWS) * SLICE_ROWS)


def scratch_bytes(problem: Problem, target: Target) -> int:
    """With a 16-bit copy of `a`, and the library's own."""
    return (
        slice_rows(problem) * (2 * problem.k + 4) + 2 * problem.m * problem.k + cublaslt.MAX_WORKSPACE_BYTES
    )


def config(problem: Problem, target: Target) -> tuple[Scheme, bool]:
    return Scheme.of(problem), problem.b.is_repacked


def build(problem: Problem, target: Target) -> Launch:
    b, to, n, k, step = problem.b, problem.out.format, problem.n, problem.k, slice_rows(problem)
    has_factors, factor = any(part.factor for part in named(b.format).parts(b.scale)), gain(problem, to)
    slices = {first: min(step, n - first) for first in range(0, n, step)}
    expanders = {
        rows: expander.expander(b, to, rows, k, target, gain=factor) for rows in set(slices.values())
    }
    if ahead.jobs.get() is not None:
        return ahead.no_launch
    like = cublaslt.Gemm(to, problem.m, 0, k, n, bool(problem.bias), has_factors, factor)
    multipliers = {rows: cublaslt.multiplier(like._replace(n=rows)) for rows in expanders}

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        scratch = out.new_empty(step * (k + 2))
        values, bias = scratch.data_ptr(), 0 if spec.bias is None else spec.bias.data_ptr()
        factors = has_factors * (values + 2 * step * k)
        for first, rows in slices.items():
            expanders[rows](spec.b, first, values, factors)
            multipliers[rows](spec.a, values, out.data_ptr() + 2 * first, bias + 2 * first, factors)

    return launch
