"""From sums to a result in float64: the bias, the epilogue, and how an error carries over through them."""

import torch

from gemmcore._reference.fusion import Estimate, estimate, exactly
from gemmcore._reference.values import widen
from gemmcore._spec.spec import GemmSpec
from gemmcore.formats._registry import named


def bias_of(spec: GemmSpec) -> torch.Tensor:
    """The bias in float64, or a zero."""
    return widen(torch.zeros((), device=spec.a.device) if spec.bias is None else spec.bias)


def result_dtype(spec: GemmSpec) -> torch.dtype:
    return named(spec.problem.out.format).dtype


def after_epilogue(spec: GemmSpec, sums: Estimate) -> Estimate:
    """The epilogue's value, and its error in fp32 given that of the sums."""
    if not spec.epilogue:
        return sums
    tensors = (exactly(widen(each)) for each in spec.epilogue.tensors)
    expression = spec.epilogue.function.expression
    inputs = list(map(Estimate, expression.split(sums.value), expression.split(sums.error)))
    value, error = estimate(expression, [*inputs, *tensors])
    return Estimate(value.expand(inputs[0].value.shape), error.expand(inputs[0].value.shape))


def in_either_sum(spec: GemmSpec, flags: torch.Tensor) -> torch.Tensor:
    """For each element of the result, whether a sum that goes into it is flagged."""
    return torch.stack(spec.epilogue.function.expression.split(flags)).any(0) if spec.epilogue else flags


def half_ulp(result: Estimate, dtype: torch.dtype) -> torch.Tensor:
    """The most that rounding to the result's type adds to an error."""
    info, largest = torch.finfo(dtype), result.value.abs().nan_to_num(0, 0) + result.error
    return largest.clamp(min=info.smallest_normal).log2().floor().exp2() * info.eps / 2
