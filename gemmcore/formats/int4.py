"""int4, as GPTQ, AWQ and compressed-tensors mean it: codes 0 to 15, two to a byte, scaled in groups."""

from typing import Any

import torch

from gemmcore.formats import _grouped, _nibbles
from gemmcore.formats._format import Format

__all__ = ["INT4"]

_CODES = _grouped.Codes(middle=8, half=8)
_SCALINGS = _grouped.scalings(torch.uint8)


def _encode(x: torch.Tensor, into: Any, rounding: str) -> None:
    for codes, data in _CODES.encoded(x, into):
        data.copy_(_nibbles.packed(codes))


def _decode(matrix: Any, dtype: torch.dtype) -> torch.Tensor:
    return _CODES.decoded(_nibbles.unpacked(matrix.data), matrix, dtype)


def _sample(into: Any, exact: bool, generator: torch.Generator) -> None:
    into.data.copy_(_nibbles.packed(_CODES.sampled(into, exact, generator)))


INT4 = Format(
    "int4",
    4,
    torch.uint8,
    scalings=_SCALINGS,
    encode=_encode,
    decode=_decode,
    sample=_sample,
    k_multiple=2,
    inexact_scalings=frozenset(_SCALINGS),
    largest=_CODES.half - 0.5,
    summary="4-bit integers, two to a byte, with a scale and maybe a zero point for each group along K.",
)
"""The format "int4"."""
