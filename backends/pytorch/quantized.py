"""The GEMM of quantised operands: their decoded values exactly, and then their fp32 scales on the sums."""

import functools
import itertools
import math
from typing import NamedTuple

import torch

from gemmcore import Problem, Quantized
from gemmcore.backends.pytorch.products import Product
from gemmcore.formats import Matrix, named


class Factor(NamedTuple):
    values: torch.Tensor
    """One value, or a row of them for each of the matrix's."""
    k: int | None
    """How many values along K share one; None for all."""


class Decoded(NamedTuple):
    """The real values are `values` × `headroom` × the factors."""

    values: torch.Tensor
    factors: tuple[Factor, ...] = ()
    headroom: int = 1


def sums_integers(problem: Problem) -> bool:
    return problem.formats[:2] == ("int8", "int8") and not _needs_fp32(problem)


def _needs_fp32(problem: Problem) -> bool:
    return any(
        each.scale in named(each.format).inexact_scalings for each in (problem.multiplied_a, problem.b)
    )


def narrow_dtype(problem: Problem) -> torch.dtype | None:
    """A 16-bit type that holds the values of both operands, unless they are summed as integers."""
    a, b = (named(name).exact_in for name in problem.formats[:2])
    if sums_integers(problem) or _needs_fp32(problem):
        return None
    return next((each for each in a if each in b), None)


def decoded(matrix: Matrix, dtype: torch.dtype) -> Decoded:
    if not isinstance(matrix, Quantized):
        return Decoded(matrix.to(dtype))
    own, tensors = named(matrix.format), matrix.parts
    assert own.decode
    factors = (
        Factor(part.for_each_row(tensors[part.name], matrix.shape), part.k)
        for part in own.parts(matrix.scaling)
        if part.factor
    )
    return Decoded(own.decode(matrix, dtype), tuple(factors), own.headroom)


def span_count(problem: Problem) -> int:
    """A span is a part of K within which no factor changes."""
    parts = (
        part for each in (problem.multiplied_a, problem.b) for part in named(each.format).parts(each.scale)
    )
    length = math.gcd(*(each.k or 0 for each in parts if each.factor))
    return math.ceil(problem.k / length) if length else 1


def product(multiply: Product, a: Decoded, b: Decoded, together: int) -> torch.Tensor:
    """The spans are scaled and added in a fixed order. Up to `together` of them make one batched GEMM."""
    k, headroom = a.values.shape[-1], a.headroom * b.headroom
    if not k or not (a.factors or b.factors or headroom > 1):
        return multiply(a.values, b.values)
    length = math.gcd(*(each.k or 0 for each in (*a.factors, *b.factors))) or k
    whole = k - k % length

    def part(start: int, end: int) -> torch.Tensor:
        count = math.ceil((end - start) / length)
        spans = (each.values[..., start:end].unflatten(-1, (count, -1)).movedim(-2, 0) for each in (a, b))
        sums = multiply(*spans).float()
        for factors, axis in ((a.factors, -1), (b.factors, -2)):
            for each in factors:
                sums.mul_(_of_spans(each, length, start // length, count).unsqueeze(axis))
        if headroom > 1:
            sums.mul_(headroom)
        return sums[0] if count == 1 else sums.sum(0)

    edges = sorted({*range(0, whole, together * length), whole, k})
    return functools.reduce(torch.Tensor.add_, itertools.starmap(part, itertools.pairwise(edges)))


def _of_spans(factor: Factor, length: int, first: int, count: int) -> torch.Tensor:
    """As [spans, ..., rows], or so as to broadcast to that."""
    values, repeats = factor.values, (factor.k or 0) // length
    if not repeats:
        return values[..., 0] if values.dim() else values.view(1)
    values = values.repeat_interleave(repeats, -1) if repeats > 1 else values
    return values[..., first : first + count].movedim(-1, 0)
