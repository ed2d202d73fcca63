"""Says whether a result keeps the contract: by equality, by the error bound, and by the statistical test."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch

from gemmcore._base.errors import GemmError, SpecError
from gemmcore._problem.support import ALLOWANCES
from gemmcore._reference import noise
from gemmcore._reference.bounds import (
    Arithmetic,
    SumError,
    has_fp8_allowance,
    has_wmma_allowance,
    rounded_weights,
    worst_case,
)
from gemmcore._reference.fusion import Estimate, exactly
from gemmcore._reference.oracle import after_epilogue, bias_of, half_ulp, result_dtype
from gemmcore._reference.values import Factors, magnitude, real
from gemmcore._selection.explain import explain
from gemmcore._selection.registry import kernel_named
from gemmcore._spec.spec import GemmSpec

SUSPECTS = 64
"""So many elements, those furthest off, face the statistical test. Each costs a pass over its K products."""


class ConformanceError(GemmError, AssertionError):
    """A kernel broke the contract."""


class _Expected(NamedTuple):
    value: torch.Tensor
    bound: torch.Tensor
    rounding: torch.Tensor
    """The part of the bound that is the result's own rounding."""
    overflows: torch.Tensor
    """Where infinity and NaN are right too."""


def error_bound(spec: GemmSpec, *, allowances: Collection[str] | None = None) -> torch.Tensor:
    """How far each element of a result may lie from the oracle's; infinite where a sum may overflow.

    allowances: those to grant; by default, what the kernel that `spec` pins or would get declares
    """
    arithmetic, factors, bias = _arithmetic(spec, allowances), Factors(spec), bias_of(spec)
    product = factors.product()
    if not result_dtype(spec).is_floating_point:
        return torch.zeros_like(product)
    expected = _expected(spec, product + bias, worst_case(factors, product, bias, arithmetic))
    return expected.bound.masked_fill(expected.overflows, math.inf)


def check_result(
    result: torch.Tensor, spec: GemmSpec, *, exact: bool = False, allowances: Collection[str] | None = None
) -> float:
    """Raise `ConformanceError` unless the result is right. Returns the worst error as a share of its bound.

    Every element must lie within `error_bound`, and far nearer if its products have random signs.

    exact:      compare for equality; for operands whose sums fp32 holds exactly, in any order.
                With "wmma_accumulation" no sum is exact, and this changes nothing.
    allowances: those to grant; by default, what the kernel that `spec` pins or would get declares
    """
    dtype, factors, bias = result_dtype(spec), Factors(spec), bias_of(spec)
    product = factors.product()
    if (result.shape, result.dtype, result.device) != (product.shape, dtype, spec.a.device):
        raise ConformanceError(
            f"the result is {result.dtype} {list(result.shape)} on {result.device}; "
            f"expected {dtype} {list(product.shape)} on {spec.a.device}"
        )
    found = result.detach().to(product.device)
    if not dtype.is_floating_point:
        return _check_equal(found, (product + bias).long().int())  # wraps, as int32 sums do
    arithmetic = _arithmetic(spec, allowances)
    if exact and not arithmetic.wmma:
        sums = product.float() + bias.float()
        if not spec.epilogue:
            return _check_equal(found, sums.to(dtype))
        return _check_within(found, _expected(spec, sums.double(), None))

    sums = product + bias
    error = worst_case(factors, product, bias, arithmetic)
    share = _check_within(found, expected := _expected(spec, sums, error))
    if spec.problem.k and len((suspects := _suspects(found, expected))[0]):
        _tighten(error, suspects, factors, bias.expand(sums.shape), arithmetic)
        why = ": within the worst-case bound, but more than rounding explains on products of random sign"
        _check_within(found, _expected(spec, sums, error), why)
    return share


