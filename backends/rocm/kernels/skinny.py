"""Up to four rows of `a`, kept in LDS. csrc_hip/skinny.hip says how it works."""

import math
from typing import Literal, NamedTuple

from gemmcore import Launch, Problem, Target
from gemmcore.backends.rocm.kernels import gemm
from gemmcore.backends.rocm.runtime.launch import launcher
from gemmcore.backends.rocm.runtime.program import Program
from gemmcore.jit.functions import Functions

WAVES = 16
STEP = 512  # values of k in one load of a wave
CHUNK_MULTIPLE = 4 * STEP

# Up to here, reading the excess from L2 in each round is cheaper than staging everything again.
MAX_OVERFLOW = 1.25
# What a wave pays to read the activations, in rows of weights. More rows to a wave share that.
ACTIVATION_COST = 0.15


class Config(NamedTuple):
    format: str
    tokens: int
    rows: int
    lds_bytes: int
    regime: Literal["fits", "overflows", "chunked"]
    """Set by the arguments, so it costs no compilation; but each is checked apart."""
    functions: Functions

    def program(self) -> Program:
        constants = {"kTokens": self.tokens, "kRows": self.rows, "kLdsBytes": self.lds_bytes}
        return gemm.program("skinny", WAVES, f"{gemm.ROWS} iiii", self.format, self.functions, **constants)


class Schedule(NamedTuple):
    """The kernel's last arguments."""

    workgroups: int
    active_waves: int
    chunk: int
    staged: int


def choose_config(problem: Problem, target: Target) -> Config:
    def busiest_cu(rows: int) -> float:
        return math.ceil(problem.n / rows / target.multiprocessors) * (rows + ACTIVATION_COST)

    overflow = gemm.length(problem) / _capacity(problem, target)
    return Config(
        problem.b.format,
        2 if problem.m <= 2 else 4,
        min(
            (1, 2) if problem.is_quantized and problem.m > 2 else (1, 2, 4), key=busiest_cu
        ),  # scales take registers
        target.shared_memory,
        "fits" if overflow <= 1 else "overflows" if overflow <= MAX_OVERFLOW else "chunked",
        Functions.of(problem),
    )


def schedule(config: Config, problem: Problem, target: Target) -> Schedule:
    groups = math.ceil(problem.n / config.rows)
    workgroups = min(groups, target.multiprocessors)
    rounds = math.ceil(groups / (workgroups * WAVES))
    active_waves = math.ceil(groups / (workgroups * rounds))
    staged = _capacity(problem, target)
    if config.regime == "chunked":
        staged -= staged % CHUNK_MULTIPLE
    return Schedule(
        workgroups, active_waves, staged if config.regime == "chunked" else gemm.length(problem), staged
    )


def _capacity(problem: Problem, target: Target) -> int:
    """The values of each token that LDS holds."""
    return target.shared_memory // (2 * problem.m) // STEP * STEP


def build(problem: Problem, target: Target) -> Launch:
    config = choose_config(problem, target)
    work = schedule(config, problem, target)
    start = launcher(config.program(), target, [work.workgroups])
    common = gemm.arguments(problem, target)
    return lambda spec, out: start(*common(spec, out), *work)


KERNEL = gemm.kernel(
    "rocm.skinny",
    4,
    60,
    "A few tokens: one workgroup stays on each CU, and keeps them in LDS.",
    choose_config,
    build,
)
