"""A layer of experts in four launches: route.hip, two grouped GEMMs, and combine.hip.

`quantize_a` and act-order add their launch before each GEMM. Nothing waits for the host.
"""

import math
from types import ModuleType
from typing import Any

import torch

from gemmcore import GemmSpec, Launch, Problem, Target
from gemmcore.backends.rocm.formats import FORMATS
from gemmcore.backends.rocm.kernels import common, costs, decode, tiled
from gemmcore.backends.rocm.kernels.epilogue import FLOAT_TYPES
from gemmcore.backends.rocm.runtime.launch import launcher
from gemmcore.backends.rocm.runtime.program import Program
from gemmcore.formats import named
from gemmcore.jit import I32, I64, PLAIN, POINTER, Struct
from gemmcore.plugin import by_token_steps

STEP_ELEMENTS = 2**28  # tokens go in steps, so that no temporary has more
MAX_STEP_PAIRS = 2**19
ROUTING_WORKGROUPS_PER_CU = 2
PAIRS_PER_WORKGROUP = 4  # of the routing launch, at least: its waves each copy one

ROUTE = Struct(
    x=POINTER,
    x_stride=I64,
    **dict.fromkeys(("ids", "sorted", "ends", "places"), POINTER),
    **dict.fromkeys(("ids_are_wide", "copies_unused", "pairs", "top_k", "experts", "k"), I32),
)
COMBINE = Struct(
    **dict.fromkeys(("results", "places", "weights", "out"), POINTER),
    out_stride=I64,
    **dict.fromkeys(("weight_type", "top_k", "vectors"), I32),
)


def route_program() -> Program:
    return common.program("route", common.THREADS, ROUTE, PLAIN, kThreads=common.THREADS)


def combine_program(format: str) -> Program:
    return common.program(
        "combine", common.THREADS, COMBINE, PLAIN, Format=FORMATS[format], kThreads=common.THREADS
    )


def _step(problem: Problem) -> Problem:
    """The problem of the first step of tokens."""
    assert problem.moe
    if problem.a_scale == "tensor":  # which depends on every token
        return problem
    pairs = min(MAX_STEP_PAIRS, STEP_ELEMENTS // max(problem.n, problem.k))
    return problem.model_copy(update={"m": min(problem.m, max(1, pairs // problem.moe.top_k))})


def _family(stage: Problem, target: Target) -> ModuleType:
    """For batch invariance, the same at every M."""
    return (
        decode
        if stage.batch_invariant
        else min((decode, tiled), key=lambda each: each.estimate(stage, target))
    )


def choose_config(problem: Problem, target: Target) -> tuple[object, ...]:
    assert problem.moe
    stages = (_family(each, target).choose_config(each, target) for each in _step(problem).stages)
    return (*stages, problem.moe.ids, problem.moe.weights)


def estimate(problem: Problem, target: Target) -> float:
    return 2 * costs.LAUNCH_US + sum(
        float(_family(each, target).estimate(each, target)) for each in problem.stages
    )


def scratch(problem: Problem, target: Target) -> int:
    first, second = _step(problem).stages
    rows = first.m * ((2 * first.k + second.k) * named(problem.a.format).dtype.itemsize + 4)
    own = max(int(_family(each, target).scratch(each, target)) for each in (first, second))
    return rows + 4 * (problem.groups or 0) + own


def build(problem: Problem, target: Target) -> Launch:
    return by_token_steps(lambda step: _build_step(step, target), _step(problem).m, problem)


def _build_step(problem: Problem, target: Target) -> Launch:
    assert problem.moe and problem.groups
    moe, experts, (first, second) = problem.moe, problem.groups, problem.stages
    multiply = [_family(each, target).build(each, target) for each in (first, second)]
    pairs, vectors = first.m, problem.k * 2 // common.VECTOR_BYTES
    room = ROUTING_WORKGROUPS_PER_CU * target.multiprocessors
    shares = max(1, min(room, pairs // PAIRS_PER_WORKGROUP) // experts)
    route = launcher(route_program(), target, [experts + 1, shares])
    combine = launcher(
        combine_program(problem.a.format), target, [problem.m, math.ceil(vectors / common.THREADS)]
    )
    pack_route = ROUTE.packer(
        ids_are_wide=moe.ids == "int64",
        copies_unused=problem.a_scale == "tensor",  # that scale is over all of x
        pairs=pairs,
        top_k=moe.top_k,
        experts=experts,
        k=problem.k,
    )
    pack_combine = COMBINE.packer(
        weight_type=FLOAT_TYPES[named(moe.weights).dtype], top_k=moe.top_k, vectors=vectors
    )

    def launch(spec: Any, out: torch.Tensor) -> None:
        x, ids, weights = spec.a, spec.expert_ids, spec.expert_weights
        rows, hidden, results = (x.new_empty((pairs, width)) for width in (problem.k, second.k, problem.k))
        ends, places = (x.new_empty(size, dtype=torch.int32) for size in (experts, pairs))
        scales = spec.a_scale.flatten().expand(2) if problem.a_scale == "static" else (spec.a_scale,) * 2
        options = {"offsets": ends, "quantize_a": problem.quantize_a}

        pointers = {"ids": ids.data_ptr(), "sorted": rows.data_ptr(), "ends": ends.data_ptr()}
        packed = pack_route(x=x.data_ptr(), x_stride=x.stride(0), places=places.data_ptr(), **pointers)
        route(packed, x, ids, rows, ends, places)
        multiply[0](
            GemmSpec(rows, spec.b, spec.bias, epilogue=spec.epilogue, a_scale=scales[0], **options), hidden
        )
        multiply[1](GemmSpec(hidden, spec.down, spec.down_bias, a_scale=scales[1], **options), results)
        pointers = {"results": results.data_ptr(), "places": places.data_ptr(), "weights": weights.data_ptr()}
        combine(
            pack_combine(out=out.data_ptr(), out_stride=out.stride(0), **pointers),
            results,
            places,
            weights,
            out,
        )

    return launch
