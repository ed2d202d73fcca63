"""Up to four tokens, kept in LDS. csrc_hip/kernels/skinny.hip says how it works."""

import math
from typing import Literal, NamedTuple

from gemmcore import Launch, Problem, Target
from gemmcore.backends.rocm.kernels import common, costs, quantizer, rows
from gemmcore.backends.rocm.kernels.prologue import Prologue
from gemmcore.backends.rocm.runtime.launch import launcher
from gemmcore.backends.rocm.runtime.program import Program
from gemmcore.jit import I32, Functions

MAX_TOKENS = 4
WAVES = 16
STEP = rows.WAVE_SIZE * common.VECTOR_BYTES // rows.WORD_BYTES  # words of K in one load of a wave
CHUNK_MULTIPLE = 4 * STEP  # the most that a wave loads of a row at once

# Up to here, reading the excess from L2 in each round is cheaper than staging everything again.
MAX_OVERFLOW = 1.25
# What a wave pays to read the activations, in rows of weights. More rows to a wave spread that.
ACTIVATION_COST = 0.15
EFFICIENCY = costs.Efficiency(memory=0.8, matrix=0.2)


class Schedule(NamedTuple):
    """The kernel's own arguments."""

    workgroups: int
    active_waves: int
    chunk: int
    staged: int


class Config(NamedTuple):
    format: str
    tokens: int
    rows: int
    lds_bytes: int
    regime: Literal["fits", "overflows", "chunked"]
    """Set by the arguments, so it costs no compilation; but each is checked apart."""
    functions: Functions
    prologue: Prologue | None

    def program(self) -> Program:
        own = dict.fromkeys(Schedule._fields, I32)
        config = {"kTokens": self.tokens, "kRows": self.rows, "kLdsBytes": self.lds_bytes}
        return rows.program("skinny", WAVES, own, self.format, self.functions, **config)


def choose_config(problem: Problem, target: Target) -> Config:
    def busiest_cu(count: int) -> float:
        return math.ceil(problem.n / count / target.multiprocessors) * (count + ACTIVATION_COST)

    tokens = 2 if problem.m <= 2 else MAX_TOKENS
    row_counts = (1, 2) if problem.is_quantized and tokens > 2 else (1, 2, 4)  # scales take registers
    overflow = rows.words(problem) / _capacity(problem, target)
    return Config(
        format=problem.b.format,
        tokens=tokens,
        rows=min(row_counts[1:] if problem.gated else row_counts, key=busiest_cu),
        lds_bytes=target.shared_memory,
        regime="fits" if overflow <= 1 else "overflows" if overflow <= MAX_OVERFLOW else "chunked",
        functions=Functions.of(problem),
        prologue=Prologue.of(problem),
    )


def schedule(config: Config, problem: Problem, target: Target) -> Schedule:
    groups = math.ceil(problem.n / config.rows)
    workgroups = min(groups, target.multiprocessors)
    rounds = math.ceil(groups / (workgroups * WAVES))
    active_waves = math.ceil(groups / (workgroups * rounds))
    chunk, staged = rows.words(problem), _capacity(problem, target)
    if config.regime == "chunked":
        chunk = staged = staged - staged % CHUNK_MULTIPLE
    return Schedule(workgroups, active_waves, chunk, staged)


def _capacity(problem: Problem, target: Target) -> int:
    """The words of each token that LDS holds."""
    return target.shared_memory // (rows.WORD_BYTES * problem.m) // STEP * STEP


def build(problem: Problem, target: Target) -> Launch:
    config = choose_config(problem, target)
    program, work = config.program(), schedule(config, problem, target)
    start = launcher(program, target, [work.workgroups])
    pack = rows.packer(program, problem, target, **work._asdict())
    return quantizer.quantizing(lambda spec, out: start(pack(spec, out), spec, out), problem, target)


def estimate(problem: Problem, target: Target) -> float:
    return costs.roofline_us(problem, target, EFFICIENCY)
