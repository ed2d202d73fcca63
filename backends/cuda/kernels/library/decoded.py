"""Quantised weights at the library's speed: a slice of rows is decoded to 16 bits, and then multiplied.

The decoded values are exact, or rounded as the contract allows for integers in groups. The library cannot
scale each column, so where that is needed it stores fp32 sums, which csrc_cuda/library/rescale.cu finishes.
"""

import math
from collections.abc import Callable

import torch

from gemmcore import GemmSpec, Launch, Problem, Target
from gemmcore.backends.cuda.kernels import expander
from gemmcore.backends.cuda.kernels.library import cublaslt
from gemmcore.backends.cuda.kernels.scheme import FORMATS, Scheme, gain
from gemmcore.backends.cuda.runtime import Program, include, launcher
from gemmcore.formats import named
from gemmcore.jit import POINTER, U32, ConfigValue, Struct, ahead

MAX_SLICE_BYTES = 128 * 2**20
SLICE_ROWS = 256  # a slice is a multiple of these: the library's widest tile
MAX_K = MAX_SLICE_BYTES // 2 // SLICE_ROWS
MAX_SUMS_BYTES = 256 * 2**20
RUN, THREADS = 8, 256  # the values that a thread rescales, and the threads of a block

RESCALE_ARGUMENTS = Struct(
    sums=POINTER, factors=POINTER, bias=POINTER, out=POINTER, out_stride=U32, row_runs=U32, runs=U32
)

_Multiply = Callable[[torch.Tensor, int, int, int, int], None]
"""Takes a, and the addresses of the decoded slice, its factors, its bias and its part of the result."""


def has_factors(problem: Problem) -> bool:
    return any(part.factor for part in named(problem.b.format).parts(problem.b.scale))


def slice_rows(problem: Problem) -> int:
    """Of the fewest equal slices."""
    slices = math.ceil(problem.n / (MAX_SLICE_BYTES // (2 * problem.k) // SLICE_ROWS * SLICE_ROWS))
    return min(problem.n, math.ceil(problem.n / slices / SLICE_ROWS) * SLICE_ROWS)


def scratch_bytes(problem: Problem, target: Target) -> int:
    """With a 16-bit copy of `a`, and the library's own."""
    rows, copy = slice_rows(problem), 2 * problem.m * problem.k
    sums = has_factors(problem) * min(MAX_SUMS_BYTES, 4 * problem.m * rows)
    return rows * (2 * problem.k + 4) + sums + copy + cublaslt.MAX_WORKSPACE_BYTES


def config(problem: Problem, target: Target) -> tuple[Scheme, bool]:
    return Scheme.of(problem), problem.b.is_repacked


def build(problem: Problem, target: Target) -> Launch:
    to, n, k, step = problem.out.format, problem.n, problem.k, slice_rows(problem)
    slices = {first: min(step, n - first) for first in range(0, n, step)}
    sizes, factor = set(slices.values()), gain(problem, to)
    expanders = {rows: expander.expander(problem.b, to, rows, k, target, gain=factor) for rows in sizes}
    multiplier = _rescaled if has_factors(problem) else _direct
    multipliers = {rows: multiplier(problem, rows, target) for rows in sizes}

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        scratch = out.new_empty(step * (k + 2))
        values, bias = scratch.data_ptr(), 0 if spec.bias is None else spec.bias.data_ptr()
        factors = values + 2 * step * k
        for first, rows in slices.items():
            expanders[rows](spec.b, first, values, factors)
            multipliers[rows](spec.a, values, factors, bias and bias + 2 * first, out.data_ptr() + 2 * first)

    return launch


def _library(gemm: cublaslt.Gemm) -> cublaslt.Multiply:
    return cublaslt.multiplier(gemm) if ahead.jobs.get() is None else ahead.no_launch


def _direct(problem: Problem, rows: int, target: Target) -> _Multiply:
    to, has_bias = problem.out.format, bool(problem.bias)
    multiply = _library(cublaslt.Gemm(to, problem.m, rows, problem.k, problem.n, has_bias, gain(problem, to)))
    return lambda a, values, factors, bias, out: multiply(a, values, out, bias)


def rescale_program(format: str) -> Program:
    config: dict[str, ConfigValue] = {"Format": FORMATS[format].type, "kThreads": THREADS}
    return Program(
        include("library/rescale.cu"), "Rescale<Config>", THREADS, RESCALE_ARGUMENTS, config=config
    )


def _rescaled(problem: Problem, rows: int, target: Target) -> _Multiply:
    """The tokens go in the fewest equal steps whose sums fit."""
    to, m, n, row_runs = problem.out.format, problem.m, problem.n, rows // RUN
    step = math.ceil(m / math.ceil(m / (MAX_SUMS_BYTES // (4 * rows))))
    steps = {
        count: (
            _library(cublaslt.Gemm(to, count, rows, problem.k, rows, has_bias=False, keeps_sums=True)),
            launcher(rescale_program(to), target, (math.ceil(count * row_runs / THREADS),)),
        )
        for count in {step, m % step or step}
    }
    pack = RESCALE_ARGUMENTS.packer(out_stride=n // RUN, row_runs=row_runs)

    def multiply(a: torch.Tensor, values: int, factors: int, bias: int, out: int) -> None:
        sums = a.new_empty(step * rows, dtype=torch.float32)
        for first in range(0, m, step):
            some = a[first : first + step]
            library, rescale = steps[len(some)]
            library(some, values, sums.data_ptr(), 0)
            own = out + 2 * first * n
            rescale(
                pack(sums=sums.data_ptr(), factors=factors, bias=bias, out=own, runs=len(some) * row_runs)
            )

    return multiply
