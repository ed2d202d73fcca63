"""Split-K across workgroups, and its second launch: csrc_hip/kernels/sum_splits.hip."""

import math
from collections.abc import Callable

import torch

from gemmcore import GemmSpec, Launch, Problem, Target
from gemmcore.backends.rocm import formats
from gemmcore.backends.rocm.kernels import common
from gemmcore.backends.rocm.kernels.epilogue import Epilogue, result_struct
from gemmcore.backends.rocm.runtime.launch import launcher
from gemmcore.backends.rocm.runtime.program import Program
from gemmcore.formats import FLOATS
from gemmcore.jit import I32, I64, PLAIN, POINTER, Functions, Struct

THREADS = 256
MAX_GRID_X = 2**20
INVARIANT_TOKENS = 256


def model(problem: Problem) -> Problem:
    """The problem to split K for. With one way for every M, more splits would cost large M much scratch."""
    if problem.batch_invariant:
        return problem.model_copy(update={"m": INVARIANT_TOKENS, "batch": ()})
    return problem


def program(integers: bool = False, scaled: bool = True, functions: Functions = PLAIN) -> Program:
    arguments = Struct(result=result_struct(functions), partials=POINTER, results=I64, splits=I32)
    total = "int" if integers else "float"
    return common.program(
        "sum_splits", THREADS, arguments, functions, Sum=total, kScaled=scaled, kThreads=THREADS
    )


def summed(
    start: Callable[..., None], pack: Callable[..., bytes], splits: int, problem: Problem, target: Target
) -> Launch:
    """The launch of a kernel whose arguments are `pack(spec, out, partials=address)`.

    It writes each split's sums there, or with a null address finishes the result itself.
    """
    if splits == 1:
        return lambda spec, out: start(pack(spec, out, partials=0), spec, out)
    results = math.prod(problem.batch) * problem.m * problem.n
    integers = formats.FORMATS[problem.b.format].integer
    second = program(integers, problem.out.format in FLOATS, Functions(Functions.of(problem).epilogue))
    workgroups = math.ceil(results / THREADS)
    add_up = launcher(second, target, [min(workgroups, MAX_GRID_X), math.ceil(workgroups / MAX_GRID_X)])
    pack_second = common.packer(second, results=results, splits=splits)
    result = Epilogue(problem).packer(formats.gain(problem, target))

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        partials = out.new_empty((splits, *out.shape), dtype=torch.int32 if integers else torch.float32)
        address = partials.data_ptr()
        start(pack(spec, out, partials=address), spec, out, partials)
        add_up(pack_second(result=result(spec, out), partials=address), spec, out, partials)

    return launch
