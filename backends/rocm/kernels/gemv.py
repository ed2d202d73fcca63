"""One token (GEMV). csrc_hip/kernels/gemv.hip says how it works."""

import math
from typing import NamedTuple

from gemmcore import Launch, Problem, Target
from gemmcore.backends.rocm.kernels import costs, rows
from gemmcore.backends.rocm.runtime.launch import launcher
from gemmcore.backends.rocm.runtime.program import Program
from gemmcore.jit import Functions

WAVES = 4
ROW_COUNTS = (2, 4, 8, 16)  # of b, for a workgroup
# With fewer, a CU has too few loads in flight, and the last workgroups leave much of the chip idle.
MIN_WORKGROUPS_PER_CU = 4
EFFICIENCY = costs.Efficiency(memory=0.85, matrix=0.2)


class Config(NamedTuple):
    format: str
    rows: int
    functions: Functions

    def program(self) -> Program:
        return rows.program("gemv", WAVES, {}, self.format, self.functions, kRows=self.rows)


def choose_config(problem: Problem, target: Target) -> Config:
    """As many rows to a workgroup as leave enough workgroups: each reads all of `a`."""
    most = problem.n // (MIN_WORKGROUPS_PER_CU * target.multiprocessors)
    count = max((each for each in ROW_COUNTS if each <= most), default=ROW_COUNTS[0])
    return Config(problem.a.format, count, Functions.of(problem))


def build(problem: Problem, target: Target) -> Launch:
    config = choose_config(problem, target)
    program = config.program()
    start = launcher(program, target, [math.ceil(problem.n / config.rows)])
    pack = rows.packer(program, problem, target)
    return lambda spec, out: start(pack(spec, out), spec, out)


def estimate(problem: Problem, target: Target) -> float:
    return costs.roofline_us(problem, target, EFFICIENCY)
