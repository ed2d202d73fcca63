"""MXFP4, from the OCP's MX specification: E2M1 codes, and a power-of-two scale for each 32 along K."""

from typing import Any

import torch

from gemmcore.formats import _microscaled, _nibbles
from gemmcore.formats._format import Format

__all__ = ["BLOCK", "MXFP4", "ROUNDING_CARRY"]

BLOCK = _microscaled.BLOCK
"""The number of values along K that share a scale."""

ROUNDING_CARRY: dict[str, int] = {"even": 0x200000, "floor": 0, "rceil": 0x3FFFFF}
"""What each rule adds to the fp32 bits of a block's largest magnitude before its exponent is read."""

_HEADROOM = 4  # with which fp32 and bf16 hold every value: the largest is 1.5 × 2^129


def _encode(x: torch.Tensor, into: Any, rounding: str) -> None:
    values = _microscaled.scaled(x, into, ROUNDING_CARRY[rounding], largest_exponent=2)
    into.data.copy_(_nibbles.packed(_nibbles.to_e2m1(values)))


def _decode(matrix: Any, dtype: torch.dtype) -> torch.Tensor:
    return _microscaled.apply_scales(_nibbles.from_e2m1(matrix.data, dtype, _HEADROOM), matrix.scale)


def _sample(into: Any, exact: bool, generator: torch.Generator) -> None:
    into.data.random_(0, 256, generator=generator)
    into.scale.random_(*((126, 129) if exact else (122, 127)), generator=generator)


MXFP4 = Format(
    "mxfp4",
    4,
    torch.uint8,
    scalings=_microscaled.SCALINGS,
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
