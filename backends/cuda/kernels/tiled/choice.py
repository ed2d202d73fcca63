"""Chooses the tiled kernel's tile and number of splits: the candidate with the least estimate.

Times are in µs, and the constants are fitted on an H100.
"""

import functools
import math
from typing import NamedTuple

from gemmcore import Problem, Target
from gemmcore.backends.cuda.archs import architecture
from gemmcore.backends.cuda.kernels import costs, second_pass
from gemmcore.backends.cuda.kernels.scheme import Scheme
from gemmcore.backends.cuda.kernels.tiled.candidates import EFFICIENCY, Candidates
from gemmcore.backends.cuda.kernels.tiled.config import Config, Tile

SPLITS = (1, 2, 4, 8, 16)
MAX_SPLIT_BLOCKS_PER_SM = 2  # unless forced, splitting stops there, which bounds the scratch memory

START_US = 2.5  # of each launch
RESULTS_PER_US = 8192  # that a CTA stores: with a short K, this favours small tiles
EXPOSED_LOADS_SLOWDOWN = 2  # of ragged loads, where an SM has no second CTA to hide them behind
# A grouped GEMM's CTAs each count the groups' tiles before their first load.
GROUPS_START_US, GROUPS_SLOWDOWN = 5.5, 1.06
# Adding up splits in a cluster, against leaving SMs idle.
CLUSTER_US, CLUSTER_SPLIT_US = 0.6, 0.3


class Plan(NamedTuple):
    """A config and its estimate."""

    time_us: float
    config: Config
    splits: int


class _Option(NamedTuple):
    """The least is the best, and ties go the same way in every process."""

    time_us: float
    tile: Tile
    splits: int


class _Order(NamedTuple):
    """The candidates that remain, and the number of splits if that is fixed."""

    candidates: Candidates
    splits: int | None


def flipped(problem: Problem) -> Problem:
    """A column-major result is the row-major one of the operands' other order."""
    if (
        problem.out.layout != "column"
        or Scheme.of(problem).scaled
        or problem.fusions
        or problem.groups
        or problem.batch_invariant
    ):
        return problem
    return problem.model_copy(update={"m": problem.n, "n": problem.m, "a": problem.b, "b": problem.a})


def plan(turing: bool, problem: Problem, target: Target) -> Plan:
    """The best plan for `flipped(problem)`, which has at most two batch dimensions."""
    problem = flipped(problem)
    every, work = Candidates.of(turing, problem), costs.Work.of(problem)
    fitting = every._replace(
        tiles=tuple(tile for tile in every.tiles if tile.shared_bytes <= target.shared_memory)
    )
    order = (
        _invariant_order(fitting, work, target)
        if problem.batch_invariant
        else _Order(fitting, 1 if problem.groups else problem.split_k)
    )
    best = _best(order, work, target)
    return Plan(best.time_us, every.config(best.tile), best.splits)


def _invariant_order(candidates: Candidates, work: costs.Work, target: Target) -> _Order:
    """One number of splits, and the tiles of one order along K, for every M."""
    tiles = candidates.tiles
    alike = dict.fromkeys(tuple(other for other in tiles if other.k_order == tile.k_order) for tile in tiles)
    orders = (
        _Order(candidates._replace(tiles=some), splits)
        for some in alike
        for splits in ((1,) if work.groups else SPLITS)
    )
    return costs.best_fixed_order(orders, work, lambda size, order: _best(order, size, target).time_us)


@functools.lru_cache(costs.PLANS_KEPT)
def _best(order: _Order, work: costs.Work, target: Target) -> _Option:
    most_blocks = MAX_SPLIT_BLOCKS_PER_SM * target.multiprocessors
    return min(
        _Option(_time_us(order.candidates, tile, splits, work, target), tile, splits)
        for tile in order.candidates.tiles
        for splits in ([order.splits] if order.splits else SPLITS)
        if order.splits or splits == 1 or splits * _tiles(tile, work) <= most_blocks
    )


def _tiles(tile: Tile, work: costs.Work) -> float:
    return work.batch * work.token_tiles(tile.rows) * math.ceil(work.n / tile.columns)


def _time_us(candidates: Candidates, tile: Tile, splits: int, work: costs.Work, target: Target) -> float:
    """The longer of the SMs' work and the memory's, and then the adding up of the splits."""
    like, slowdown = candidates.like, candidates.slowdown
    rates, tiles, sms = architecture(target).rates, _tiles(tile, work), target.multiprocessors
    stage = slowdown * tile.rows * tile.columns * tile.depth_bytes / 2 / (rates.mma * EFFICIENCY[tile])
    if like.ragged and tiles < sms:
        stage *= EXPOSED_LOADS_SLOWDOWN
    stages = math.ceil(work.k * like.element_bytes / tile.depth_bytes / splits)
    block = stages * stage + tile.rows * tile.columns / RESULTS_PER_US
    time = START_US + costs.overlapped(math.ceil(tiles * splits / sms) * block, work.memory_us(target))
    if work.groups:
        time = GROUPS_START_US + GROUPS_SLOWDOWN * time
    if not like.is_one_launch(splits, target):
        return time + second_pass.time_us(work, splits, target)
    return time + (CLUSTER_US + CLUSTER_SPLIT_US * splits if splits > 1 else 0)
