"""What a result must be, and the comparison of a result with that."""

import math
from typing import NamedTuple

import torch

from gemmcore._base.errors import GemmError
from gemmcore._reference.bounds import SumError
from gemmcore._reference.finishing import after_epilogue, half_ulp, in_either_sum, result_dtype
from gemmcore._reference.fusion import Estimate, exactly
from gemmcore._spec.spec import GemmSpec

SUSPECTS = 64
"""So many elements, those furthest off, face the statistical test. Each costs a pass over its K products."""


class ConformanceError(GemmError, AssertionError):
    """A kernel broke the contract."""


class Expected(NamedTuple):
    value: torch.Tensor
    bound: torch.Tensor
    rounding: torch.Tensor
    """The part of the bound that is the result's own rounding."""
    overflows: torch.Tensor
    """Where infinity and NaN are right too."""


def expected_of(spec: GemmSpec, sums: torch.Tensor, error: SumError | None) -> Expected:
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
    return Expected(result.value, result.error + rounding, rounding, in_either_sum(spec, overflows))


def suspects_among(found: torch.Tensor, expected: Expected) -> tuple[torch.Tensor, ...]:
    """The index of the elements that the result's own rounding explains least."""
    excess = (found - expected.value).abs().nan_to_num(math.inf) - expected.rounding
    shares = (excess / (expected.bound - expected.rounding)).masked_fill(expected.bound.isinf(), math.inf)
    shares = shares.nan_to_num(0).masked_fill(~expected.value.isfinite(), 0).flatten()
    worst, places = shares.topk(min(SUSPECTS, len(shares)))
    return torch.unravel_index(places[worst > 0], found.shape)


def check_equal(found: torch.Tensor, expected: torch.Tensor) -> float:
    _require((found == expected) | (found.isnan() & expected.isnan()), found, expected)
    return 0.0


def check_within(found: torch.Tensor, expected: Expected, why: str = "") -> float:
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
