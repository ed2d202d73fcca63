"""Chooses the Hopper kernel's config and number of splits: the candidate with the least estimate."""

import functools
import heapq
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from gemmcore import Problem, Target
from gemmcore.backends.cuda.kernels import costs
from gemmcore.backends.cuda.kernels.hopper import estimate
from gemmcore.backends.cuda.kernels.hopper.candidates import MANY_TOKENS, Prototype, candidates, prototype
from gemmcore.backends.cuda.kernels.hopper.config import Config
from gemmcore.backends.cuda.kernels.scheme import SCALE_BLOCK

SPLITS = (1, 2, 3, 4, 6)
# Each CTA of a cluster adds the others' accumulators to its own, so with more the order depends on the row.
INVARIANT_SPLITS = (1, 2)
INVARIANT_TEAMS = {1, 2}
MAX_TILE_RESULTS = 128 * 256  # of the largest candidate
MIN_STAGES = 3  # with fewer, loads no longer hide behind the multiplication
# A second launch for the last wave must save this much, and the GEMM must hide the host's time for it.
TAIL_US, MIN_TAILED_US = 1.5, 40
TRIED_HEADS = 3  # the quickest configs for the whole waves: each costs a search for its tail


class Plan(NamedTuple):
    """A candidate and its estimate. The least is the best, and ties go the same way in every process."""

    time_us: float
    config: Config
    splits: int
    first: int = 0
    outputs: int = 0
    """If it takes only a part of N: so many outputs, from the `first` on."""


class Order(NamedTuple):
    """What decides the order in which K is added up. None leaves it to the estimates."""

    splits: int | None
    teams: int | None = None


def plans(problem: Problem, target: Target) -> tuple[Plan, ...]:
    """The best launches for a problem with at most one batch dimension."""
    kind, work = prototype(problem), costs.Work.of(problem)
    if problem.batch_invariant:
        order = _invariant_order(kind, work, target)
    else:
        order = Order(splits=1 if problem.ready_rows or problem.groups else problem.split_k)
    question = kind, estimate.store_us(problem), work, target, order
    # If a second launch were refused, the next kernel would find an epilogue's tensor partly overwritten.
    has_tensors = kind.like.functions.counts()[0]
    if has_tensors or problem.batch or problem.groups or problem.ready_rows or kind.like.quantizes:
        return (_best(*question),)
    return _with_tail(*question)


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
def _with_tail(
    kind: Prototype, store_us: float, work: costs.Work, target: Target, order: Order
) -> tuple[Plan, ...]:
    """A last wave of tiles can leave most SMs idle. Then a second launch takes it, with a plan of its own."""
    whole = _best(kind, store_us, work, target, order)
    if whole.splits > 1 or whole.time_us < MIN_TAILED_US:
        return (whole,)
    heads = _whole_waves(kind, store_us, work, target, order)
    found: list[tuple[float, tuple[Plan, ...]]] = [(whole.time_us - TAIL_US, (whole,))]
    for head in heapq.nsmallest(TRIED_HEADS, heads, lambda each: (each.time_us / each.outputs, each)):
        if head.time_us * work.n / head.outputs < min(found)[0]:
            rest = work.n - head.outputs
            tail = _best(kind, store_us, work._replace(n=rest), target, order)
            found.append(
                (head.time_us + tail.time_us, (head, tail._replace(first=head.outputs, outputs=rest)))
            )
    return min(found)[1]


def _whole_waves(
    kind: Prototype, store_us: float, work: costs.Work, target: Target, order: Order
) -> Iterator[Plan]:
    """Each config on as many outputs as fill its waves, up to the edge of a block of scales."""
    for config, splits in options(kind, work, target, order._replace(splits=1)):
        in_waves = estimate.blocks(config, splits, work) // target.multiprocessors * target.multiprocessors
        outputs = int(in_waves // work.token_tiles(config.extents.a)) * config.extents.b
        if config.scheme.blocked:
            outputs -= outputs % math.lcm(config.extents.b, SCALE_BLOCK * config.epilogue.sides)
        if 0 < outputs < work.n:
            own = work._replace(n=outputs)
            time = estimate.time_us(config, splits, own, target, store_us=store_us, quantizes_first=False)
            yield Plan(time, config, splits, outputs=outputs)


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
        if splits * work.m * work.n > most * MAX_TILE_RESULTS:
            break
        configs = [each for each in _fitting(kind, m, splits, target) if order.teams in (None, each.teams)]
        if kind.like.decodes:
            configs = work.suited(configs, lambda each: each.extents, target)
        for config in configs:
            if estimate.blocks(config, splits, work) <= most:
                yield config, splits


@functools.lru_cache(costs.PLANS_KEPT)
def _fitting(kind: Prototype, m: int, splits: int, target: Target) -> tuple[Config, ...]:
    every = candidates(kind, m, splits)
    return tuple(each for each in every if each.storage(splits).lines_that_fit(target) >= MIN_STAGES)
