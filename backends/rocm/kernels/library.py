"""hipBLASLt through torch, for problems that are bound by the matrix cores.

An operand that the library cannot read is decoded first, the weight a slice at a time. The library finishes
the result itself where it can do so as the contract says. Otherwise it writes fp32 or int32 sums, and one
more launch applies the scales, the bias and the epilogue.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from gemmcore import GemmSpec, Launch, Problem, Target
from gemmcore.backends.rocm import formats
from gemmcore.backends.rocm.formats import BF16, FP8, I8, Kind
from gemmcore.backends.rocm.kernels import costs, expand, finish, prologue
from gemmcore.backends.rocm.kernels.epilogue import row_scales, run_format
from gemmcore.backends.rocm.kernels.prologue import Prologue
from gemmcore.backends.rocm.runtime import hipblaslt
from gemmcore.plugin import token_bucket

SLICE_BYTES = 2**25  # of decoded weights at a time: the last-level cache may still have them for the product
MAX_SUMS = 2**26  # at a time, if a step of MULTIPLE tokens has no more
MULTIPLE = 256  # of a slice's rows and a step's tokens, which the library's tiles divide
EFFICIENCY = costs.Efficiency(memory=0.6, matrix=0.6)
STREAMING = costs.Efficiency(memory=0.8, matrix=1)  # of decoding and finishing
CALL_US = 10.0  # torch's way to the library, and its launch


class Config(NamedTuple):
    kind: Kind
    operands: tuple[str, ...]
    is_direct: bool
    """Whether the library finishes the result."""
    out: str | None
    prologue: Prologue | None


def _kind(problem: Problem, target: Target) -> Kind:
    """Quantised operands become bf16, which has the range for their scales, unless the kind has 8 bits.

    FP4 is no exception, because torch's layout of its scales changes with ROCm's version.
    """
    kind = formats.kind_of(problem, target)
    return kind if kind.bits == 8 or problem.a.format in formats.SIXTEEN_BIT else BF16


def _is_direct(problem: Problem, kind: Kind) -> bool:
    out, bias = problem.out, problem.bias
    is_plain = not problem.epilogue and out.layout in ("packed", "row") and out.alignment == 16
    if not is_plain or (bias and (bias.layout, bias.format) != ("vector", out.format)):
        return False
    if kind == FP8:  # on ROCm, torch takes per-row scales only with this result
        return out.format == "bf16"
    if kind == I8:
        return out.format == "int32" and out.layout == "packed" and not bias
    has_factors = any(map(formats.row_factor, (problem.a, problem.b)))
    return not has_factors and out.format in formats.SIXTEEN_BIT and formats.FORMATS[out.format].kind == kind


def choose_config(problem: Problem, target: Target) -> Config:
    rest = prologue.after(problem, target)
    kind, described = _kind(rest, target), (str(rest.a), str(rest.b), *["batched"] * len(rest.batch))
    return Config(kind, described, _is_direct(rest, kind), run_format(rest), Prologue.of(problem))


def _evenly(size: int, most: int) -> int:
    """The length of the fewest, nearly equal pieces."""
    count = math.ceil(size / max(most, MULTIPLE))
    return size if count == 1 else math.ceil(size / count / MULTIPLE) * MULTIPLE


def _pieces(size: int, length: int) -> Iterator[tuple[int, int]]:
    return ((first, min(size, first + length)) for first in range(0, size, length))


def _steps(problem: Problem, target: Target) -> tuple[int, int]:
    """The tokens of a step, and the rows of a slice."""
    kind, m, n = _kind(problem, target), problem.m, problem.n
    tokens = m if _is_direct(problem, kind) else _evenly(m, MAX_SUMS // (n * math.prod(problem.batch)))
    is_sliced = expand.is_needed(problem.b, kind, target)
    return tokens, _evenly(n, SLICE_BYTES * 8 // (kind.bits * problem.k)) if is_sliced else n


def scratch(problem: Problem, target: Target) -> int:
    """Without the library's own workspace, which torch keeps."""
    rest = prologue.after(problem, target)
    kind, (tokens, rows) = _kind(rest, target), _steps(rest, target)
    decoded = expand.is_needed(rest.a, kind, target) * rest.m + expand.is_needed(rest.b, kind, target) * rows
    sums = rest.m + rest.n if _is_direct(rest, kind) else math.prod(rest.batch) * tokens * rest.n  # or scales
    return prologue.scratch(problem) + decoded * rest.k * kind.bits // 8 + 4 * sums


