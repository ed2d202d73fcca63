"""One row of `a`. csrc_hip/gemv.hip says how it works."""

import math
from typing import NamedTuple

from gemmcore import Launch, Problem, Target
from gemmcore.backends.rocm.kernels import gemm
from gemmcore.backends.rocm.runtime.launch import launcher
from gemmcore.backends.rocm.runtime.program import Program
from gemmcore.jit.functions import Functions

WAVES = 4
# With fewer, a CU has too few loads in flight, and the last workgroups leave much of the chip idle.
MIN_WORKGROUPS_PER_CU = 4


class Config(NamedTuple):
    format: str
    rows: int
    functions: Functions

    def program(self) -> Program:
        return gemm.program("gemv", WAVES, gemm.ROWS, self.format, self.functions, kRows=self.rows)


def choose_config(problem: Problem, target: Target) -> Config:
    """As many rows to a workgroup as leave enough workgroups: each reads all of `a`."""
    most = problem.n // (MIN_WORKGROUPS_PER_CU * target.multiprocessors)
    return Config(
        problem.a.format, next((rows for rows in (16, 8, 4) if rows <= most), 2), Functions.of(problem)
    )


def build(problem: Problem, target: Target) -> Launch:
    config = choose_config(problem, target)
    start = launcher(config.program(), target, [math.ceil(problem.n / config.rows)])
    common = gemm.arguments(problem, target)
    return lambda spec, out: start(*common(spec, out))


KERNEL = gemm.kernel(
    "rocm.gemv",
    1,
    70,
    "One token: each workgroup takes a few rows, and its threads split K.",
    choose_config,
    build,
)
