"""Chooses among the CUDA kernels and the library, by their estimated times."""

import functools
import math
from collections.abc import Callable

from gemmcore import Kernel, Problem, Target
from gemmcore.backends.cuda import packings  # noqa: F401  TRANSITION
from gemmcore.backends.cuda.kernels import costs, cublaslt, decode, gemv, hopper, quantized, tiled
from gemmcore.backends.cuda.kernels.scheme import Scheme

# The library takes over only where it is this much faster.
MARGIN = 1.03


def decode_us(problem: Problem, target: Target) -> float:
    return 1 + costs.Work.of(problem).memory_us(target)


def quantized_decode_us(problem: Problem, target: Target) -> float:
    """Decoding takes about as long as reading."""
    each = (38e-6 if problem.m <= 8 else 49e-6) * (1.4 if Scheme.of(problem).block else 1)
    decoding = each * problem.n * problem.k / target.multiprocessors
    return 2.8 + max(1.05 * costs.Work.of(problem).memory_us(target), decoding)


def cublaslt_us(problem: Problem, target: Target) -> float:
    """It has tiles of so many sizes that their edges do not show."""
    memory, processors = costs.Work.of(problem).memory_us(target), target.multiprocessors
    product = problem.m * problem.n * problem.k / (costs.rates(target).library * processors)
    splits_k = problem.m * problem.n < 2048 * processors  # and so needs a second launch
    return max(1 + costs.overlapped(product, 1.1 * memory), (6 if splits_k else 3.3) + 1.03 * memory)


def torch_us(problem: Problem, target: Target) -> float:
    """The library as torch.matmul uses it: it asks for an fp32 result, and rounds that in a second pass."""
    if problem.is_quantized or problem.a.format == "int8" or target.arch == "sm_75" or problem.split_k:
        return math.inf  # it converts the operands, or makes a call for each split
    if problem.fusions or problem.ready_rows:
        return math.inf  # it makes temporaries, or blocks the host
    work, rates = costs.Work.of(problem), costs.rates(target)
    # With lines that are not aligned, its own result's among them, it is left with older kernels.
    alignments = (costs.line_alignment(operand, problem.k) for operand in (problem.a, problem.b))
    alignment = min(*alignments, math.gcd(16, 2 * problem.n))
    rate = rates.library if alignment == 16 else rates.mma / (1.8 if alignment >= 4 else 3.5)
    results = work.batch * work.m * work.n
    memory = work._replace(result_bytes=4).memory_us(target)
    product = costs.overlapped(results * problem.k / (rate * target.multiprocessors), memory)
    plain_copy = problem.bias is None and problem.out.layout == "packed"
    return 6 + product + (1 if plain_copy else 3.5) * results * (4 + work.result_bytes) / rates.memory


ESTIMATES: dict[str, Callable[[Problem, Target], float]] = {
    gemv.FLOAT.name: gemv.estimate_us,
    gemv.FP8.name: gemv.estimate_us,
    gemv.MXFP4.name: gemv.estimate_us,
    decode.HOPPER.name: decode_us,
    decode.AMPERE.name: decode_us,
    hopper.FLOAT.name: hopper.estimate_us,
    hopper.INT8.name: hopper.estimate_us,
    tiled.AMPERE.name: functools.partial(tiled.estimate_us, False),
    tiled.TURING.name: functools.partial(tiled.estimate_us, True),
    quantized.DECODE.name: functools.partial(quantized.estimate_us, quantized_decode_us),
    quantized.DECODE_AMPERE.name: functools.partial(quantized.estimate_us, quantized_decode_us),
    quantized.HOPPER.name: functools.partial(quantized.estimate_us, hopper.estimate_us),
    quantized.TILED.name: functools.partial(
        quantized.estimate_us, functools.partial(tiled.estimate_us, False)
    ),
    cublaslt.CUBLASLT.name: lambda problem, target: MARGIN * cublaslt_us(problem, target),
    "torch.matmul": lambda problem, target: MARGIN * torch_us(problem, target),
}


def fastest(problem: Problem, target: Target, candidates: list[Kernel]) -> Kernel | None:
    """None leaves it to the priorities: where they agree, or put a plugin's kernel first."""
    if target.vendor != "nvidia" or problem.is_empty or candidates[0].name not in ESTIMATES:
        return None
    known = (kernel for kernel in candidates if kernel.name in ESTIMATES)
    best = min(known, key=lambda kernel: ESTIMATES[kernel.name](problem, target))
    return None if best is candidates[0] else best
