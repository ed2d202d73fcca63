"""The right answer, in float64, and the one error bound. Shares no arithmetic with any backend.

Only the bytes that `quantize_a` means come from the library, whose tests compare them with torchao's.
"""

import math

import torch

from gemmcore._base.errors import GemmError
from gemmcore._functions.elementwise import Bound
from gemmcore._reference.fusion import Estimate, estimate, exactly
from gemmcore._spec.prepared import unwrap
from gemmcore._spec.spec import GemmSpec
from gemmcore.formats._codec import encoded
from gemmcore.formats._names import DTYPES
from gemmcore.formats._quantized import Matrix, Quantized, plain

_STEP = 2**24  # weights widened at a time
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)

FP8_SUM_ERROR = 2.0**-9
"""FP8 tensor cores keep about 14 bits of a sum. It moves to fp32 after 128 products at the latest."""


class ConformanceError(GemmError, AssertionError):
    """A kernel broke the contract."""


def oracle(spec: GemmSpec) -> torch.Tensor:
    """`a @ b.T + bias` in float64, and then the epilogue; not rounded to the result's type."""
    return _expected(spec, _product(spec), False)[0] if spec.epilogue else _product(spec) + _bias(spec)


def error_bound(spec: GemmSpec) -> torch.Tensor:
    """How far each element of a result may lie from the oracle's."""
    return _expected(spec, _product(spec), False)[1]


def check_result(result: torch.Tensor, spec: GemmSpec, *, exact: bool = False) -> float:
    """Raise `ConformanceError` unless the result is right. Returns the worst error as a share of its bound.

    `exact` compares for equality. It is for operands whose sums fp32 holds exactly, in any order.
    """
    dtype = DTYPES[spec.problem.out.format]
    product = _product(spec)
    if (result.shape, result.dtype, result.device) != (product.shape, dtype, spec.a.device):
        raise ConformanceError(
            f"the result is {result.dtype} {list(result.shape)} on {result.device}; "
            f"expected {dtype} {list(product.shape)} on {spec.a.device}"
        )
    found, share = result.detach().to(product.device), 0.0
    if not dtype.is_floating_point:
        expected = (product + _bias(spec)).long().int()  # wraps, as int32 sums do
        right = found == expected
    elif exact and not spec.epilogue:
        expected = (product.float() + _bias(spec).float()).to(dtype)
        right = (found == expected) | (found.isnan() & expected.isnan())
    else:
        expected, bound = _expected(spec, product, exact)
        right, share = _within(found, expected, bound)
    if not right.all():
        wrong = (~right).nonzero()
        index = tuple(wrong[0].tolist())
        raise ConformanceError(
            f"wrong result: {len(wrong)} of {right.numel()} elements; "
            f"at {list(index)} it is {found[index].item()}, expected {expected[index].item()}"
        )
    return share


def _within(found: torch.Tensor, expected: torch.Tensor, bound: torch.Tensor) -> tuple[torch.Tensor, float]:
    finite = expected.isfinite() & found.isfinite()
    shares = torch.where(finite, (found - expected).abs() / bound, 0)
    overflowed = expected.isfinite() & (expected.abs() + bound > torch.finfo(found.dtype).max)
    limit = torch.where(overflowed, expected * math.inf, expected)
    right = (
        torch.where(finite, shares <= 1, (found == limit) | (found.isnan() & expected.isnan()))
        | bound.isinf()
    )
    return right, float(shares.max()) if shares.numel() else 0.0


def _expected(spec: GemmSpec, product: torch.Tensor, exact: bool) -> Estimate:
    """The value, and its bound."""
    dtype, expected = DTYPES[spec.problem.out.format], product + _bias(spec)
    if not dtype.is_floating_point:
        return exactly(expected)
    if spec.epilogue:
        sums = exactly((product.float() + _bias(spec).float()).double())
        sums = sums if exact else Estimate(expected, _summing_error(spec).nan_to_num(0, 0))
        tensors = (exactly(_widen(each)) for each in spec.epilogue.tensors)
        expected, error = (
            each.expand(product.shape)
            for each in estimate(spec.epilogue.function.expression, [sums, *tensors])
        )
    else:
        error = _summing_error(spec).nan_to_num(0, 0)
    info = torch.finfo(dtype)
    binade = (expected.abs().nan_to_num(0, 0) + error).clamp(min=info.smallest_normal).log2().floor().exp2()
    return Estimate(expected, error + binade * info.eps / 2)


