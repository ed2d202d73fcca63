"""How long a config of the Hopper kernel takes. Times are in µs, and the constants are fitted on an H100."""

import math

from gemmcore import Problem, Target
from gemmcore.backends.cuda.kernels import costs
from gemmcore.backends.cuda.kernels.hopper.candidates import has_vector_rows
from gemmcore.backends.cuda.kernels.hopper.config import DECODED_LINE_K, LINE_BYTES, WARPGROUP_ROWS, Config

UNIT = 128  # the rows and columns of the tile that the constants are for

# The whole launch. These trade more CTAs, which fill the GPU, against the traffic and waiting that they add.
START_US = 1.86  # until the first stage has landed
SWAPPED_START_US = 1.3  # with few tokens for columns, whose stages are smaller
L2_BYTES_PER_US = 16e6  # small tiles load each operand more often
IDLE_SM_LOSS = 0.554  # of the memory's bandwidth, if all SMs were idle
IDLE_SM_POWER = 3.37  # a few idle ones cost little
QUANTIZER_US = 1.6  # a launch of its own for `a`, against quantising it again in every CTA

# Split-K, against leaving SMs idle.
SPLIT_US = 0.105  # for each CTA of a cluster
SENDER_US = 0.15  # besides, for each width of the accumulators that it sends
REDUCTION_US = 0.773  # to send and add a tile's accumulators
RING_INBOX_US = 0.105  # more where they are so many that they must wait for the ring
SPLIT_WAVES_SLOWDOWN = 1.6  # clusters are not persistent, so nothing hides their ends
SPLIT_TENSOR_SLOWDOWN = 1.14
GPCS = 8  # each cluster needs room within one. Their sizes differ from chip to chip, in steps of two SMs.
CROWDED_RESTART_US = 1  # for the clusters that have to wait

# One line. These trade wide tiles, which the tensor cores limit, against narrow ones.
TENSOR_US = 0.32
TALL_TENSOR_SLOWDOWN = 1.02  # with a third warpgroup
SHARED_ROW_US = 0.00037  # for each 128 bytes written to shared memory, or read from it
LOOP_US = 0.12  # the least that a round of the main loop takes

# One line of W8A8 whose partial sums are promoted, besides that.
PROMOTED_SHARED_SLOWDOWN = 1.48
PROMOTED_LOOP_US = 0.0958
PROMOTED_SPLIT_SLOWDOWN = 1.28
BLOCK_SCALES_US = 0.0264  # to pass the scales round, for each warpgroup
BLOCK_SCALES_START_US = 0.492

# One line of decoded weights, for a warpgroup. These trade more teams against more rows.
DECODE_NIBBLES_US = 0.21  # from plain rows
DECODE_BYTES_US = 0.15
DECODE_PACKED_NIBBLES_US = 0.113
DECODE_PACKED_BYTES_US = 0.138
PROMOTE_US = 0.011  # besides its time for each width
PROMOTE_PER_WIDTH_US = 0.0361
NARROW_PIECES_SLOWDOWN = 1.2  # where the widest tile promotes a quarter of its columns at a time
QUANTIZE_US = 0.25
DECODED_WGMMA_US = 0.214
DECODED_TENSOR_US = 0.311  # the least for each width, however quick the decoding
LATENCY_PER_WIDTH_US = 0.137  # which a warpgroup alone cannot hide
DECODING_TILE_US = 0.406  # to start and finish a tile
DECODING_START_US = 1.7

# A grouped GEMM.
GROUPS_START_US = 1.19  # to count the groups' tiles
GROUP_TILE_US = 0.194  # to find a tile's group
GROUP_REREAD_SHARE = 0.154  # of an expert's b that is read again, for each further tile of its tokens

# Storing a tile of 16-bit results. These trade few wide tiles against many narrow ones.
TMA_STORE_US = 0.7
VECTOR_STORE_US = 0.75
ELEMENT_STORE_US = 8
INPUT_US = 1  # for the bias, and for each tensor of the epilogue
SCALES_US = 0.326  # to apply those of W8A8
TRANSPOSE_US = 0.191  # where decoded weights are the rows
TYPICAL_STORE_US = 1  # for a choice that may not depend on the result's layout


def store_us(problem: Problem) -> float:
    """The time to store a tile of this problem's result without TMA."""
    inputs = (problem.bias is not None) + len(problem.epilogue.tensors if problem.epilogue else ())
    plain = VECTOR_STORE_US if has_vector_rows(problem) else ELEMENT_STORE_US
    return plain * costs.itemsize(problem.out) / 2 + INPUT_US * inputs


def blocks(config: Config, splits: int, work: costs.Work) -> float:
    """The CTAs that would take one tile and split each."""
    extents = config.extents
    return splits * work.batch * work.token_tiles(extents.a) * math.ceil(work.n / extents.b)


