"""MXFP4, from the OCP's MX specification: E2M1 codes, and a power-of-two scale for each 32 along K."""

from typing import Any

import torch

from gemmcore.formats._format import Format, Part

__all__ = ["BLOCK", "MXFP4", "ROUNDING_CARRY"]

BLOCK = 32
"""The number of values along K that share a scale."""

ROUNDING_CARRY: dict[str, int] = {"even": 0x200000, "floor": 0, "rceil": 0x3FFFFF}
"""What each rule adds to the fp32 bits of a block's largest magnitude before its exponent is read."""

_NAN_SCALE = 255
_HEADROOM = 4  # with which fp32 and bf16 hold every value: the largest is 1.5 × 2^129
_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5)  # between magnitudes; at every other one a tie goes up


def _encode(x: torch.Tensor, into: Any, rounding: str) -> None:
    blocks = x.float().unflatten(-1, (-1, BLOCK))
    bits = (blocks.view(torch.int32) & 0x7FFFFFFF).amax(-1, keepdim=True)
    finite = bits < 0x7F800000
    scale = (((bits * finite + ROUNDING_CARRY[rounding]) >> 23) - 2).clamp_(min=0)
    scaled = blocks.abs().mul_(((254 - scale) << 23).view(torch.float32))
    codes = blocks.signbit().to(torch.uint8) << 3
    for index, midpoint in enumerate(_MIDPOINTS):
        codes += scaled >= midpoint if index % 2 else scaled > midpoint
    codes = (codes * finite).flatten(-2)
    into.data.copy_(codes[..., 0::2] | codes[..., 1::2] << 4)
    into.scale.copy_(torch.where(finite, scale, _NAN_SCALE).squeeze(-1))


def _decode(matrix: Any, dtype: torch.dtype) -> torch.Tensor:
    codes = torch.stack([matrix.data & 15, matrix.data >> 4], -1).to(torch.int16)
    halves = ((codes & 7) << 9 | (codes & 8) << 12).view(torch.float16)  # the value × 2^-14
    values = halves.flatten(-2).to(dtype).mul_(2**14 / _HEADROOM)
    blocks = values.unflatten(-1, (matrix.scale.shape[-1], BLOCK))
    blocks.mul_(matrix.scale.view(torch.float8_e8m0fnu).to(dtype).unsqueeze(-1))
    return values


def _sample(into: Any, exact: bool, generator: torch.Generator) -> None:
    into.data.random_(0, 256, generator=generator)
    into.scale.random_(*((126, 129) if exact else (122, 127)), generator=generator)


MXFP4 = Format(
    "mxfp4",
    4,
    torch.uint8,
    scalings={None: (Part("scale", torch.uint8, 1, BLOCK, dtype_alias=torch.float8_e8m0fnu),)},
    encode=_encode,
    decode=_decode,
    sample=_sample,
    k_multiple=BLOCK,
    exact_in=(torch.bfloat16,),
    headroom=_HEADROOM,
    roundings=tuple(ROUNDING_CARRY),
    dtype_alias=torch.float4_e2m1fn_x2,
    summary="E2M1 codes, two to a byte, with an E8M0 scale for each 32 along K.",
)
"""The format "mxfp4"."""
