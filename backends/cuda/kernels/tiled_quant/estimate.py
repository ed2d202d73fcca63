"""How long the quantised tiled kernel takes with a config. Times are in µs, fitted on an H100."""

import math

from gemmcore import Target
from gemmcore.backends.cuda.archs import architecture
from gemmcore.backends.cuda.kernels import costs, second_pass
from gemmcore.backends.cuda.kernels.tiled_quant.config import GROUP_ROWS, LINE_K, Config, Tile

START_US = 0.634
GROUPS_START_US = 5.62  # more for a grouped GEMM
EXPAND_START_US, EXPAND_BYTES = 1.5, 3  # of the launch that widens a: each value is read and written
# One line of one warp, in the time of its scheduler. These trade the reuse in a large tile against more CTAs.
BARRIER_US = 0.001  # for each warp of its team
DECODE_NIBBLES_US = 0.0838  # for each group of rows
DECODE_BYTES_US = 0.147
STORED_US = 0.094  # where nothing is decoded
TOKENS_US = 0.0183  # to load 8 tokens
PROMOTE_US = 0.00317  # for each group and 8 tokens
WIDEN_US = 0.0101  # likewise, where FP8 operands become fp16
MMA_SHARE = 0.695  # of the time that the architecture's rate gives. One GPU's timings cannot fit it.
# The same where a scheduler has too few warps to hide their latencies.
LATENCY_US = 0.188
LATENCY_SLOWDOWN = 0.428
# A CTA.
BLOCK_US = 2.89  # to fill its ring, and to leave
GROUP_TILE_US = 0.596  # to find its group
SUM_US = 0.00019  # for each sum that goes through its output tile
SM_BYTES_PER_US = 3.64e05  # that one SM can load
MEMORY_SLOWDOWN = 1.14
SPLIT_SHARE = 1.1  # of the second pass's time
# CTAs that start before the previous kernel ends go where it left room, so some SMs get more than the mean.
UNEVEN_SHARE = 1.2
SM_REGISTERS, SCHEDULERS = 2**16, 4
SPARE_REGISTERS = 80  # of a thread, besides its sums


def tiles(tile: Tile, work: costs.Work) -> float:
    return work.token_tiles(tile.tokens) * math.ceil(work.n / tile.rows)


def time_us(config: Config, splits: int, work: costs.Work, target: Target) -> float:
    """The longest of the schedulers' work, one warp's, an SM's loads and the memory's."""
    tile, line = config.tile, _line_us(config, target)
    lines = math.ceil(work.k / LINE_K / splits / tile.teams)
    mean, resident = tiles(tile, work) * splits / target.multiprocessors, _resident_blocks(config, target)
    is_uneven = architecture(target).pdl and mean > 1 and math.ceil(mean) < resident
    on_each_sm = math.ceil(mean * UNEVEN_SHARE if is_uneven else mean)
    waves = math.ceil(on_each_sm / resident)
    finishing = SUM_US * tile.teams * tile.rows * tile.tokens + GROUP_TILE_US * config.grouped
    busy = costs.overlapped(
        on_each_sm * (lines * line * tile.warps / SCHEDULERS + finishing),
        waves * (BLOCK_US + lines * (LATENCY_US + LATENCY_SLOWDOWN * line)),
        on_each_sm * lines * config.stage_bytes / SM_BYTES_PER_US,
        MEMORY_SLOWDOWN * work.memory_us(target),
    )
    start = START_US + GROUPS_START_US * config.grouped
    start += config.expands * (EXPAND_START_US + EXPAND_BYTES * work.m * work.k / costs.rates(target).memory)
    return start + busy + (SPLIT_SHARE * second_pass.time_us(work, splits, target) if splits > 1 else 0)


def _line_us(config: Config, target: Target) -> float:
    tile, scheme = config.tile, config.scheme
    decode = DECODE_BYTES_US if scheme.weights.bytes == 1 else DECODE_NIBBLES_US
    widens = scheme.a == "fp8_e4m3" and (config.widens or not architecture(target).fp8_mma)
    rate = costs.rates(target).mma * (2 if scheme.a in ("int8", "fp8_e4m3") and not widens else 1)
    mma = MMA_SHARE * SCHEDULERS * GROUP_ROWS * tile.tokens * LINE_K / rate
    fragments = tile.tokens / 8
    converting = fragments * (PROMOTE_US * config.promotes_lines + WIDEN_US * widens)
    group = (decode if scheme.decodes else STORED_US) + mma + converting
    return BARRIER_US * tile.team_warps + fragments * TOKENS_US + tile.groups * group


def _resident_blocks(config: Config, target: Target) -> int:
    tile = config.tile
    registers = SPARE_REGISTERS + tile.groups * tile.tokens // 2 * (1 + config.promotes_lines)
    return max(
        1, min(target.shared_memory // config.shared_bytes, SM_REGISTERS // (32 * tile.warps * registers))
    )
