"""The GEMM of quantised operands: their decoded values exactly, and then their fp32 scales on the sums."""

import functools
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


def product(multiply: Product, a: Decoded, b: Decoded) -> torch.Tensor:
    """K is cut wherever a factor changes, and the parts are added in order."""
    k, headroom = a.values.shape[-1], a.headroom * b.headroom
    if not k or not (a.factors or b.factors or headroom > 1):
        return multiply(a.values, b.values)
    length = math.gcd(*(each.k or 0 for each in (*a.factors, *b.factors))) or k

    def part(start: int) -> torch.Tensor:
        total = multiply(a.values[..., start : start + length], b.values[..., start : start + length]).float()
        for factors, axis in ((a.factors, -1), (b.factors, -2)):
            for values, shared in factors:
                total.mul_(values[..., start // (shared or k)].unsqueeze(axis) if values.dim() else values)
        return total.mul_(headroom) if headroom > 1 else total

    return functools.reduce(torch.Tensor.add_, map(part, range(0, k, length)))
