"""The launch that finishes results from sums in memory: csrc_hip/kernels/finish.hip."""

import math
from collections.abc import Callable

import torch

from gemmcore import GemmSpec, Problem, Target
from gemmcore.backends.rocm import formats
from gemmcore.backends.rocm.kernels import common
from gemmcore.backends.rocm.kernels.epilogue import Epilogue, result_struct, run_format
from gemmcore.backends.rocm.runtime.launch import launcher
from gemmcore.backends.rocm.runtime.program import Program
from gemmcore.jit import I32, POINTER, U32, Functions, Struct

THREADS = 64
RUN = 4  # columns of a thread, where the result allows
TOKENS = 8  # of a thread, which reads its columns' scales and bias once for them
MAX_GRID_X = 2**20

Finish = Callable[[GemmSpec, torch.Tensor, torch.Tensor, int], None]
"""Takes the spec, the result, the sums as [splits, *batch, tokens, N], and the first of those tokens."""


def program(problem: Problem, integers: bool, in_runs: bool) -> Program:
    functions, out = Functions(Functions.of(problem).epilogue), in_runs and run_format(problem)
    counts = dict.fromkeys(("splits", "members", "first_token", "tokens"), I32)
    return common.program(
        "finish",
        THREADS,
        Struct(result=result_struct(functions), partials=POINTER, **counts, blocks_across=U32),
        functions,
        Sum="int" if integers else "float",
        Out=out or "AnyResult",
        kScaled=formats.is_scaled(problem),
        kRun=RUN if out else 1,
        kTokens=TOKENS if in_runs else 1,
        kThreads=THREADS,
    )


def finisher(
    problem: Problem, target: Target, *, splits: int, tokens: int, integers: bool, gain: float, in_runs: bool
) -> Finish:
    """For at most so many tokens at once. `in_runs` suits many results, and costs more compilations."""
    own, members = program(problem, integers, in_runs), math.prod(problem.batch)
    across = math.ceil(problem.out_n / (THREADS * (RUN if in_runs and run_format(problem) else 1)))
    blocks = across * members * math.ceil(tokens / (TOKENS if in_runs else 1))
    start = launcher(own, target, [min(blocks, MAX_GRID_X), math.ceil(blocks / MAX_GRID_X)])
    pack = common.packer(own, splits=splits, members=members, blocks_across=across)
    result = Epilogue(problem).packer(gain)

    def finish(spec: GemmSpec, out: torch.Tensor, sums: torch.Tensor, first_token: int) -> None:
        own = {"partials": sums.data_ptr(), "first_token": first_token, "tokens": sums.shape[-2]}
        start(pack(result=result(spec, out), **own), spec, out, sums)

    return finish
