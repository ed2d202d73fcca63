"""MXFP8, from the OCP's MX specification: E4M3 codes, and a power-of-two scale for each 32 along K.

The scale byte is max(0, e − 8), where e is the exponent field of the block's largest magnitude in fp32 after
`ROUNDING_CARRY` has been added to its bits. Values are multiplied by 2^(127 − byte), clamped to ±448, and
rounded to the nearest code with ties to even. A block with a NaN or an infinity gets 255, and codes of zero.
"""

from typing import Any

import torch

from gemmcore.formats import _microscaled, _scaled
from gemmcore.formats._format import Format

__all__ = ["BLOCK", "MXFP8", "ROUNDING_CARRY"]

BLOCK = _microscaled.BLOCK
"""The number of values along K that share a scale."""

ROUNDING_CARRY: dict[str, int] = {"even": 0x200000, "floor": 0, "rceil": 0x1FFFFF}
"""What each rule adds to the fp32 bits of a block's largest magnitude before its exponent is read."""

_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_HEADROOM = 256  # with which fp32 holds every value: the largest is 1.75 × 2^135


def _encode(x: torch.Tensor, into: Any, rounding: str) -> None:
    values = _microscaled.scaled(x, into, ROUNDING_CARRY[rounding], largest_exponent=8)
    into.data.copy_(values.clamp_(-_LARGEST, _LARGEST))


def _decode(matrix: Any, dtype: torch.dtype) -> torch.Tensor:
    return _microscaled.apply_scales(matrix.data.to(dtype).mul_(1 / _HEADROOM), matrix.scale)


def _sample(into: Any, exact: bool, generator: torch.Generator) -> None:
    _scaled.sample_codes(into, exact, generator)
    into.scale.random_(*((126, 129) if exact else (120, 123)), generator=generator)


MXFP8 = Format(
    "mxfp8",
    8,
    torch.float8_e4m3fn,
    scalings=_microscaled.SCALINGS,
    encode=_encode,
    decode=_decode,
    sample=_sample,
    k_multiple=BLOCK,
    headroom=_HEADROOM,
    roundings=tuple(ROUNDING_CARRY),
    summary="E4M3 codes, with an E8M0 scale for each 32 along K.",
)
"""The format "mxfp8"."""