def _summing_error(spec: GemmSpec) -> torch.Tensor:
    problem = spec.problem
    # In units of fp32's last place, at the size of the sum of magnitudes: 2 for the products and the bias,
    # √K for roundings that fall either way, and K / 16 for matrix instructions, which may truncate each step.
    steps = 2 + math.sqrt(problem.k) + problem.k / 16
    steps += problem.is_quantized  # two more roundings, for the scales
    magnitudes = _product(spec, magnitudes=True)
    summing = steps * 2.0**-23 * (magnitudes + _bias(spec).abs())
    if problem.fp16_sums:  # rounded to fp16 once for each 8 values of k, at the most
        summing += math.ceil(problem.k / 8) * (2.0**-10 * magnitudes + 2.0**-24)
    if all(name.startswith("fp8") for name in problem.formats[:2]) and problem.out.format != "fp32":
        summing += FP8_SUM_ERROR * magnitudes
    if problem.fused_a or problem.fused_b:
        summing += _product(spec, magnitudes=True, doubt=True) - magnitudes
    return summing


def _fused(operand: Bound, doubt: bool) -> torch.Tensor:
    """With `doubt`, made larger by as much as an evaluation in fp32 may be rounded differently."""
    value, error = estimate(operand.function.expression, [exactly(_widen(each)) for each in operand.tensors])
    low, rounded, high = (
        (value + (sign and sign * error)).float().to(operand.dtype).double() for sign in (-1, 0, 1)
    )
    return (rounded.abs() + (high - low) if doubt else rounded).expand(operand.shape)


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.cpu() if tensor.is_mps else tensor).detach().double()  # Apple's GPUs have no float64


def _bias(spec: GemmSpec) -> torch.Tensor:
    return _widen(torch.zeros((), device=spec.a.device) if spec.bias is None else spec.bias)


def _real(matrix: Matrix) -> torch.Tensor:
    if not isinstance(matrix := plain(matrix), Quantized):
        return _widen(matrix)
    scale = _widen(matrix.scale)
    if matrix.format == "mxfp4":
        codes = torch.stack([matrix.data % 16, matrix.data // 16], -1).flatten(-2)
        values, width = scale.new_tensor(_E2M1)[codes.to(scale.device, torch.int32)], 32
        powers = scale.new_tensor([2.0**power for power in range(-127, 128)] + [math.nan])
        scale = powers[scale.int()]
    else:
        values, width = _widen(matrix.data), 128
    if matrix.scaling in ("tensor", "row"):
        return values * scale
    if matrix.scaling == "block":
        scale = scale[..., torch.arange(values.shape[-2], device=scale.device) // 128, :]
    return values * scale[..., torch.arange(values.shape[-1], device=scale.device) // width]


def _product(spec: GemmSpec, *, magnitudes: bool = False, doubt: bool = False) -> torch.Tensor:
    def decode(matrix: Matrix | Bound) -> torch.Tensor:
        values = _fused(matrix, doubt) if isinstance(matrix, Bound) else _real(matrix)
        return values.abs() if magnitudes else values

    a, b = spec.a, unwrap(spec.b)
    if spec.quantize_a:
        a = a._evaluated() if isinstance(a, Bound) else a
        a = encoded(a.detach(), spec.quantize_a, spec.problem.multiplied_a.scale, spec.rounding or "even")
    a, n, members = decode(a), b.shape[-2], (slice(None),) * (len(b.shape) - 2)
    rows = max(1, _STEP * n // max(1, b.shape.numel()))
    parts = (b[(*members, slice(start, start + rows))] for start in range(0, max(1, n), rows))
    return torch.cat([a @ decode(part).mT for part in parts], -1)
