"""The second launch, where workgroups split K: csrc_hip/sum_shards.hip."""

import math
from collections.abc import Callable

import torch

from gemmcore import GemmSpec, Launch, Problem, Target
from gemmcore.backends.rocm.kernels import gemm
from gemmcore.backends.rocm.runtime.launch import launcher
from gemmcore.backends.rocm.runtime.program import WAVE_SIZE, Program
from gemmcore.jit.functions import PLAIN, Functions

Multiply = Callable[[GemmSpec, torch.Tensor, torch.Tensor | None], object]
"""Writes each shard's sums to its last argument, or with None finishes the result."""


THREADS = 256
MAX_GRID_X = 2**20
INVARIANT_TOKENS = 256


def model(problem: Problem) -> Problem:
    """The problem to split K for. With one way for every M, more shards would cost large M much scratch."""
    return (
        problem.model_copy(update={"m": INVARIANT_TOKENS, "batch": ()})
        if problem.batch_invariant
        else problem
    )


def program(integers: bool = False, scaled: bool = True, functions: Functions = PLAIN) -> Program:
    return gemm.program(
        "sum_shards", THREADS // WAVE_SIZE, "Pqi", "int8" if integers else "bf16", functions, kScaled=scaled
    )


def summed(multiply: Multiply, shards: int, problem: Problem, target: Target) -> Launch:
    if shards == 1:
        return lambda spec, out: multiply(spec, out, None)
    results, integers = math.prod(problem.batch) * problem.m * problem.n, problem.b.format == "int8"
    second = program(integers, problem.out.format != "int32", Functions(Functions.of(problem).epilogue))
    workgroups = math.ceil(results / THREADS)
    add_up = launcher(second, target, [min(workgroups, MAX_GRID_X), math.ceil(workgroups / MAX_GRID_X)])
    common = gemm.result(problem, target)

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        partials = out.new_empty((shards, *out.shape), dtype=torch.int32 if integers else torch.float32)
        multiply(spec, out, partials)
        add_up(*common(spec, out), partials, results, shards)

    return launch
