"""A MoE layer in float64, with how far a right result may lie from it.

The first GEMM's error gives each activation an interval. Both ends are rounded, and quantised, as a kernel
would do it, and what is left between them is the doubt that the second GEMM carries on. With exact first sums
there is hardly any, so the bound is then nearly that of one GEMM.
"""

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch

from gemmcore._reference import noise
from gemmcore._reference.bounds import FP32_ERROR, arithmetic_of, worst_case
from gemmcore._reference.buffers import bits
from gemmcore._reference.comparing import Expected, expected_of
from gemmcore._reference.finishing import bias_of, half_ulp
from gemmcore._reference.fusion import Estimate
from gemmcore._reference.groups import runs
from gemmcore._reference.values import Factors, magnitude, real, widen
from gemmcore._spec.prepared import unwrap
from gemmcore._spec.spec import GemmSpec, MoeSpec
from gemmcore.formats import _codec
from gemmcore.formats._quantized import Matrix, gathered, plain
from gemmcore.formats._registry import named

DOUBT_DEVIATIONS = 6
"""Times the root of the summed squares: how far doubts add up when their products have random signs."""


class Hidden(NamedTuple):
    """What the second GEMM multiplies, with a row for each id that counts, sorted by expert."""

    values: Matrix
    worst: torch.Tensor
    """How far a kernel's values may lie from these."""
    typical: torch.Tensor
    """The same, with the errors that quantising is seen to make here in place of the largest possible."""