def time_us(
    config: Config, splits: int, work: costs.Work, target: Target, *, store_us: float, quantizes_first: bool
) -> float:
    """The longest of the SMs' work, the memory's and L2's, and what comes before and after those."""
    count, sms, width = blocks(config, splits, work), target.multiprocessors, config.columns / UNIT
    lines, loaded = math.ceil(work.k / config.line_k / splits), _loaded_bytes(config, work)
    if config.decodes:
        start, line = DECODING_START_US, _decoding_line_us(config)
    else:
        start, line = SWAPPED_START_US if config.swapped else START_US, _line_us(config, splits, loaded)
    start += BLOCK_SCALES_START_US * config.scheme.blocked + GROUPS_START_US * config.grouped
    store = TMA_STORE_US if config.tma_store else store_us + TRANSPOSE_US * config.decodes
    store += SCALES_US * (config.scheme.scaled and not config.decodes)
    tile = width * store + DECODING_TILE_US * config.decodes + GROUP_TILE_US * config.grouped
    # Where the routing decides how full the last wave is, that is half on average.
    waves = max(1, count / sms + 0.5) if work.groups else math.ceil(count / sms)
    busy = waves * (lines * line + tile)
    if splits > 1 and waves > 1:
        busy *= SPLIT_WAVES_SLOWDOWN
    memory = work.memory_us(target) * (1 + IDLE_SM_LOSS * (1 - count / (waves * sms)) ** IDLE_SM_POWER)
    if work.groups:
        memory *= 1 + GROUP_REREAD_SHARE * (work.token_tiles(config.extents.a) / work.weights - 1)
    time = start + costs.overlapped(busy, memory, count * lines * loaded / L2_BYTES_PER_US)
    time += QUANTIZER_US * quantizes_first
    if splits > 1:
        time += (
            (SPLIT_US + SENDER_US * width) * splits
            + REDUCTION_US * width
            + RING_INBOX_US * config.storage(splits).inboxes_in_ring
        )
    if splits > 2 and count > _room_for_clusters(splits, sms):
        time += busy + CROWDED_RESTART_US
    return time


def _room_for_clusters(size: int, sms: int) -> int:
    """The SMs that clusters are sure to get: each GPC may leave over nearly a whole one."""
    return size * math.ceil((sms - GPCS * (size - math.gcd(size, 2))) / size)


def _loaded_bytes(config: Config, work: costs.Work) -> int:
    """What a CTA loads for one line."""
    extents, widths = config.extents, config.widths
    parts = config.teams * config.stages_per_line
    return parts * (min(extents.a, work.m) * widths.a + min(extents.b, work.n) * widths.b)


def _line_us(config: Config, splits: int, loaded_bytes: int) -> float:
    """A line takes the tensor cores, or shared memory, or at the least a round of the loop."""
    slowdown = SPLIT_TENSOR_SLOWDOWN if splits > 1 else TALL_TENSOR_SLOWDOWN if config.rows > UNIT else 1
    tensor = TENSOR_US * config.teams * config.rows * config.columns / UNIT**2 * slowdown
    rows_read = config.teams * config.rows // WARPGROUP_ROWS * (WARPGROUP_ROWS + config.columns)
    shared = SHARED_ROW_US * (loaded_bytes / LINE_BYTES + rows_read)
    if not config.promotes:
        return max(tensor, shared, LOOP_US)
    line = costs.overlapped(tensor, PROMOTED_SHARED_SLOWDOWN * shared, PROMOTED_LOOP_US)
    passing_scales = BLOCK_SCALES_US * config.scheme.blocked * config.warps / 4
    return line * (PROMOTED_SPLIT_SLOWDOWN if splits > 1 else 1) + passing_scales


def _decoding_line_us(config: Config) -> float:
    """Decoding and multiplying hardly overlap, and a warpgroup alone also waits for its own loads."""
    block, width = config.scheme.block(config.fragments), config.columns / UNIT
    if config.scheme.weights.bytes == 1:
        decode = DECODE_PACKED_BYTES_US if config.fragments else DECODE_BYTES_US
    else:
        decode = DECODE_PACKED_NIBBLES_US if config.fragments else DECODE_NIBBLES_US
    own = decode + QUANTIZE_US * config.quantizes
    if block:
        own += config.pieces * PROMOTE_US + DECODED_LINE_K / block * PROMOTE_PER_WIDTH_US * width
    issuing = config.warps / 4 * max(own + DECODED_WGMMA_US * width, DECODED_TENSOR_US * width)
    if config.pieces > 2:
        issuing *= NARROW_PIECES_SLOWDOWN
    return costs.overlapped(issuing, own + LATENCY_PER_WIDTH_US * width)
