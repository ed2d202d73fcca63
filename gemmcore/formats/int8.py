"""int8: symmetric with fp32 scales, as FP8 has them; in groups, as int4 is; or bare, as integers."""

from typing import Any

import torch

from gemmcore.formats import _grouped, _scaled
from gemmcore.formats._format import Format

__all__ = ["INT8"]

_RANGE = 127.5  # half of the width from -128 to 127
_SCALE_OF_ZEROS = 2.0**-23  # torchao's
_CODES = _grouped.Codes(middle=0, half=128)
_IN_GROUPS = _grouped.scalings(torch.int8)


def _encode(x: torch.Tensor, into: Any, rounding: str) -> None:
    if into.scaling in _IN_GROUPS:
        for codes, data in _CODES.encoded(x, into):
            data.copy_(codes)
    else:
        _scaled.fill_scales(x, into, _RANGE, _SCALE_OF_ZEROS)
        _encode_scaled(x, into)


def _encode_scaled(x: torch.Tensor, into: Any) -> None:
    for values, scale, codes in _scaled.scaled_pieces(x, into):
        codes.copy_((values * scale.reciprocal()).round_().clamp_(-128, 127).nan_to_num_(0))


def _decode(matrix: Any, dtype: torch.dtype) -> torch.Tensor:
    if matrix.scaling in _IN_GROUPS:
        return _CODES.decoded(matrix.data, matrix, dtype)
    return _scaled.decode(matrix, dtype)


def _sample(into: Any, exact: bool, generator: torch.Generator) -> None:
    if into.scaling in _IN_GROUPS:
        into.data.copy_(_CODES.sampled(into, exact, generator))
    else:
        _scaled.sample(into, exact, generator)


INT8 = Format(
    "int8",
    8,
    torch.int8,
    scalings=_scaled.SCALINGS | _IN_GROUPS,
    encode=_encode,
    encode_scaled=_encode_scaled,
    decode=_decode,
    sample=_sample,
    exact_in=_scaled.EXACT_IN,
    inexact_scalings=frozenset(_IN_GROUPS),
    largest=_RANGE,
    plain=True,
    summary="8-bit integers, with FP8's fp32 scales or with int4's groups; or a bare tensor of them.",
)
"""The format "int8"."""
