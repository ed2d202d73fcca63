"""The second launch, where workgroups split K: csrc_hip/sum_shards.hip."""

import math
from collections.abc import Callable

import torch

from gemmcore import GemmSpec, Launch, Problem, Target
from gemmcore.backends.rocm import gemm
from gemmcore.backends.rocm.launch import launcher
from gemmcore.backends.rocm.program import Program

Multiply = Callable[[GemmSpec, torch.Tensor, torch.Tensor | None], object]
"""Writes each shard's sums to its last argument, or with None finishes the result."""


def program() -> Program:
    return gemm.program("sum_shards", 4, "Pi", "bf16", kScaled=True)


def summed(multiply: Multiply, shards: int, problem: Problem, target: Target) -> Launch:
    if shards == 1:
        return lambda spec, out: multiply(spec, out, None)
    add_up = launcher(program(), target, [math.ceil(problem.n / program().threads), problem.m])
    common = gemm.arguments(problem, target)

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        partials = out.new_empty((shards, *out.shape), dtype=torch.float32)
        multiply(spec, out, partials)
        add_up(*common(spec, out), partials, shards)

    return launch
