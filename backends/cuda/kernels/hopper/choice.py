"""Chooses the Hopper kernel's config and number of splits: the candidate with the least estimate."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from gemmcore import Problem, Target
from gemmcore.backends.cuda.kernels import costs
from gemmcore.backends.cuda.kernels.hopper import estimate
from gemmcore.backends.cuda.kernels.hopper.candidates import MANY_TOKENS, Prototype, candidates, prototype
from gemmcore.backends.cuda.kernels.hopper.config import Config

SPLITS = (1, 2, 3, 4, 6)
# Each CTA of a cluster adds the others' accumulators to its own, so with more the order depends on the row.
INVARIANT_SPLITS = (1, 2)
INVARIANT_TEAMS = {1, 2}
MIN_STAGES = 3  # with fewer, loads no longer hide behind the multiplication


class Plan(NamedTuple):
    """A candidate and its estimate. The least is the best, and ties go the same way in every process."""

    time_us: float
    config: Config
    splits: int


class Order(NamedTuple):
    """What decides the order in which K is added up. None leaves it to the estimates."""

    splits: int | None
    teams: int | None = None


def plan(problem: Problem, target: Target) -> Plan:
    """The best plan for a problem with at most one batch dimension."""
    kind, work = prototype(problem), costs.Work.of(problem)
    if problem.batch_invariant:
        order = _invariant_order(kind, work, target)
    else:
        order = Order(splits=1 if problem.ready_rows or problem.groups else problem.split_k)
    return _best(kind, estimate.store_us(problem), work, target, order)


def _invariant_order(kind: Prototype, work: costs.Work, target: Target) -> Order:
    """The tile's size has no say in a sum. Nor may the result's layout, which changes with M."""
    any_result = kind._replace(like=kind.like._replace(tma_store=False))
    teams = {each.teams for each in candidates(any_result, MANY_TOKENS, 1)} & INVARIANT_TEAMS
    return costs.best_fixed_order(
        (
            Order(splits, each)
            for splits in ((1,) if work.groups else INVARIANT_SPLITS)
            for each in sorted(teams)
        ),
        work,
        lambda size, order: _best(any_result, estimate.TYPICAL_STORE_US, size, target, order).time_us,
    )


@functools.lru_cache(costs.PLANS_KEPT)
def _best(kind: Prototype, store_us: float, work: costs.Work, target: Target, order: Order) -> Plan:
    def timed(config: Config, splits: int) -> Plan:
        first = kind.like.quantizes and not config.quantizes
        time = estimate.time_us(config, splits, work, target, store_us=store_us, quantizes_first=first)
        return Plan(time, config, splits)

    return min(itertools.starmap(timed, options(kind, work, target, order)))


def options(kind: Prototype, work: costs.Work, target: Target, order: Order) -> Iterator[tuple[Config, int]]:
    """The configs and splits to choose among. Unless forced, K is split only to fill idle SMs."""
    m = min(work.m // (work.groups or 1), MANY_TOKENS)
    for splits in [order.splits] if order.splits else SPLITS:
        most = math.inf if splits == 1 or order.splits else target.multiprocessors
        for config in _fitting(kind, m, splits, target):
            if order.teams in (None, config.teams) and estimate.blocks(config, splits, work) <= most:
                yield config, splits


@functools.lru_cache(costs.PLANS_KEPT)
def _fitting(kind: Prototype, m: int, splits: int, target: Target) -> tuple[Config, ...]:
    every = candidates(kind, m, splits)
    return tuple(each for each in every if each.storage(splits).lines_that_fit(target) >= MIN_STAGES)
