"""The launches that make `a` what a GEMM kernel multiplies: quantised, decoded, scattered or reordered."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gemmcore import GemmSpec, Problem, Quantized, SpecError, Target
from gemmcore.backends.cuda.kernels import costs, expander, quantizer
from gemmcore.backends.cuda.kernels.scheme import FORMATS, HALVES, HOLDER, is_held, rounding_carry
from gemmcore.backends.cuda.runtime import Program, include, launcher
from gemmcore.formats import Matrix, assembled, named
from gemmcore.jit import I32, I64, POINTER, Struct

START_US = 0.3  # that PDL does not hide
REORDER_THREADS = 128
REORDER_ROWS = 8  # for each block, where there are many: they share its loads of the order
MIN_SHARED_REORDER_M = 256
REORDER_ARGUMENTS = Struct(
    x=POINTER,
    row_stride=I64,
    order=POINTER,
    order_stride=I64,
    expert_stride=I64,
    ends=POINTER,
    out=POINTER,
    experts=I32,
    rows=I32,
    block_rows=I32,
    k=I32,
    prepared=I32,
)
REORDER = Program(
    include("quantize/reorder.cu"),
    "Reorder<Config>",
    REORDER_THREADS,
    REORDER_ARGUMENTS,
    config={"kThreads": REORDER_THREADS},
)

Convert = Callable[..., Any]
"""Takes `a` and the spec's `a_scale`. With `Copies`, it also takes the address of their places."""


class Copies(NamedTuple):
    """The problem's `a` is made of so many copies of each of some tokens."""

    tokens: int
    each: int


def activation_quantizer(problem: Problem, target: Target, *, pdl: bool = False) -> Callable[..., Quantized]:
    """Return a function that quantises `spec.a` as `problem.quantize_a` and `problem.a_scale` ask.

    Call this in a kernel's `build`, and the function in its launch: with `spec.a`, and for a static scale
    `spec.a_scale`. The result is contiguous. It takes one launch, or two for a per-tensor scale. With `pdl`
    those overlap the previous kernel and the next, which must then be one that calls
    `wait_for_previous_kernel` before it reads anything.
    """
    if problem.quantize_a not in FORMATS:
        known = ", ".join(name for name, row in FORMATS.items() if row.encoder)
        raise SpecError(f"quantize_a is {problem.quantize_a}; the CUDA backend quantises to {known}")
    return _quantizer(problem, target, pdl, held=False)


def converter(problem: Problem, target: Target, pdl: bool, copies: Copies | None = None) -> Convert | None:
    """The launch, if one is needed, that gives `a` as the problem's Scheme has it.

    Where the `HOLDER` leaves a factor to the epilogue, it is still a `Quantized`, with its values for codes.
    """
    held = is_held(problem.formats[0])
    if problem.quantize_a:
        return _quantizer(problem, target, pdl, held, copies)
    return decoder(problem, HOLDER, target, pdl) if held else None


def decoder(problem: Problem, to: str, target: Target, pdl: bool) -> Convert:
    """The launch that gives a quantised `a` 16-bit values for codes. They have no fp32 scales in them."""
    expand = expander.expander(problem.multiplied_a, to, problem.m, problem.k, target, pdl=pdl)
    shape, dtype = (problem.m, problem.k), named(to).dtype

    def expanded(a: Quantized, a_scale: object = None) -> Matrix:
        values = a.data.new_empty(shape, dtype=dtype)
        expand(a, 0, values.data_ptr(), 0)
        return assembled(values, a.scale, a.format, a.scaling, *a.tensors[2:])

    return expanded


def time_us(problem: Problem, target: Target) -> float:
    """Of the `converter`, which reads and writes each value once."""
    if not (problem.quantize_a or is_held(problem.formats[0])):
        return 0
    work = costs.Work.of(problem)
    return (
        START_US + work.m * work.k * (costs.itemsize(problem.a) + work.a_bytes) / costs.rates(target).memory
    )


