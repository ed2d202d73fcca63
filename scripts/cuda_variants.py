"""The ways in which the CUDA kernels could run a problem, each with its launch and its estimate."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import gemmcore
from gemmcore import Launch, Problem, Target
from gemmcore.backends.cuda.kernels import activations, costs, family, hopper, tiled_quant
from gemmcore.backends.cuda.kernels.hopper import candidates, estimate
from gemmcore.backends.cuda.kernels.hopper import choice as hopper_choice
from gemmcore.backends.cuda.kernels.tiled_quant import choice as tiled_choice
from gemmcore.backends.cuda.kernels.tiled_quant import estimate as tiled_estimate

RULED = ("cuda.gemv", "cuda.decode", "torch.cublaslt", "torch.scaled_mm")


class Variant(NamedTuple):
    """One tile and number of splits."""

    name: str
    build: Callable[[Problem, Target], Launch]
    estimate_us: Callable[[], float]


def _with_steps(
    own: family.Family, config: object, build: Callable[[Problem, Target], Launch]
) -> Callable[[Problem, Target], Launch]:
    return functools.partial(family.build, own._replace(config=lambda problem, target: config, build=build))


def _after_quantizing(own: Callable[[], float], problem: Problem, target: Target) -> Callable[[], float]:
    first = activations.time_us(problem, target)
    return lambda: first + own()


def _is_plausible(tokens: int, work: costs.Work) -> bool:
    """Whether a tile of so many tokens is worth timing."""
    mean = work.m / (work.groups or 1)
    return min(mean / 4, 64) <= tokens <= max(16, 3 * mean)


def _build_hopper(plan: hopper_choice.Plan, problem: Problem, target: Target) -> Launch:
    return hopper.build_plans([plan], problem, target)


def on_hopper(problem: Problem, target: Target) -> Iterator[Variant]:
    """Those of `cuda.hopper` and `cuda.hopper_quant`."""
    kind, work, store_us = candidates.prototype(problem), costs.Work.of(problem), estimate.store_us(problem)
    order = hopper_choice.Order(1 if problem.groups else None)
    for config, splits in hopper_choice.options(kind, work, target, order):
        if not config.decodes or _is_plausible(config.extents.a, work):
            rows, columns = config.in_order(*config.extents)
            name = f"hopper {rows}x{columns}{'s' * config.swapped} t{config.teams} /{splits}"
            build = functools.partial(_build_hopper, hopper_choice.Plan(0, config, splits))
            own = functools.partial(
                estimate.time_us, config, splits, work, target, store_us=store_us, quantizes_first=False
            )
            time = _after_quantizing(own, problem, target)
            yield Variant(name, _with_steps(hopper.FAMILY, config, build), time)


def tiled(problem: Problem, target: Target) -> Iterator[Variant]:
    """Those of `cuda.tiled_quant`."""
    like, work = tiled_choice.prototype(problem, target), costs.Work.of(problem)
    order = tiled_choice.Order(1 if problem.groups else None)
    for config, splits in tiled_choice.options(like, work, target, order):
        if _is_plausible(config.tile.tokens, work):
            build = functools.partial(tiled_quant.build_config, config, splits)
            yield Variant(
                f"tiled {'x'.join(map(str, config.tile))}{' expanded' * config.expands} /{splits}",
                _with_steps(tiled_quant.FAMILY, config, build),
                _after_quantizing(
                    functools.partial(tiled_estimate.time_us, config, splits, work, target), problem, target
                ),
            )


def whole_kernels(problem: Problem, target: Target) -> Iterator[Variant]:
    """The kernels that choose their configs by rules, and the library."""
    for name, kernel in gemmcore.kernels().items():
        if name.startswith(RULED) and kernel.estimate and not kernel.support.refusals(problem, target):
            yield Variant(name, kernel.build, functools.partial(kernel.estimate, problem, target))


def variants(problem: Problem, target: Target) -> Iterator[Variant]:
    """All that could take a problem on Hopper."""
    yield from on_hopper(problem, target)
    if problem.is_quantized:
        yield from tiled(problem, target)
    yield from whole_kernels(problem, target)
