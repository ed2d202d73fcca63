"""How long NVIDIA's library takes, called directly or through torch. Times are in µs, fitted on an H100."""

import math

from gemmcore import Problem, Target
from gemmcore.backends.cuda.archs import architecture
from gemmcore.backends.cuda.kernels import costs
from gemmcore.backends.cuda.kernels.library import decoded

MARGIN = 1.03  # the library takes over only where it is this much faster than a kernel of ours

START_US = 1  # of a launch that is bound by the tensor cores
MEMORY_START_US, SPLIT_START_US = 3.3, 6  # of one that is bound by memory, and of the two that split K
MIN_UNSPLIT_RESULTS = 2048  # for each SM: with fewer the library splits K
MEMORY_SLOWDOWN, OVERLAPPED_MEMORY_SLOWDOWN = 1.03, 1.1

SLICE_US = 0.296  # for the launch that decodes it, and the wait for that
DECODING_SLOWDOWN = 0.845  # against the memory's rate
RESCALED_BYTES = 9.13  # that do not hide behind the GEMM, for each fp32 sum that is written, read and rounded
FP8_SPEEDUP = 1.51  # against 16 bits
FP8_START_US, FP8_MEMORY_SLOWDOWN = 4, 1.8  # it has few tiles, and does not split K
FP8_TILE_RESULTS = 64 * 128  # of its smallest

TORCH_START_US = 6  # for its two launches
# Against our best mma.sync rate, with lines aligned to 4 bytes and to less: the library has only old kernels.
UNALIGNED_SLOWDOWN, ELEMENTS_SLOWDOWN = 1.8, 3.5
SECOND_PASS_SLOWDOWN = 3.5  # against a plain copy, where it also adds a bias or scatters


def cublaslt_us(problem: Problem, target: Target, speedup: float = 1) -> float:
    """It has tiles of so many sizes that their edges do not show."""
    work, sms = costs.Work.of(problem), target.multiprocessors
    memory = work.memory_us(target)
    product = work.m * work.n * work.k / (speedup * costs.rates(target).library * sms)
    start = SPLIT_START_US if work.m * work.n < MIN_UNSPLIT_RESULTS * sms else MEMORY_START_US
    busy = START_US + costs.overlapped(product, OVERLAPPED_MEMORY_SLOWDOWN * memory)
    return MARGIN * max(busy, start + MEMORY_SLOWDOWN * memory)


def decoded_us(problem: Problem, target: Target) -> float:
    """The weight is read and written once more."""
    work, dense = costs.Work.of(problem), problem.model_copy(update={"b": problem.out})
    slices = math.ceil(problem.n / decoded.slice_rows(problem))
    moved = DECODING_SLOWDOWN * work.n * work.k * (work.b_bytes + 2) / costs.rates(target).memory
    rescaling = slices * START_US + RESCALED_BYTES * work.m * work.n / costs.rates(target).memory
    return slices * SLICE_US + moved + cublaslt_us(dense, target) + decoded.has_factors(problem) * rescaling


def fp8_us(problem: Problem, target: Target) -> float:
    memory = FP8_MEMORY_SLOWDOWN * costs.Work.of(problem).memory_us(target)
    one_tile = FP8_TILE_RESULTS * problem.k / (FP8_SPEEDUP * costs.rates(target).library)
    return FP8_START_US + max(cublaslt_us(problem, target, FP8_SPEEDUP), memory, one_tile)


def torch_us(problem: Problem, target: Target) -> float:
    """The library as torch.matmul uses it: it asks for an fp32 result, and rounds that in a second pass."""
    is_narrow = problem.a.format in ("fp16", "bf16") and architecture(target).cp_async
    if problem.moe:
        return math.inf  # it sorts, gathers and adds up in many launches
    if problem.is_quantized or not is_narrow or problem.split_k:
        return math.inf  # it converts the operands, or makes a call for each split
    if problem.fusions or problem.ready_rows or problem.groups:
        return math.inf  # it makes temporaries, or blocks the host
    work, rates = costs.Work.of(problem), costs.rates(target)
    alignments = (costs.line_alignment(operand, problem.k) for operand in (problem.a, problem.b))
    alignment = min(*alignments, math.gcd(16, 2 * problem.n))
    slowdown = UNALIGNED_SLOWDOWN if alignment >= 4 else ELEMENTS_SLOWDOWN
    rate = rates.library if alignment == 16 else rates.mma / slowdown
    results = work.batch * work.m * work.n
    memory = work._replace(result_bytes=4).memory_us(target)
    product = costs.overlapped(results * problem.k / (rate * target.multiprocessors), memory)
    is_plain_copy = problem.bias is None and problem.out.layout == "packed"
    second_pass = results * (4 + work.result_bytes) / rates.memory
    return MARGIN * (TORCH_START_US + product + (1 if is_plain_copy else SECOND_PASS_SLOWDOWN) * second_pass)
