"""A layer of experts for any number of tokens, around two grouped GEMMs.

The launches are: a sort of the pairs' indices; a copy of each token to its rows, quantised if asked;
the first GEMM, with the activation; any quantiser; the second GEMM; and the weighted sum. None waits for
the host.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gemmcore import Launch, Problem, Target
from gemmcore.backends.cuda.archs import architecture
from gemmcore.backends.cuda.kernels import activations, costs, family
from gemmcore.backends.cuda.kernels.family import Family
from gemmcore.backends.cuda.kernels.moe.routing import ROUTING, down_spec, routing_packer
from gemmcore.backends.cuda.kernels.scheme import FORMATS
from gemmcore.backends.cuda.runtime import Program, include, launcher
from gemmcore.jit import I32, I64, POINTER, U32, ConfigValue, Struct
from gemmcore.plugin import by_token_steps, token_bucket

MAX_STEP_BYTES = 2**31
"""Tokens go in steps, so that the rows between the launches take no more than this."""
MAX_STEP_PAIRS = 2**18
"""Nor has a step more pairs than this, as the sort keeps a bit for each in shared memory."""
RUN = 8  # values in a vector
SORT_THREADS, COMBINE_THREADS = 1024, 128
SMALL_LAUNCH_US = 2  # for each of the launches besides the GEMMs

SORT = Program(
    include("moe/sort.cu"),
    "SortPairs<Config>",
    SORT_THREADS,
    Struct(routing=ROUTING, ends=POINTER, rows=POINTER, pairs=U32),
    config={"kThreads": SORT_THREADS},
)
COMBINE_ARGUMENTS = Struct(
    routing=ROUTING, rows=POINTER, products=POINTER, out=POINTER, out_stride=I64, vectors=I32
)

FamilyOf = Callable[[Problem], Family]
"""The family that takes one of the grouped GEMMs."""


class Configs(NamedTuple):
    gate_up: Any
    down: Any


def combine_program(format: str, top_k: int) -> Program:
    config: dict[str, ConfigValue] = {
        "Format": FORMATS[format].type,
        "kThreads": COMBINE_THREADS,
        "kTopK": top_k,
    }
    return Program(
        include("moe/combine.cu"), "Combine<Config>", COMBINE_THREADS, COMBINE_ARGUMENTS, config=config
    )


def _step(problem: Problem) -> int:
    """The tokens that the GEMMs have room for. Rounded up, so that all M of a bucket get the same configs."""
    assert problem.moe
    pairs = min(MAX_STEP_PAIRS, MAX_STEP_BYTES // _row_bytes(problem))
    return min(token_bucket(problem.m), max(1, pairs // problem.moe.top_k))


def _row_bytes(problem: Problem) -> int:
    """Copied, activated and multiplied, and an index."""
    return 2 * (2 * problem.k + problem.stages[0].out_n) + 4


def stages(problem: Problem) -> tuple[Problem, ...]:
    return problem.model_copy(update={"m": _step(problem)}).stages


def config(family_of: FamilyOf, problem: Problem, target: Target) -> Configs:
    return Configs(*(family.config(family_of(each), each, target) for each in stages(problem)))


def estimate_us(family_of: FamilyOf, problem: Problem, target: Target) -> float:
    both = stages(problem)
    moved = 2 * 2 * both[0].m * problem.k / costs.rates(target).memory
    step = (
        3 * SMALL_LAUNCH_US + moved + sum(family.estimate_us(family_of(each), each, target) for each in both)
    )
    return math.ceil(token_bucket(problem.m) / _step(problem)) * step


def scratch_bytes(family_of: FamilyOf, problem: Problem, target: Target) -> int:
    both = stages(problem)
    own = both[0].m * _row_bytes(problem) + 4 * (problem.groups or 0)
    return own + max(family.scratch_bytes(family_of(each), each, target) for each in both)


def build(family_of: FamilyOf, problem: Problem, target: Target) -> Launch:
    step, (first, second) = _step(problem), stages(problem)
    build_first = family.build_gated if _scatter_quantizes(first) else family.build
    multiply = build_first(family_of(first), first, target), family.build(family_of(second), second, target)
    return by_token_steps(lambda own: _build_step(own, first, *multiply, target), step, problem)


def _scatter_quantizes(first: Problem) -> bool:
    return bool(first.quantize_a) and not family.needs_floats(first)


def _build_step(problem: Problem, first: Problem, gate_up: Launch, down: Launch, target: Target) -> Launch:
    assert problem.moe and problem.groups
    top_k, experts, room, pdl = problem.moe.top_k, problem.groups, first.m, architecture(target).pdl
    vectors, pack_routing = problem.k // RUN, routing_packer(problem)
    sort = launcher(SORT, target, (experts + 1,), 4 * math.ceil(room / 32), pdl=pdl)
    copy = activations.converter if _scatter_quantizes(first) else activations.scatterer
    scatter = copy(first, target, pdl, activations.Copies(problem.m, top_k))
    assert scatter
    combine = launcher(
        combine_program(problem.a.format, top_k),
        target,
        (problem.m, math.ceil(vectors / COMBINE_THREADS)),
        pdl=pdl,
    )
    pack_sort = SORT.arguments.packer(pairs=problem.m * top_k)
    pack_combine = COMBINE_ARGUMENTS.packer(vectors=vectors)
    activated_shape, products_shape = (room, first.out_n), (room, problem.k)

    def launch(spec: Any, out: torch.Tensor) -> None:
        indices, routing = out.new_empty(experts + room, dtype=torch.int32), pack_routing(spec)
        ends, rows = indices[:experts], indices.data_ptr() + 4 * experts
        sort(pack_sort(routing=routing, ends=indices.data_ptr(), rows=rows))
        activated, products = out.new_empty(activated_shape), out.new_empty(products_shape)
        gate_up(spec.replace(a=scatter(spec.a, spec.a_scale, rows), offsets=ends), activated)
        down(down_spec(spec, activated).replace(offsets=ends), products)
        combine(
            pack_combine(
                routing=routing,
                rows=rows,
                products=products.data_ptr(),
                out=out.data_ptr(),
                out_stride=out.stride(0) // RUN,
            )
        )

    return launch
