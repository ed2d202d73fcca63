"""Chooses the GEMV kernel's block, and estimates its time in µs. The constants are fitted on an H100."""

import math

from gemmcore import Problem, Target
from gemmcore.backends.cuda import packings
from gemmcore.backends.cuda.kernels import costs
from gemmcore.backends.cuda.kernels.gemv.config import VECTOR_BYTES, WARP_SIZE, Block, Config

NARROW_ROWS = 8  # for each SM: with fewer, a block's own time counts and not the memory's
# The blocks that take lines and fit on an SM, by their warps: for four-bit weights, and for bytes.
RESIDENT_BLOCKS: dict[float, dict[int, float]] = {0.5: {16: 3, 8: 6, 4: 9}, 1: {16: 1, 8: 2, 4: math.inf}}
# Long rows of four bits keep two lines in flight in each warp, for whose registers fewer blocks fit.
MIN_LONG_LINES, LONG_RESIDENT_SHARE = 64, 2 / 3

START_US = 1.54  # the time of a launch with nothing to read
QUANTIZED_START_US = 2.08
BUSY_SHARE = 0.968  # of the time at the usual rates: its blocks keep memory busier than other kernels do
DECODING_START_US = 1.53  # where decoding sets the pace: for weights that go through the tensor cores
DECODING_SLOWDOWN = 1.02
DECODING_ROUND_US = 0.382  # of each round's latency, that other warps do not hide
BLOCKS_START_US = 0.58  # more where they have fp32 scales that change along K
ROUND_US = 0.5  # the latency of one round of loads
VECTORS_PER_US = 4000  # that the warps of an SM can issue, idle lanes included


def choose_config(problem: Problem, target: Target) -> Config:
    return with_block(Config.like(problem), problem.n / target.multiprocessors, problem.k)


def with_block(like: Config, rows_per_sm: float, k: int) -> Config:
    """Few enough threads that a row keeps all busy, and enough that it takes them few rounds of loads."""
    scheme = like.scheme
    if like.takes_lines:
        block = _block_of_lines(k / packings.LINE_K, rows_per_sm / packings.GROUP_ROWS, scheme.weights.bytes)
    else:
        block = _block_of_rows(
            k * scheme.weights.bytes / VECTOR_BYTES, rows_per_sm < NARROW_ROWS, scheme.scaled
        )
    return like._replace(block=block._replace(rows=max(block.rows, like.epilogue.sums)))


def _block_of_lines(row_lines: float, blocks_per_sm: float, weight_bytes: float) -> Block:
    """The size at which all blocks are resident, if there is one: a short second wave would cost the most."""
    resident = RESIDENT_BLOCKS[weight_bytes]
    if row_lines <= 4:  # more warps would be idle
        return Block(warps=4, rows=packings.GROUP_ROWS, loads=1)
    if resident[8] < blocks_per_sm <= resident[4]:
        return Block(warps=4, rows=packings.GROUP_ROWS, loads=2)
    warps = 16 if blocks_per_sm <= resident[16] and row_lines > 8 else 8
    has_room = weight_bytes < 1 and blocks_per_sm <= LONG_RESIDENT_SHARE * resident[warps]
    return Block(warps=warps, rows=packings.GROUP_ROWS, loads=1 + (has_room and row_lines >= MIN_LONG_LINES))


def _block_of_rows(row_vectors: float, is_narrow: bool, is_quantized: bool) -> Block:
    """The first block that takes a row in at most so many rounds, or else the one for long rows."""
    small = Block(warps=4, rows=4, loads=1)
    if is_quantized and is_narrow:
        rounds, long = {small: 1}, Block(warps=16, rows=2, loads=1)
    elif is_quantized:  # more rows share the work of widening the activations
        rounds, long = {small: 4}, Block(warps=8, rows=4, loads=1)
    else:
        medium, large = Block(warps=8, rows=2, loads=1), Block(warps=8, rows=2, loads=2)
        rounds, long = {small: 1, medium: 1, large: 1 if is_narrow else 2}, Block(warps=8, rows=1, loads=4)
    fitting = (
        each for each, most in rounds.items() if row_vectors <= most * WARP_SIZE * each.warps * each.loads
    )
    return next(fitting, long)


def estimate_us(problem: Problem, target: Target) -> float:
    """Bound by memory; or by the warps' instructions, where rows are short; or by the rounds of one block."""
    config = choose_config(problem, target)
    rounds = math.ceil(problem.k / config.round_k)
    vectors = problem.n * rounds * config.round_k * config.scheme.weights.bytes / VECTOR_BYTES
    issuing = vectors / target.multiprocessors / VECTORS_PER_US
    memory = costs.Work.of(problem).memory_us(target)
    if config.takes_lines:
        return DECODING_START_US + DECODING_SLOWDOWN * max(memory, issuing) + DECODING_ROUND_US * rounds
    busy = max(memory, issuing, ROUND_US * rounds)
    start = QUANTIZED_START_US if config.scheme.scaled else START_US
    return start + BLOCKS_START_US * config.scheme.blocked + BUSY_SHARE * busy
