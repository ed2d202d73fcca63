"""The launch that some problems need before their product: quantising `a`, or putting it in act-order."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from gemmcore import GemmSpec, Launch, Operand, Problem, Target
from gemmcore.backends.rocm.kernels import common, costs, quantizer, tokens
from gemmcore.backends.rocm.runtime.launch import launcher
from gemmcore.jit import I32, I64, PLAIN, POINTER, Struct

Build = Callable[[Problem, Target], Launch]


class Prologue(NamedTuple):
    """As part of a config, so that each way is checked apart."""

    source: str
    a_scale: str | None

    @classmethod
    def of(cls, problem: Problem) -> "Prologue | None":
        if not (problem.quantize_a or problem.b.is_ordered):
            return None
        return cls(problem.a.format, problem.a_scale if problem.quantize_a else None)


def after(problem: Problem, target: Target) -> Problem:
    """The problem that the product sees."""
    if not Prologue.of(problem):
        return problem
    a = (
        quantizer.native_a(problem, target)
        if problem.quantize_a
        else Operand(format=problem.a.format, scale=problem.a.scale)
    )
    return problem.model_copy(update={"a": a, "quantize_a": None, "a_scale": "row"})


def built(build: Build, problem: Problem, target: Target) -> Launch:
    """The prologue, if there is one, and then what `build` makes of the rest."""
    rest = after(problem, target)
    launch = build(rest, target)
    if problem.b.is_ordered:
        launch = _reordering(launch, problem, target)
    return quantizer.quantizing_to(rest.a, launch, problem, target)


def scratch(problem: Problem) -> int:
    if not Prologue.of(problem):
        return 0
    return costs.nbytes(problem.multiplied_a, problem.m, problem.k) + 4 * problem.m  # and the rows' maxima


def _reordering(multiply: Launch, problem: Problem, target: Target) -> Launch:
    """By csrc_hip/kernels/reorder.hip."""
    grouped = problem.kind == "grouped"
    arguments = Struct(
        a=POINTER,
        a_stride=I64,
        out=POINTER,
        order=POINTER,
        order_member_stride=I64,
        order_stride=I64,
        tokens=tokens.struct(grouped),
        k=I32,
    )
    policy = "GroupedTokens" if grouped else "BatchedTokens"
    program = common.program(
        "reorder", common.THREADS, arguments, PLAIN, Tokens=policy, kThreads=common.THREADS
    )
    start, pack, slots = (
        launcher(program, target, [problem.m]),
        arguments.packer(k=problem.k),
        tokens.packer(problem, 1),
    )

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        x, order = spec.a, spec.b.parts["order"]
        reordered = x.new_empty(x.shape)
        packed = pack(
            a=x.data_ptr(),
            a_stride=x.stride(0),
            out=reordered.data_ptr(),
            order=order.data_ptr(),
            order_member_stride=order.stride(0) if grouped else 0,
            order_stride=order.stride(-1),
            tokens=slots(spec),
        )
        start(packed, spec, reordered)
        multiply(spec.replace(a=reordered), out)

    return launch
