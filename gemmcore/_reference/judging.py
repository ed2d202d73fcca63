"""Says whether a result keeps the contract: by equality, by the error bound, and by the statistical test."""

import functools
import math
from collections.abc import Collection

import torch

from gemmcore._base.errors import SpecError
from gemmcore._problem.support import ALLOWANCES
from gemmcore._reference import groups, noise
from gemmcore._reference.bounds import Arithmetic, SumError, arithmetic_of, worst_case
from gemmcore._reference.comparing import ConformanceError as ConformanceError
from gemmcore._reference.comparing import check_equal, check_within, expected_of, suspects_among
from gemmcore._reference.finishing import bias_of, result_dtype
from gemmcore._reference.layers import Layer
from gemmcore._reference.values import Factors, magnitude, real
from gemmcore._selection import trust
from gemmcore._selection.choice import winner
from gemmcore._selection.registry import kernel_named, target_of
from gemmcore._spec.geometry import measure
from gemmcore._spec.spec import GemmSpec, MoeSpec

_BEYOND_ROUNDING = ": within the worst-case bound, but more than rounding explains on products of random sign"


def error_bound(spec: GemmSpec, *, allowances: Collection[str] | None = None) -> torch.Tensor:
    """How far each element of a result may lie from the oracle's; infinite where a sum may overflow.

    allowances: those to grant; by default, what the kernel that `spec` pins or would get declares
    """
    allowances = _granted(spec, allowances)
    if isinstance(spec, MoeSpec):
        expected = Layer(spec, allowances, exact=False).expected()
    elif spec.offsets is not None:
        return groups.by_groups(functools.partial(error_bound, allowances=allowances), spec)
    else:
        factors, bias = Factors(spec), bias_of(spec)
        product = factors.product()
        if not result_dtype(spec).is_floating_point:
            return torch.zeros_like(product)
        error = worst_case(factors, product, bias, arithmetic_of(spec.problem, allowances))
        expected = expected_of(spec, product + bias, error)
    return expected.bound.masked_fill(expected.overflows, math.inf)


def check_result(
    result: torch.Tensor, spec: GemmSpec, *, exact: bool = False, allowances: Collection[str] | None = None
) -> float:
    """Raise `ConformanceError` unless the result is right. Returns the worst error as a share of its bound.

    Every element must lie within `error_bound`, and far nearer if its products have random signs.

    exact:      compare for equality; for operands whose sums fp32 holds exactly, in any order.
                With "wmma_accumulation" no sum is exact, and this changes nothing.
                In a MoE layer it speaks of the first GEMM's sums; the second's keep their bound.
    allowances: those to grant; by default, what the kernel that `spec` pins or would get declares
    """
    shape, dtype, device = measure(spec).result_shape, result_dtype(spec), spec.a.device
    if (result.shape, result.dtype, result.device) != (shape, dtype, device):
        raise ConformanceError(
            f"the result is {result.dtype} {list(result.shape)} on {result.device}; "
            f"expected {dtype} {list(shape)} on {device}"
        )
    found, allowances = (result.cpu() if result.is_mps else result).detach(), _granted(spec, allowances)
    if isinstance(spec, MoeSpec):
        return _check_layer(found, Layer(spec, allowances, exact))
    return (_check_gemm if spec.offsets is None else _check_groups)(found, spec, exact, allowances)


def _check_gemm(found: torch.Tensor, spec: GemmSpec, exact: bool, allowances: Collection[str]) -> float:
    factors, bias, arithmetic = Factors(spec), bias_of(spec), arithmetic_of(spec.problem, allowances)
    product = factors.product()
    if not found.is_floating_point():
        return check_equal(found, (product + bias).long().int())  # wraps, as int32 sums do
    if exact and not arithmetic.wmma:
        sums = product.float() + bias.float()
        if not spec.epilogue:
            return check_equal(found, sums.to(found.dtype))
        return check_within(found, expected_of(spec, sums.double(), None))

    sums = product + bias
    error = worst_case(factors, product, bias, arithmetic)
    share = check_within(found, expected := expected_of(spec, sums, error))
    if factors.a.shape[-1] and len((suspects := suspects_among(found, expected))[0]):
        _tighten(error, _sums_of(spec, suspects), factors, bias.expand(sums.shape), arithmetic)
        check_within(found, expected_of(spec, sums, error), _BEYOND_ROUNDING)
    return share


def _check_groups(found: torch.Tensor, spec: GemmSpec, exact: bool, allowances: Collection[str]) -> float:
    share, end = 0.0, 0
    for rows, member in groups.members(spec):
        try:
            share, end = max(share, _check_gemm(found[rows], member, exact, allowances)), rows.stop
        except ConformanceError as error:
            raise ConformanceError(f"in the group of rows {rows.start} to {rows.stop}, {error}") from None
    if (found[end:] != 0).any():
        raise ConformanceError(f"wrong result: the rows past the last group's end, {end}, are not all zero")
    return share


def _check_layer(found: torch.Tensor, layer: Layer) -> float:
    share = check_within(found, expected := layer.expected())
    if len((suspects := suspects_among(found, expected))[0]):
        layer.tighten(suspects)
        check_within(found, layer.expected(), _BEYOND_ROUNDING)
    return share


def _granted(spec: GemmSpec, allowances: Collection[str] | None) -> Collection[str]:
    if allowances is not None:
        if isinstance(allowances, str) or not set(allowances) <= set(ALLOWANCES):
            raise SpecError(f"allowances is {allowances!r}; it must list some of {', '.join(ALLOWANCES)}")
        return allowances
    problem, target = spec.problem, target_of(spec.a.device)
    names = [spec.kernel or winner(problem, target, here=True)]
    if problem.moe and names == [trust.REFERENCE] and not spec.kernel:  # which hands its GEMMs on
        names = [winner(stage, target, here=True) for stage in problem.stages]
    return {each for name in names if name for each in kernel_named(name).support.allowances}


def _sums_of(spec: GemmSpec, index: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """The index of the sums that go into these elements of the result."""
    if not spec.epilogue:
        return index
    columns = spec.epilogue.function.expression.split(torch.arange(spec.b.shape[-2], device=index[-1].device))
    return *(each.repeat(len(columns)) for each in index[:-1]), torch.cat(
        [each[index[-1]] for each in columns]
    )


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
    tolerance += factors.drift(arithmetic.weights, index)
    error.rounding[index] = error.rounding[index].fmin(tolerance.where(is_random, math.inf).to(device))
    fits = 2 * noise.largest_partial_sum(terms, magnitudes) < torch.finfo(torch.float16).max
    error.overflows_fp16[index] &= ~(is_random & fits).to(device)
