"""The kernels' estimates of their time: a roofline from the architecture's rated peaks.

None of the numbers is measured. They order our kernels as their designs suggest, put the vendor's library
before any of them where the matrix cores are the limit, and give a plugin's estimate something of the right
size to compete with.
"""

import math
from typing import NamedTuple

from gemmcore import Operand, Problem, Target
from gemmcore.backends.rocm import formats
from gemmcore.backends.rocm.archs import architecture
from gemmcore.formats import named
from gemmcore.plugin import token_bucket

LAUNCH_US = 4.0
FP32_MFMA_RATE = 0.25  # of the 16-bit instruction's
REREAD_COST = 0.5  # of reading the weights again for other tokens, which the caches partly serve
INVARIANT_TOKENS = 256
"""Batch invariance splits K as for this M, at every M. More splits would cost large M much scratch."""


class Efficiency(NamedTuple):
    """The parts of the rated peaks that a kernel is taken to reach."""

    memory: float
    matrix: float


def tokens_per_weight(problem: Problem) -> tuple[int, int]:
    """How many matrices of `b` are read, and the tokens of each. Groups are taken to be even."""
    m = token_bucket(problem.m)
    touched = min(problem.groups, m) if problem.groups else 1
    return touched * math.prod(problem.batch), math.ceil(m / max(1, touched))


def nbytes(operand: Operand, rows: int, columns: int) -> int:
    return named(operand.format).nbytes((rows, columns), operand.scale)


def roofline_us(problem: Problem, target: Target, efficiency: Efficiency, tile_tokens: int = 0) -> float:
    """For a kernel that takes the weights once for each `tile_tokens`, and multiplies whole tiles."""
    (count, m), n, k = tokens_per_weight(problem), problem.n, problem.k
    passes = math.ceil(m / tile_tokens) if tile_tokens else 1
    weights = (1 + REREAD_COST * (passes - 1)) * nbytes(problem.b, n, k)
    traffic = nbytes(problem.a, m, k) + weights + nbytes(problem.out, m, problem.out_n)
    work = (passes * tile_tokens or m) * n * k
    kind, launches = formats.kind_of(problem, target), 2 if problem.quantize_a else 1
    if architecture(target).mfma_flushes and problem.multiplied_a.format == "fp16":
        efficiency = efficiency._replace(matrix=efficiency.matrix * FP32_MFMA_RATE)
    return launches * LAUNCH_US + count * overlapped_us(target, efficiency, kind.bits, traffic, work)


def overlapped_us(target: Target, efficiency: Efficiency, bits: int, traffic: float, work: float) -> float:
    """For so many bytes and multiply-adds. The two overlap, but least well where they take equally long."""
    row = architecture(target)
    rate = row.rates.matrix * target.multiprocessors * row.matrix_speedups.get(bits, 1)
    return math.hypot(memory_us(target, efficiency, traffic), work / (efficiency.matrix * rate))


def memory_us(target: Target, efficiency: Efficiency, traffic: float) -> float:
    return traffic / (efficiency.memory * architecture(target).rates.memory)