class Layer:
    def __init__(self, spec: MoeSpec, allowances: Collection[str], exact: bool) -> None:
        self._spec, self._stages, self._dtype = spec, spec.problem.stages, spec.a.dtype
        self._arithmetic = [arithmetic_of(stage, allowances) for stage in self._stages]
        ids, count = spec.expert_ids.long().flatten(), spec.b.shape[0]
        pairs = ((ids >= 0) & (ids < count)).nonzero().flatten()
        pairs = pairs[ids[pairs].argsort(stable=True)]
        ends = ids[pairs].bincount(minlength=count).cumsum(0).tolist()
        self._runs = list(runs(ends, len(pairs)))
        self._weights = widen(spec.expert_weights.flatten()[pairs]).unsqueeze(1)
        self._tokens = (pairs // spec.expert_ids.shape[1]).to(self._weights.device)
        self._hidden = self._rounded(self._activations(exact and not self._arithmetic[0].wmma))
        # Of the error, `tighten` may lower the loose part, and not the firm one.
        self._value, self._loose, self._firm, self._overflows = self._weights.new_zeros((4, *spec.a.shape))
        for rows, second in self._gemms(1, self._hidden.values):
            self._add(rows, second)

    def expected(self) -> Expected:
        error = (self._loose + self._firm).nan_to_num(math.inf, math.inf)
        rounding = half_ulp(Estimate(self._value, error), self._dtype)
        return Expected(self._value, error + rounding, rounding, self._overflows > 0)

    def tighten(self, index: tuple[torch.Tensor, ...]) -> None:
        """Lowers the error of those among the elements whose products have random signs in every expert."""
        tokens, columns = index
        total = torch.zeros(len(tokens), dtype=torch.float64)
        for rows, second in self._gemms(1, self._hidden.values):
            which, row = (tokens.unsqueeze(1) == self._tokens[rows]).nonzero().unbind(1)
            if not len(which) or not self._stages[1].k:
                continue
            factors, own = Factors(second), (row, columns[which])
            terms, bias = factors.terms(real, own), bias_of(second).expand(self._stages[1].n)[own[1]].cpu()
            tolerance = noise.tolerance(terms, factors.terms(magnitude, own), bias, self._arithmetic[1])
            tolerance += factors.drift(self._arithmetic[1].weights, own)
            factors.a = self._hidden.typical[rows]
            tolerance += DOUBT_DEVIATIONS * factors.terms(real, own).norm(dim=-1)
            tolerance = tolerance.where(noise.have_random_signs(terms), math.inf)
            total.index_add_(0, which.cpu(), tolerance * self._weights[rows][row, 0].abs().cpu())
        self._loose[index] = self._loose[index].fmin(total.to(self._loose.device))

    def _gemms(self, stage: int, a: Matrix) -> Iterator[tuple[slice, GemmSpec]]:
        spec = self._spec
        b, bias, epilogue = (spec.down, spec.down_bias, None) if stage else (spec.b, spec.bias, spec.epilogue)
        for expert, rows in self._runs:
            own = a[rows] if stage else gathered(a, self._tokens[rows].to(a.device))
            operands = own, plain(unwrap(b)[expert]), None if bias is None else bias[expert]
            yield rows, GemmSpec(*operands, epilogue=epilogue, out_dtype=self._dtype)

    def _multiplied(self, stage: int, floats: torch.Tensor) -> Any:
        scale = self._spec.a_scale
        scale = scale.flatten().expand(2)[stage] if isinstance(scale, torch.Tensor) else scale
        return _codec.multiplied_a(floats, self._stages[stage], scale) if self._spec.quantize_a else floats

    def _activations(self, exact: bool) -> Estimate:
        """Before they are rounded. Their error is infinite where a sum may have overflowed."""
        value, error = self._weights.new_zeros((2, len(self._tokens), self._stages[1].k))
        for rows, first in self._gemms(0, self._multiplied(0, self._spec.a.detach())):
            factors, bias = Factors(first), bias_of(first)
            product = factors.product()
            if exact:
                expected = expected_of(first, (product.float() + bias.float()).double(), None)
            else:
                off = worst_case(factors, product, bias, self._arithmetic[0])
                expected = expected_of(first, product + bias, off)
            value[rows], error[rows] = expected.value, expected.bound - expected.rounding
        return Estimate(value, error.nan_to_num(math.inf, math.inf))

    def _rounded(self, activations: Estimate) -> Hidden:
        value, error = activations
        sizes = value.abs(), (value.abs() - error).clamp(min=0), value.abs() + error
        floats = [each.copysign(value).float().to(self._spec.a.device, self._dtype) for each in sizes]
        matrices = [self._multiplied(1, each) for each in floats]
        reals, floats = [real(each) for each in matrices], [widen(each) for each in floats]

        is_certain = (floats[1] == floats[2]) | value.isnan()
        is_certain |= reals[0].isnan() & reals[1].isnan()  # in a row that has a NaN for its scale

        def spread(least: torch.Tensor, most: torch.Tensor) -> torch.Tensor:
            width = (most - least).abs() * (1 + (error > value.abs()))  # twice if the sign is in doubt
            return width.nan_to_num(math.inf, math.inf).masked_fill(is_certain, 0)

        worst = typical = spread(*reals[1:])
        if self._spec.quantize_a and value.numel():
            # Where a scale is in doubt, every code under it is.
            is_settled = torch.ones_like(value[:, :1], dtype=torch.bool)
            for least, most in zip(matrices[1].tensors[1:], matrices[2].tensors[1:], strict=True):
                is_settled &= (bits(least) == bits(most)).all(-1, keepdim=True).to(value.device)
            moves = torch.stack([(after - before).abs() for after, before in zip(reals, floats, strict=True)])
            seen = (spread(*floats[1:]) + 2 * moves.amax(0)).nan_to_num(math.inf, math.inf)
            largest = floats[2].abs().amax(() if self._spec.a_scale == "tensor" else -1, keepdim=True)
            # No format moves a value by more than this share of the largest: 1/4 in four bits, 1/8 in eight.
            step = largest.nan_to_num(0, math.inf) / named(self._stages[1].formats[0]).bits
            worst, typical = worst.where(is_settled, seen + step), typical.where(is_settled, seen)
        return Hidden(matrices[0], worst, typical)

    def _add(self, rows: slice, second: GemmSpec) -> None:
        """One expert's results, which may be rounded, and then go into a sum of k terms in fp32."""
        factors, bias, doubt = Factors(second), bias_of(second), self._hidden.worst[rows]
        product = factors.product()
        error, result = worst_case(factors, product, bias, self._arithmetic[1]), product + bias
        carried = factors.product(magnitude, lambda _, b: doubt.nan_to_num(0, 0) @ b.mT)
        loose = (error.rounding + carried).masked_fill(doubt.isinf().any(-1, keepdim=True), math.inf)
        size = result.abs().nan_to_num(0, 0) + loose + error.rest
        firm = error.rest + half_ulp(Estimate(result, loose + error.rest), self._dtype)
        firm += (self._spec.expert_ids.shape[1] + 1) * FP32_ERROR * size
        overflows = error.overflows | (size > torch.finfo(self._dtype).max)

        tokens, weights = self._tokens[rows], self._weights[rows]
        self._value.index_add_(0, tokens, weights * result)
        for total, own in ((self._loose, loose), (self._firm, firm)):
            total.index_add_(0, tokens, weights.abs().nan_to_num(0, 0) * own)
        self._overflows.index_add_(0, tokens, overflows.double())
