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

START_US = 1.49  # the time of a launch with nothing to read
QUANTIZED_START_US = 1.52
BUSY_SHARE = 0.935  # of the time at the usual rates: its blocks keep memory busier than other kernels do
BLOCKS_START_US = 0.229  # more where they have fp32 scales that change along K
ROUND_US = 0.261  # of each round's latency, that other warps do not hide
VECTORS_PER_US = 6720  # that the warps of an SM can take, idle lanes included
WIDENED_VECTORS_PER_US = 3060

# The same for weights that go through the tensor cores.
DECODING_START_US = 1.13
DECODING_ROUND_US = 0.418
NIBBLE_BUSY_SHARE = 1.08
BYTE_BUSY_SHARE = 0.904
NIBBLE_VECTORS_PER_US = 1630
BYTE_VECTORS_PER_US = 2570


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
    """The first block that takes a row in at most so many rounds, or else one of those for long rows."""
    small = Block(warps=4, rows=4, loads=1)
    if is_quantized and is_narrow:
        rounds, long = {small: 1}, [Block(warps=16, rows=2, loads=1)]
    elif is_quantized:  # more rows share the work of widening the activations
        rounds, long = {small: 4}, [Block(warps=8, rows=4, loads=1)]
    else:
        long = [
            Block(warps=8, rows=2, loads=2),
            Block(warps=8, rows=2, loads=3),
            Block(warps=8, rows=1, loads=4),
        ]
        rounds = dict.fromkeys([small, Block(warps=8, rows=2, loads=1), *long], 1)

    def in_round(block: Block) -> int:
        return WARP_SIZE * block.warps * block.loads

    fitting = (each for each, most in rounds.items() if row_vectors <= most * in_round(each))
    # A last round that is nearly empty takes as long as a full one.
    return next(fitting, min(long, key=lambda each: (-row_vectors % in_round(each), -in_round(each))))


def estimate_us(problem: Problem, target: Target) -> float:
    """Bound by memory, or by the instructions of an SM's warps, which are at least one block's."""
    config = choose_config(problem, target)
    rounds = math.ceil(problem.k / config.round_k)
    rows, width = max(config.rows, problem.n / target.multiprocessors), config.scheme.weights.bytes
    vectors = rows * rounds * config.round_k * width / VECTOR_BYTES
    memory = costs.Work.of(problem).memory_us(target)
    if config.takes_lines:
        share = NIBBLE_BUSY_SHARE if width < 1 else BYTE_BUSY_SHARE
        rate = NIBBLE_VECTORS_PER_US if width < 1 else BYTE_VECTORS_PER_US
        return DECODING_START_US + DECODING_ROUND_US * rounds + max(share * memory, vectors / rate)
    start, rate = START_US, VECTORS_PER_US
    if config.scheme.scaled:
        start, rate = QUANTIZED_START_US + BLOCKS_START_US * config.scheme.blocked, WIDENED_VECTORS_PER_US
    return start + ROUND_US * rounds + costs.overlapped(BUSY_SHARE * memory, vectors / rate)