def job_of(
    problem: Problem, encoder: str, extents: tuple[int | None, int | None], copies: Copies | None = None
) -> quantizer.Job:
    a, rows = problem.a, math.prod(problem.batch) * problem.m
    is_aligned = (
        a.format in HALVES
        and a.layout != "column"
        and not problem.batch
        and costs.line_alignment(a, problem.k) == 16
    )
    carry = rounding_carry(problem.quantize_a, problem.rounding)
    rows, each = copies or (rows, 0)
    aligned = a.format if is_aligned else None
    return quantizer.Job(encoder, (1, rows, problem.k), extents, carry, aligned, a.layout == "packed", each)


def _quantizer(
    problem: Problem, target: Target, pdl: bool, held: bool, copies: Copies | None = None
) -> Convert:
    name, scaling = problem.formats[0], problem.multiplied_a.scale
    own, shape, policy = named(name), (*problem.batch, problem.m, problem.k), FORMATS[name].encoder
    job = job_of(
        problem, f"AsBf16<{policy}>" if held else policy, quantizer.extents_of(name, scaling), copies
    )
    encode, is_batched, is_static = (
        quantizer.encoder(job, target, pdl),
        bool(problem.batch),
        problem.a_scale == "static",
    )
    data_shape, dtype = (shape, named(HOLDER).dtype) if held else (own.data_shape(shape), own.dtype)
    parts = [(each.shape(shape), each.dtype) for each in own.parts(scaling) if each.factor or not held]

    def quantized(a: torch.Tensor, a_scale: Any = None, *places: int) -> Matrix:
        data = a.new_empty(data_shape, dtype=dtype)
        tensors = [a.new_empty(size, dtype=type) for size, type in parts]
        first, last = (tensors[0].data_ptr(), tensors[-1].data_ptr()) if tensors else (0, 0)
        static = a_scale.data_ptr() if is_static else 0
        encode(a.reshape(job.shape) if is_batched else a, data.data_ptr(), first, last, static, *places)
        return assembled(data, tensors[0], name, scaling, *tensors[not held :]) if tensors else data

    return quantized


def scatterer(problem: Problem, target: Target, pdl: bool, copies: Copies) -> Convert:
    """Copies aligned rows of 16-bit floats to their places."""
    job = job_of(problem, f"Unchanged<{FORMATS[problem.a.format].type}>", (1, quantizer.RUN), copies)
    copy, shape = quantizer.encoder(job, target, pdl), (problem.m, problem.k)

    def scattered(a: torch.Tensor, a_scale: object, places: int) -> torch.Tensor:
        rows = a.new_empty(shape)
        copy(a, rows.data_ptr(), places=places)
        return rows

    return scattered


def reorderer(problem: Problem, target: Target, pdl: bool) -> Callable[[GemmSpec], torch.Tensor]:
    """Puts the columns of `a` in the order in which an act-order weight has its own."""
    m, k, experts = problem.m, problem.k, problem.groups or 0
    block_rows = REORDER_ROWS if m >= MIN_SHARED_REORDER_M and not experts else 1
    grid = math.ceil(m / block_rows), math.ceil(k / quantizer.RUN / REORDER_THREADS)
    start = launcher(REORDER, target, grid, pdl=pdl)
    pack = REORDER_ARGUMENTS.packer(
        experts=experts, rows=m, block_rows=block_rows, k=k, prepared=problem.prepared and not experts
    )

    def reordered(spec: Any) -> torch.Tensor:
        a, order = spec.a, spec.b.tensors[-1]
        out: torch.Tensor = a.new_empty((m, k))
        start(
            pack(
                x=a.data_ptr(),
                row_stride=a.stride(0) * a.itemsize,
                order=order.data_ptr(),
                order_stride=order.stride(-1),
                expert_stride=order.stride(0),
                ends=spec.offsets.data_ptr() if experts else 0,
                out=out.data_ptr(),
            )
        )
        return out

    return reordered
