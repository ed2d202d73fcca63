"""The worst-case error of a GEMM's accumulator, for any input and any order. docs/contract.md derives it."""

import functools
import math
from collections.abc import Collection
from typing import NamedTuple

import torch

from gemmcore._functions.elementwise import Bound
from gemmcore._problem.problem import Problem
from gemmcore._reference.values import Factors, magnitude, widest_magnitude
from gemmcore.formats._quantized import Matrix, Quantized
from gemmcore.formats._registry import named

FP32_ERROR = 2.0**-23
"""Of one operation in fp32, relative: a whole unit in the last place, since tensor cores truncate."""
FP32_UNDERFLOW = 2.0**-149
FINISHING_STEPS = 4
"""Besides the K additions: the rounding of fp32 products, the scales and the bias."""
CODE_RANGE = 2.0**9
"""No stored code is larger, and none that is not zero is smaller than the inverse."""

FP16_ERROR = 2.0**-11
"""Of rounding to the nearest fp16, relative."""
FP16_UNDERFLOW = 2.0**-25
FP16_STEP = 8
"""An fp16 accumulator is rounded once for so many values of k, at the most."""

FP8_ERROR = 2.0**-13
"""An FP8 tensor core cuts each term, and its sum, off so far below the largest term."""
FP8_SPAN = 128
"""After so many products its sum is added to an fp32 accumulator."""
FP8_CUTS = FP8_SPAN // 32 * 33
"""In one span. An instruction cuts 32 of its 33 terms (all but the largest), and then their sum."""

WMMA_ERROR = 2.0**-24
"""RDNA3's WMMA takes a term up to this much of the largest too large or too small."""
WMMA_TERMS = 1.5
"""For each value of k: it adds two products and the accumulator at a time."""
FP32_FLUSH = 2.0**-126
"""What is lost where a subnormal sum is flushed, at the most."""


class Arithmetic(NamedTuple):
    """The narrow arithmetic that a kernel may use for one problem, besides fp32."""

    fp16: bool
    fp8: bool
    weights: torch.dtype | None = None
    """The type to which it may round the real values of `b`."""
    wmma: bool = False


class SumError(NamedTuple):
    """For each element of a result, how far its accumulator may lie from the exact sum."""

    rounding: torch.Tensor
    """From rounding the partial sums. Random data stays far below it: see noise.py."""
    rest: torch.Tensor
    """From underflow, and from the rounding of fused operands."""
    overflows: torch.Tensor
    """Where fp32 may overflow on the way, although the result does not."""
    overflows_fp16: torch.Tensor
    """The same for an fp16 accumulator."""


def arithmetic_of(problem: Problem, allowances: Collection[str]) -> Arithmetic:
    return Arithmetic(
        problem.fp16_sums,
        has_fp8_allowance(problem, allowances),
        rounded_weights(problem, allowances),
        has_wmma_allowance(problem, allowances),
    )


def has_fp8_allowance(problem: Problem, allowances: Collection[str]) -> bool:
    """Whether "fp8_accumulation" is among the allowances, and speaks of this problem."""
    is_fp8 = all(name.startswith("fp8") for name in problem.formats[:2])
    return is_fp8 and problem.out.format != "fp32" and "fp8_accumulation" in allowances


def has_wmma_allowance(problem: Problem, allowances: Collection[str]) -> bool:
    """Whether "wmma_accumulation" is among the allowances, and the products are not summed as integers."""
    return "wmma_accumulation" in allowances and problem.formats[:2] != ("int8", "int8")


def rounded_weights(problem: Problem, allowances: Collection[str]) -> torch.dtype | None:
    """The type to which `b` may be rounded, if "rounded_weights" is allowed and speaks of this problem."""
    applies = (
        problem.formats[0] in ("bf16", "fp16") and problem.b.scale in named(problem.b.format).inexact_scalings
    )
    return named(problem.formats[0]).dtype if applies and "rounded_weights" in allowances else None


def worst_case(
    factors: Factors, product: torch.Tensor, bias: torch.Tensor, arithmetic: Arithmetic
) -> SumError:
    """The bound of docs/contract.md, before the epilogue and the result's own rounding."""
    k, bias = factors.a.shape[-1], bias.abs().nan_to_num(0, 0)

    def multiply(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.stack([a @ b.mT, _reach(a, factors.a) @ _reach(b, factors.b).mT])

    products, reach = factors.product(widest_magnitude, multiply)
    rounding = torch.zeros_like(products)
    rest = (k + FINISHING_STEPS) * FP32_UNDERFLOW * reach
    if arithmetic.fp16:
        steps = math.ceil(k / FP16_STEP)
        rounding += min(1, steps * FP16_ERROR) * products
        rest += steps * FP16_UNDERFLOW
    if arithmetic.fp8:
        rounding += FP8_CUTS * FP8_ERROR * products
    if arithmetic.wmma:
        rounding += WMMA_TERMS * (k + 1) * WMMA_ERROR * products
        rest += k * FP32_FLUSH * reach + factors.product(widest_magnitude, _flushed)
    overflows = torch.zeros_like(products, dtype=torch.bool)
    if arithmetic.weights:
        info = torch.finfo(arithmetic.weights)
        subnormal, too_large = factors.product(widest_magnitude, functools.partial(_past_the_range, info))
        rounding += info.eps / 2 * products
        rest += info.eps / 2 * info.smallest_normal * subnormal
        overflows = too_large > 0
    if isinstance(factors.a, Bound) or isinstance(factors.b, Bound):
        rest += products - factors.product(magnitude)
    overflows_fp16 = (products + rounding > torch.finfo(torch.float16).max) & arithmetic.fp16

    # No partial sum passes that of all the positive products, or of all the negative ones.
    partial = products.fmin((products + product.abs()) / 2) + rounding + rest + bias
    growth = math.expm1((k + FINISHING_STEPS) * FP32_ERROR)
    rounding += growth * partial
    largest = (1 + growth) * partial
    if isinstance(factors.a, Quantized) or isinstance(factors.b, Quantized):
        largest = largest.maximum(k * reach)  # a sum that has had only some of its scales
    return SumError(rounding, rest, overflows | (largest > torch.finfo(torch.float32).max), overflows_fp16)


def _flushed(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The sum of the products in which a magnitude may be a subnormal's of bf16."""
    return (a * (a <= FP32_FLUSH)) @ b.mT + a @ (b * (b <= FP32_FLUSH)).mT


def _past_the_range(info: torch.finfo, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The sum of the activations that meet a subnormal weight, and how many weights overflow."""
    is_subnormal, is_too_large = (b > 0) & (b < info.smallest_normal), b > info.max
    return torch.stack([a @ is_subnormal.mT.to(a), torch.ones_like(a) @ is_too_large.mT.to(a)])


def _reach(magnitudes: torch.Tensor, operand: Matrix | Bound) -> torch.Tensor:
    """For each row, a factor of at least 1 that none of its values, codes or scales passes."""
    largest = torch.nn.functional.pad(magnitudes, (0, 1), value=1).amax(-1, keepdim=True)
    if not isinstance(operand, Quantized):
        return largest
    for scale in operand.parts.values():
        if scale.is_floating_point() and scale.numel():  # even those of codes that are all zero
            largest = largest.clamp(min=float(scale.float().abs().nan_to_num(0, 0).max()))
    return CODE_RANGE * largest
