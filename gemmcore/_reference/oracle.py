"""The right answer, in float64, and how an error of the accumulator carries over to the result."""

import torch

from gemmcore._reference.fusion import Estimate, estimate, exactly
from gemmcore._reference.values import Factors, widen
from gemmcore._spec.spec import GemmSpec
from gemmcore.formats._registry import named


def oracle(spec: GemmSpec) -> torch.Tensor:
    """`a @ b.T + bias` in float64, and then the epilogue; not rounded to the result's type."""
    return after_epilogue(spec, exactly(Factors(spec).product() + bias_of(spec))).value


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
    value, error = estimate(spec.epilogue.function.expression, [sums, *tensors])
    return Estimate(value.expand(sums.value.shape), error.expand(sums.value.shape))


def half_ulp(result: Estimate, dtype: torch.dtype) -> torch.Tensor:
    """The most that rounding to the result's type adds to an error."""
    info, largest = torch.finfo(dtype), result.value.abs().nan_to_num(0, 0) + result.error
    return largest.clamp(min=info.smallest_normal).log2().floor().exp2() * info.eps / 2
