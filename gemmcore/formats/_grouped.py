"""What int4 and int8 share: integer codes, with a float scale and maybe a zero point for each group along K.

The real value is (q − z) · s. With no zero points, z is the middle code: 8 for int4, and 0 for int8. With an
"order" (GPTQ's act-order) the stored columns are sorted by group, and stored column j is real column
order[j].

The encoder is round-to-nearest. Every step is one IEEE operation in fp32, and `rint` takes ties to even. With
H = 2^(bits − 1), and with `low` ≤ 0 ≤ `high` the extremes of a group and of zero:

    without zero points   s = up(max(high / (H − 0.5), −low / (H + 0.5)))    z = middle
    with them             s = up(high / (2H − 1) − low / (2H − 1))           z = middle − H + rint(−low / s)
    q = clamp(rint(x / s) + z, middle − H, middle + H − 1)

`up` rounds up to the scale's type, so no value is more than half a step from its code, and it turns 0 into 1.
A group with a NaN or an infinity gets a NaN scale, and q = z = middle. An order is filled with 0 to K − 1.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from gemmcore.formats._format import ORDER, ZERO, Part
from gemmcore.formats._pieces import pieces

GROUP_SIZES = (128, 64, 32)
SCALE_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def scalings(zero_dtype: torch.dtype) -> dict[str | None, tuple[Part, ...]]:
    """From "group128_bf16" to "group32_fp32_zero_ordered", and from "row_bf16" to "row_fp32_zero"."""

    def variants(k: int | None, dtype: torch.dtype) -> Iterator[tuple[str, tuple[Part, ...]]]:
        scale, zero = Part("scale", dtype, 1, k), Part(ZERO, zero_dtype, 1, k)
        for suffix, parts in (("", (scale,)), ("_zero", (scale, zero))):
            yield suffix, parts
            if k:
                yield f"{suffix}_ordered", (*parts, Part(ORDER, torch.int32, None, 1))

    return {
        f"{f'group{k}' if k else 'row'}_{name}{suffix}": parts
        for k in (*GROUP_SIZES, None)
        for name, dtype in SCALE_TYPES.items()
        for suffix, parts in variants(k, dtype)
    }


class Codes(NamedTuple):
    """The integers from `middle - half` to `middle + half - 1`."""

    middle: int
    half: int

    def encoded(self, x: torch.Tensor, into: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Fills in the parts. Yields, for each piece, its codes as floats and the tensor where they go."""
        if ORDER in into.parts:
            into.parts[ORDER].copy_(torch.arange(x.shape[-1], device=x.device))
        k, size = x.shape[-1], _group_size(into)
        for index in pieces(x.shape):
            piece = into[index]
            groups = F.pad(x[index].float(), (0, -k % size)).unflatten(-1, (-1, size))
            scale, zero = self._parameters(groups, piece.scale.dtype, ZERO in piece.parts)
            piece.scale.copy_(scale.squeeze(-1))
            if ZERO in piece.parts:
                piece.parts[ZERO].copy_(zero.squeeze(-1))
            codes = (groups / scale).round_().nan_to_num_(0).add_(zero)
            codes.clamp_(self.middle - self.half, self.middle + self.half - 1)
            yield codes.flatten(-2)[..., :k], piece.data

    def _parameters(
        self, groups: torch.Tensor, dtype: torch.dtype, has_zero: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        high, depth = groups.amax(-1, keepdim=True).clamp(min=0), -groups.amin(-1, keepdim=True).clamp(max=0)
        if not has_zero:
            step = torch.maximum(divided(high, self.half - 0.5), divided(depth, self.half + 0.5))
            return _rounded_up(step, dtype), torch.full_like(step, self.middle)
        steps = 2 * self.half - 1
        scale = _rounded_up(divided(high, steps) + divided(depth, steps), dtype)
        above_lowest = (depth / scale).round_().nan_to_num_(self.half).clamp_(max=steps)
        return scale, above_lowest + (self.middle - self.half)

    def decoded(self, codes: torch.Tensor, matrix: Any, dtype: torch.dtype) -> torch.Tensor:
        """The real values of a matrix, given its codes one to an element."""
        spread = {
            part.name: part.for_each_value(tensor, codes.shape)
            for part, tensor in matrix._described_parts()
            if part.name != ORDER
        }
        values = codes.to(dtype).sub_(spread.get(ZERO, self.middle)).mul_(spread["scale"])
        if ORDER not in matrix.parts:
            return values
        return values.gather(-1, matrix.parts[ORDER].argsort(stable=True).expand(values.shape))

    def sampled(self, into: Any, exact: bool, generator: torch.Generator) -> torch.Tensor:
        """Fills in random parts, with scales of both signs, and returns the codes."""

        def integers(shape: torch.Size, low: int, high: int) -> torch.Tensor:
            return torch.randint(low, high, shape, generator=generator, device=into.device, dtype=torch.int16)

        lowest, end, groups = self.middle - self.half, self.middle + self.half, into.scale.shape
        codes, zero = integers(into.shape, lowest, end), integers(groups, lowest, end)
        if ZERO in into.parts:
            into.parts[ZERO].copy_(zero)
        else:
            zero.fill_(self.middle)
        if ORDER in into.parts:
            order = into.parts[ORDER]
            order.copy_(torch.rand(order.shape, generator=generator, device=into.device).argsort())
        if exact:
            spread = zero.repeat_interleave(_group_size(into), -1)[..., : codes.shape[-1]]
            codes = spread + (codes - spread).fmod(_EXACT_STEPS)
            into.scale.copy_((1 << integers(groups, 0, 3)) / 4)
        else:
            into.scale.uniform_(1 / self.half, 4 / self.half, generator=generator)
        into.scale.mul_(2 * integers(groups, 0, 2) - 1)
        return codes


_EXACT_STEPS = 32  # exact test data lies fewer steps than this from its zero point


def divided(values: torch.Tensor, divisor: float) -> torch.Tensor:
    """By a tensor: torch may turn division by a number into multiplication by its reciprocal."""
    return values / torch.full_like(values, divisor)


def _group_size(matrix: Any) -> int:
    return matrix._described_parts()[0][0].k or max(1, matrix.shape[-1])


def _rounded_up(step: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The scale for that step, in fp32."""
    nearest = step.to(dtype)
    bits = nearest.view(torch.int32 if dtype == torch.float32 else torch.int16)
    scale = (bits + (nearest.float() < step)).view(dtype).float()
    return torch.where(scale.isfinite(), torch.where(scale > 0, scale, 1), torch.nan)