def build(problem: Problem, target: Target) -> Launch:
    return prologue.built(_build_product, problem, target)


def _build_product(problem: Problem, target: Target) -> Launch:
    kind, (tokens, rows), m, n = _kind(problem, target), _steps(problem, target), problem.m, problem.n
    a_rows = expand.rows_of(problem.a, kind, m, problem.k, target)
    b_rows = expand.rows_of(problem.b, kind, rows, problem.k, target)
    gain = formats.gain(problem, target) * expand.headroom(problem.a) * expand.headroom(problem.b)
    multiply = hipblaslt.multiplier(target)

    def directly(spec: GemmSpec, out: torch.Tensor) -> None:
        a, bias = a_rows(spec.a, 0, m), spec.bias
        if kind == FP8:
            of_tokens = (
                (row_scales(spec.a) * gain if gain != 1 else row_scales(spec.a)).expand(m, 1).contiguous()
            )
            of_rows = row_scales(spec.b).expand(n, 1).contiguous()
        for first, end in _pieces(n, rows):
            scales = (of_tokens, of_rows[first:end]) if kind == FP8 else gain
            multiply(
                a,
                b_rows(spec.b, first, end),
                out[..., first:end],
                None if bias is None else bias[first:end],
                scales,
            )

    if _is_direct(problem, kind):
        return directly
    add_up = finish.finisher(
        problem, target, splits=1, tokens=tokens, integers=kind == I8, gain=gain, in_runs=True
    )

    def by_sums(spec: GemmSpec, out: torch.Tensor) -> None:
        a = a_rows(spec.a, 0, m)
        room = out.new_empty(
            math.prod(problem.batch) * tokens * n, dtype=torch.int32 if kind == I8 else torch.float32
        )
        for start, stop in _pieces(m, tokens):
            # A last step that is too short for the library takes some tokens again.
            early = min(start, stop - hipblaslt.MIN_TOKENS) if kind == I8 else start
            shape = (*problem.batch, stop - early, n)
            sums = room[: math.prod(shape)].view(shape)
            for first, end in _pieces(n, rows):
                multiply(a[..., early:stop, :], b_rows(spec.b, first, end), sums[..., first:end], None, 1)
            add_up(spec, out, sums[..., start - early :, :], start)

    return by_sums


def estimate(problem: Problem, target: Target) -> float:
    rest = prologue.after(problem, target).model_copy(update={"m": token_bucket(problem.m)})
    kind, (tokens, rows), (m, n, k) = _kind(rest, target), _steps(rest, target), (rest.m, rest.n, rest.k)
    steps, slices, members = math.ceil(m / tokens), math.ceil(n / rows), math.prod(rest.batch)
    a, b = (count * k * kind.bits / 8 for count in (m, n))
    out, launches, streamed = costs.nbytes(rest.out, m, rest.out_n), 1 if Prologue.of(problem) else 0, 0.0
    if expand.is_needed(rest.a, kind, target):
        launches, streamed = launches + 1, streamed + costs.nbytes(rest.a, m, k) + a
    if expand.is_needed(rest.b, kind, target):
        launches, streamed = launches + steps * slices, streamed + steps * (costs.nbytes(rest.b, n, k) + b)
    if not _is_direct(rest, kind):
        launches, streamed, out = launches + steps, streamed + 4 * m * n + out, 4 * m * n
    product_us = costs.overlapped_us(target, EFFICIENCY, kind.bits, a + b + out, m * n * k)
    calls_us = launches * costs.LAUNCH_US + steps * slices * CALL_US
    return calls_us + members * (product_us + costs.memory_us(target, STREAMING, streamed))
