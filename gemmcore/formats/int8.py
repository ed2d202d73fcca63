"""int8: symmetric, with an fp32 scale per channel or per tensor; or bare, as integers."""

from typing import Any

import torch

from gemmcore.formats import _scaled
from gemmcore.formats._format import Format

__all__ = ["INT8"]

_RANGE = 127.5  # half of the width from -128 to 127
_SCALE_OF_ZEROS = 2.0**-23  # torchao's


def _encode(x: torch.Tensor, into: Any, rounding: str) -> None:
    for values, scale, codes in _scaled.scaled_pieces(x, into, _RANGE, _SCALE_OF_ZEROS):
        codes.copy_((values * scale.reciprocal()).round_().clamp_(-128, 127).nan_to_num_(0))


INT8 = Format(
    "int8",
    8,
    torch.int8,
    scalings={name: _scaled.SCALINGS[name] for name in ("row", "tensor")},
    encode=_encode,
    decode=_scaled.decode,
    sample=_scaled.sample,
    exact_in=_scaled.EXACT_IN,
    largest=_RANGE,
    plain=True,
    summary="Symmetric 8-bit integers with an fp32 scale; or a bare tensor of them.",
)
"""The format "int8"."""
