"""Chooses the tile and the number of splits for quantised weights: the candidate with the least estimate.

Times are in µs, and the constants are fitted on an H100.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from gemmcore import Problem, Target
from gemmcore.backends.cuda.archs import architecture
from gemmcore.backends.cuda.kernels import costs, second_pass
from gemmcore.backends.cuda.kernels.scheme import Scheme, is_blocked
from gemmcore.backends.cuda.kernels.tiled_quant.config import GROUP_ROWS, LINE_K, Config, Tile
from gemmcore.jit import Functions

TILES = (
    *(Tile(tokens, 1, 2, 4) for tokens in (8, 16)),
    *(Tile(tokens, 2, 1, 8) for tokens in (8, 16)),
    *(Tile(tokens, 2, 2, 4) for tokens in (8, 16, 32, 64)),
    *(Tile(tokens, 2, 4, 2) for tokens in (8, 16, 32, 64)),
    Tile(16, 1, 4, 1),
    Tile(16, 1, 4, 4),
    Tile(16, 2, 8, 1),
    Tile(32, 2, 1, 4),
    Tile(32, 4, 2, 4),
    Tile(64, 1, 8, 1),
    Tile(64, 2, 8, 1),
)
MIN_STAGES, MAX_STAGES = 2, 4
MAX_PROMOTED_SUMS = 64  # groups times tokens, which leaves registers for a second set of accumulators
SPLITS = (1, 2, 3, 4, 8)
MAX_SPLIT_BLOCKS_PER_SM = 2  # unless forced, splitting stops there, which bounds the scratch memory

START_US = 0.567
# One line of one warp, in the time of its scheduler. These trade the reuse in a large tile against more CTAs.
LOOP_US = 0.0279
DECODE_NIBBLES_US = 0.0833  # for each group of rows
DECODE_BYTES_US = 0.108
STORED_US = 0.0915  # where nothing is decoded
TOKENS_US = 0.0182  # to load 8 tokens
PROMOTE_US = 0.0104  # for each group and 8 tokens
WIDEN_US = 0.00616  # likewise, where FP8 operands become fp16
MMA_SHARE = 0.782  # of the time that the architecture's rate gives
# The same where a scheduler has too few warps to hide their latencies.
LATENCY_US = 0.0581
LATENCY_SLOWDOWN = 1.15
# A CTA.
BLOCK_US = 2.88  # to fill its ring, and to leave
SUM_US = 0.000155  # for each sum that goes through its output tile
SM_BYTES_PER_US = 8.36e04  # that one SM can load
MEMORY_SLOWDOWN = 1.16
SPLIT_SHARE = 1.01  # of the second pass's time, which PDL partly hides
SM_REGISTERS, SCHEDULERS = 2**16, 4
SPARE_REGISTERS = 80  # of a thread, besides its sums


class Plan(NamedTuple):
    """A candidate and its estimate. The least is the best, and ties go the same way in every process."""

    time_us: float
    tile: Tile
    splits: int
    config: Config


class Order(NamedTuple):
    """What decides the order in which K is added up. None leaves it to the estimates."""

    splits: int | None
    teams: int | None = None


def prototype(problem: Problem, target: Target) -> Config:
    """A config with no tile yet. FP8 tensor cores are not exact enough for an fp32 result."""
    scheme = Scheme.of(problem)
    return Config(
        scheme,
        fragments=problem.b.is_repacked,
        scaled_tokens=is_blocked(problem.multiplied_a),
        widens=scheme.a == "fp8_e4m3" and (problem.out.format == "fp32" or not architecture(target).fp8),
        grouped=bool(problem.groups),
        functions=Functions.of(problem),
    )


def candidates(like: Config, target: Target) -> Iterator[Config]:
    """Those that fit the registers and the shared memory."""
    scheme = like.scheme
    most_groups = (
        4 if like.fragments or not (scheme.weights.group or scheme.blocked) else 2 if scheme.blocked else 1
    )
    promotes = like.promotes_lines or scheme.block(False)
    # A group's place and a line's several scales of plain weights take further registers.
    is_tight = like.grouped and 0 < scheme.block(like.fragments) < LINE_K
    most_sums = MAX_PROMOTED_SUMS // (2 if is_tight else 1) if promotes else math.inf
    for tile in TILES:
        if tile.groups > most_groups or tile.groups * tile.tokens > most_sums:
            continue
        config = like._replace(tile=tile)
        config = config._replace(stages=min(MAX_STAGES, target.shared_memory // config.stage_bytes))
        if config.stages >= MIN_STAGES and config.shared_bytes <= target.shared_memory:
            yield config


def plan(problem: Problem, target: Target) -> Plan:
    like, work = prototype(problem, target), costs.Work.of(problem)
    order = Order(1 if problem.groups else problem.split_k)
    if problem.batch_invariant:
        teams = dict.fromkeys(each.tile.teams for each in candidates(like, target))
        orders = (Order(splits, each) for splits in ((1,) if work.groups else SPLITS) for each in teams)
        order = costs.best_fixed_order(
            orders, work, lambda size, each: _best(like, size, target, each).time_us
        )
    return _best(like, work, target, order)


@functools.lru_cache(costs.PLANS_KEPT)
def _best(like: Config, work: costs.Work, target: Target, order: Order) -> Plan:
    every = options(like, work, target, order)
    return min(
        Plan(time_us(config, splits, work, target), config.tile, splits, config) for config, splits in every
    )


def options(like: Config, work: costs.Work, target: Target, order: Order) -> Iterator[tuple[Config, int]]:
    """The configs and splits to choose among."""
    most_blocks = MAX_SPLIT_BLOCKS_PER_SM * target.multiprocessors
    return (
        (config, splits)
        for config in candidates(like, target)
        if order.teams in (None, config.tile.teams)
        for splits in ([order.splits] if order.splits else SPLITS)
        if order.splits or splits == 1 or splits * tiles(config.tile, work) <= most_blocks
    )


def tiles(tile: Tile, work: costs.Work) -> float:
    return work.token_tiles(tile.tokens) * math.ceil(work.n / tile.rows)


def time_us(config: Config, splits: int, work: costs.Work, target: Target) -> float:
    """The longest of the schedulers' work, one warp's, an SM's loads and the memory's."""
    tile, line = config.tile, _line_us(config, target)
    lines = math.ceil(work.k / LINE_K / splits / tile.teams)
    on_each_sm = math.ceil(tiles(tile, work) * splits / target.multiprocessors)
    waves = math.ceil(on_each_sm / _resident_blocks(config, target))
    finishing = SUM_US * tile.teams * tile.rows * tile.tokens
    busy = costs.overlapped(
        on_each_sm * (lines * line * tile.warps / SCHEDULERS + finishing),
        waves * (BLOCK_US + lines * (LATENCY_US + LATENCY_SLOWDOWN * line)),
        on_each_sm * lines * config.stage_bytes / SM_BYTES_PER_US,
        MEMORY_SLOWDOWN * work.memory_us(target),
    )
    return START_US + busy + (SPLIT_SHARE * second_pass.time_us(work, splits, target) if splits > 1 else 0)


def _line_us(config: Config, target: Target) -> float:
    tile, scheme = config.tile, config.scheme
    decode = (DECODE_NIBBLES_US, DECODE_BYTES_US)[scheme.weights.bytes == 1] if scheme.decodes else STORED_US
    is_quick = scheme.a == "int8" or (
        scheme.a == "fp8_e4m3" and architecture(target).fp8_mma and not config.widens
    )
    mma = (
        MMA_SHARE * SCHEDULERS * GROUP_ROWS * tile.tokens * LINE_K / costs.rates(target).mma / (1 + is_quick)
    )
    fragments = tile.tokens / 8
    return (
        LOOP_US
        + fragments * TOKENS_US
        + tile.groups
        * (
            decode
            + mma
            + PROMOTE_US * fragments * config.promotes_lines
            + WIDEN_US * fragments * (scheme.a == "fp8_e4m3" and not is_quick)
        )
    )


def _resident_blocks(config: Config, target: Target) -> int:
    tile = config.tile
    registers = SPARE_REGISTERS + tile.groups * tile.tokens // 2 * (1 + config.promotes_lines)
    return max(
        1, min(target.shared_memory // config.shared_bytes, SM_REGISTERS // (32 * tile.warps * registers))
    )