def _arithmetic(spec: GemmSpec, allowances: Collection[str] | None) -> Arithmetic:
    problem = spec.problem
    if allowances is None:
        name = spec.kernel or explain(spec).kernel
        allowances = kernel_named(name).support.allowances if name else ()
    elif isinstance(allowances, str) or not set(allowances) <= set(ALLOWANCES):
        raise SpecError(f"allowances is {allowances!r}; it must list some of {', '.join(ALLOWANCES)}")
    return Arithmetic(
        problem.fp16_sums,
        has_fp8_allowance(problem, allowances),
        rounded_weights(problem, allowances),
        has_wmma_allowance(problem, allowances),
    )


def _expected(spec: GemmSpec, sums: torch.Tensor, error: SumError | None) -> _Expected:
    """What the result must be, if the accumulators are so far off; with None, if they are exact."""
    given, overflows = exactly(sums), torch.zeros_like(sums, dtype=torch.bool)
    if error is not None:
        overflows, off = (
            error.overflows | error.overflows_fp16,
            (error.rounding + error.rest) * sums.isfinite(),
        )
        # An epilogue may turn an infinity into any number.
        given = Estimate(sums, off.masked_fill(overflows, math.inf) if spec.epilogue else off)
    result = after_epilogue(spec, given)
    rounding = half_ulp(result, result_dtype(spec))
    return _Expected(result.value, result.error + rounding, rounding, overflows)


def _suspects(found: torch.Tensor, expected: _Expected) -> tuple[torch.Tensor, ...]:
    """The index of the elements that the result's own rounding explains least."""
    excess = (found - expected.value).abs().nan_to_num(math.inf) - expected.rounding
    shares = (excess / (expected.bound - expected.rounding)).masked_fill(expected.bound.isinf(), math.inf)
    shares = shares.nan_to_num(0).masked_fill(~expected.value.isfinite(), 0).flatten()
    worst, places = shares.topk(min(SUSPECTS, len(shares)))
    return torch.unravel_index(places[worst > 0], found.shape)


def _tighten(
    error: SumError,
    index: tuple[torch.Tensor, ...],
    factors: Factors,
    bias: torch.Tensor,
    arithmetic: Arithmetic,
) -> None:
    """Lowers the error of those among the elements whose products have random signs."""
    terms, magnitudes = factors.terms(real, index), factors.terms(magnitude, index)
    is_random, device = noise.have_random_signs(terms), error.rounding.device
    tolerance = noise.tolerance(terms, magnitudes, bias[index].cpu(), arithmetic)
    error.rounding[index] = error.rounding[index].fmin(tolerance.where(is_random, math.inf).to(device))
    fits = 2 * noise.largest_partial_sum(terms, magnitudes) < torch.finfo(torch.float16).max
    error.overflows_fp16[index] &= ~(is_random & fits).to(device)


def _check_equal(found: torch.Tensor, expected: torch.Tensor) -> float:
    _require((found == expected) | (found.isnan() & expected.isnan()), found, expected)
    return 0.0


def _check_within(found: torch.Tensor, expected: _Expected, why: str = "") -> float:
    value, bound = expected.value, expected.bound
    finite = value.isfinite() & found.isfinite()
    shares = torch.where(finite, (found - value).abs() / bound, 0)
    past_the_range = value.isfinite() & (value.abs() + bound > torch.finfo(found.dtype).max)
    limit = torch.where(past_the_range, value * math.inf, value)
    special = (found == limit) | (found.isnan() & value.isnan()) | (expected.overflows & ~found.isfinite())
    _require(torch.where(finite, shares <= 1, special) | bound.isinf(), found, value, why)
    return float(shares.max()) if shares.numel() else 0.0


def _require(right: torch.Tensor, found: torch.Tensor, expected: torch.Tensor, why: str = "") -> None:
    if not right.all():
        wrong = (~right).nonzero()
        index = tuple(wrong[0].tolist())
        raise ConformanceError(
            f"wrong result: {'at least ' * bool(why)}{len(wrong)} of {right.numel()} elements; "
            f"at {list(index)} it is {found[index].item()}, expected {expected[index].item()}{why}"
        )
