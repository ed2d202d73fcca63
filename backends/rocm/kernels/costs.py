"""The kernels' estimates of their time: a roofline from the architecture's rated peaks.

None of the numbers is measured. They order our kernels as their designs suggest, and give a plugin's estimate
something of the right size to compete with.
"""

import math

from gemmcore import Problem, Target
from gemmcore.backends.rocm.archs import architecture
from gemmcore.formats import named

LAUNCH_US = 4.0
MATRIX_EFFICIENCY = 0.5  # the part of the matrix cores' peak that a kernel is taken to reach
FP32_MFMA_RATE = 0.25  # of the 16-bit instruction's


def roofline_us(problem: Problem, target: Target, *, efficiency: float, weight_passes: float = 1) -> float:
    """For a kernel that reaches that part of the memory's bandwidth, and reads the weights so many times."""
    m, n, k, members = problem.m, problem.n, problem.k, math.prod(problem.batch)
    a, b, out = (
        named(operand.format).nbytes(shape, operand.scale)
        for operand, shape in ((problem.a, (m, k)), (problem.b, (n, k)), (problem.out, (m, n)))
    )
    memory_us = (a + weight_passes * b + out) / (efficiency * architecture(target).rates.memory)
    matrix_us = m * n * k / (MATRIX_EFFICIENCY * _matrix_rate(problem, target))
    # The two overlap, but least well where they are equal.
    return LAUNCH_US + members * math.hypot(memory_us, matrix_us)


def _matrix_rate(problem: Problem, target: Target) -> float:
    """The multiply-adds of the whole GPU in a µs, by the instruction that our kernels use."""
    row, bits = architecture(target), {named(name).bits for name in problem.formats[:2]}
    peak = row.rates.matrix * target.multiprocessors
    if bits == {8}:
        return peak * row.mfma_k[1] / row.mfma_k[0]
    return peak * FP32_MFMA_RATE if bits == {16} and row.mfma_flushes else peak
