"""Chooses the tile and the number of splits for quantised weights: the candidate with the least estimate."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from gemmcore import Problem, Target
from gemmcore.backends.cuda.archs import architecture
from gemmcore.backends.cuda.kernels import costs
from gemmcore.backends.cuda.kernels.scheme import Scheme, is_blocked
from gemmcore.backends.cuda.kernels.tiled_quant.config import LINE_K, Config, Tile
from gemmcore.backends.cuda.kernels.tiled_quant.estimate import tiles, time_us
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
    Tile(64, 2, 4, 1),
    Tile(64, 2, 8, 1),
)
MIN_STAGES, MAX_STAGES = 2, 4
MIN_WARPS = 8  # on an SM, to hide latencies: a CTA of one smaller team leaves room for another
SPLITS = (1, 2, 3, 4, 8)
MAX_SPLIT_BLOCKS_PER_SM = 2  # unless forced, splitting stops there, which bounds the scratch memory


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
    """A config with no tile yet, and with every option that the problem allows."""
    scheme, gpu = Scheme.of(problem), architecture(target)
    is_fp8 = scheme.a == "fp8_e4m3"
    # FP8 tensor cores are not exact enough for an fp32 result.
    widens = is_fp8 and (problem.out.format == "fp32" or not gpu.fp8)
    return Config(
        scheme,
        fragments=problem.b.is_repacked,
        scaled_tokens=is_blocked(problem.multiplied_a),
        widens=widens,
        # That changes the order of the sum.
        expands=is_fp8 and (widens or not gpu.fp8_mma) and not problem.batch_invariant,
        grouped=bool(problem.groups),
        functions=Functions.of(problem),
    )


@functools.lru_cache(costs.PLANS_KEPT)
def candidates(like: Config, target: Target) -> tuple[Config, ...]:
    """Those that fit the registers and the shared memory."""
    found = tuple(_fitting(like._replace(expands=False), target))
    if like.expands:
        found += tuple(_fitting(like._replace(scheme=like.scheme._replace(a="fp16"), widens=False), target))
    return found


def _fitting(like: Config, target: Target) -> Iterator[Config]:
    scheme = like.scheme
    most_groups = (
        4 if like.fragments or not (scheme.weights.group or scheme.blocked) else 2 if scheme.blocked else 1
    )
    for tile in TILES:
        if tile.groups > most_groups or tile.groups * tile.tokens > _most_sums(like):
            continue
        config = like._replace(tile=tile)
        room = target.shared_memory // (max(1, MIN_WARPS // tile.warps) if tile.teams == 1 else 1)
        config = config._replace(stages=max(MIN_STAGES, min(MAX_STAGES, room // config.stage_bytes)))
        if config.shared_bytes <= target.shared_memory:
            yield config


def _most_sums(like: Config) -> float:
    """Groups times tokens, where a warp needs a second set of accumulators. More would spill."""
    scheme = like.scheme
    has_fp8_mma = scheme.a == "fp8_e4m3" and not like.widens  # for which some GPUs take further registers
    if scheme.blocked and not (like.grouped or has_fp8_mma):
        return 128
    if like.grouped and 0 < scheme.block(like.fragments) < LINE_K:  # a line has several scales as well
        return 32
    return 64 if like.promotes_lines or scheme.block(False) else math.inf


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
    every = [each for each in candidates(like, target) if order.teams in (None, each.tile.teams)]
    return (
        (config, splits)
        for config in work.suited(every, lambda each: (each.tile.tokens, each.tile.rows), target)
        for splits in ([order.splits] if order.splits else SPLITS)
        if order.splits or splits == 1 or splits * tiles(config.tile, work) <= most_blocks
    )
