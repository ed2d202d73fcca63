"""The statistical test beside the bound: where the products' signs are random, so are the rounding errors.

The worst-case bound grows as K · Σ|a·b|, and at a long K it would pass a kernel that drops products. But
terms of random sign make partial sums of only about √K terms, and errors that cancel in the same way.
Each element is tested for such signs first, so structured inputs are judged by the bound alone.
"""

import math

import torch
import torch.nn.functional as F

from gemmcore._reference import bounds
from gemmcore._reference.bounds import Arithmetic

SIGN_DEVIATIONS = 4
"""Signs count as random within so many standard deviations. More tests more elements, but less safely."""
WORST_ROUNDINGS = 3
"""Times √n: how many of n roundings may go the same way at their largest. Over five standard deviations."""
TRUNCATING_STEP = 8
"""Tensor cores truncate their fp32 accumulator once for so many values of k. Those errors do not cancel."""


def have_random_signs(terms: torch.Tensor) -> torch.Tensor:
    """For each row of products: no sign prevails at any magnitude, in any run of k or at any stride."""
    by_size = terms.gather(-1, terms.abs().argsort(descending=True, stable=True)).sign()
    balanced = by_size.cumsum(-1) ** 2 <= SIGN_DEVIATIONS**2 * by_size.abs().cumsum(-1)
    return balanced.all(-1) & _is_white(terms) & _is_white(terms.sign())


def largest_partial_sum(terms: torch.Tensor, magnitudes: torch.Tensor) -> torch.Tensor:
    """The largest sum of a run of terms, plus the typical size of any other subset's."""
    sums = F.pad(terms.cumsum(-1), (1, 0))
    return sums.amax(-1) - sums.amin(-1) + magnitudes.square().sum(-1).sqrt()


def tolerance(
    terms: torch.Tensor, magnitudes: torch.Tensor, bias: torch.Tensor, arithmetic: Arithmetic
) -> torch.Tensor:
    """For each row of products with random signs, the rounding error that a right kernel stays within."""
    k, partial = terms.shape[-1], largest_partial_sum(terms, magnitudes)
    steps = bounds.FINISHING_STEPS + WORST_ROUNDINGS * math.sqrt(k) + k / TRUNCATING_STEP
    error = steps * bounds.FP32_ERROR * (partial + bias.abs())
    if arithmetic.fp16:
        error += WORST_ROUNDINGS * math.sqrt(math.ceil(k / bounds.FP16_STEP)) * bounds.FP16_ERROR * partial
    if arithmetic.weights:
        error += (
            WORST_ROUNDINGS * torch.finfo(arithmetic.weights).eps / 2 * magnitudes.square().sum(-1).sqrt()
        )
    if arithmetic.wmma:  # its errors all pull towards zero, so none cancel
        error += bounds.WMMA_TERMS * (k + 1) * bounds.WMMA_ERROR * partial
    if arithmetic.fp8:
        spans = [
            F.pad(each, (0, -k % bounds.FP8_SPAN)).unflatten(-1, (-1, bounds.FP8_SPAN))
            for each in (terms, magnitudes)
        ]
        cuts = spans[0].shape[-2] * bounds.FP8_CUTS
        error += WORST_ROUNDINGS * math.sqrt(cuts) * bounds.FP8_ERROR * largest_partial_sum(*spans).amax(-1)
    return error


def _is_white(rows: torch.Tensor) -> torch.Tensor:
    """Whether no frequency stands out, as one does for halves, runs or lanes of one sign."""
    power = torch.fft.rfft(rows, 2 * rows.shape[-1]).abs().amax(-1) ** 2
    is_flat: torch.Tensor = power <= SIGN_DEVIATIONS**2 * rows.square().sum(-1)
    return is_flat
