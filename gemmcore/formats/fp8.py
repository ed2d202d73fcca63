"""FP8 E4M3, in the OCP's dialect and in that of AMD's MI300, with fp32 scales."""

from typing import Any

import torch

from gemmcore.formats import _scaled
from gemmcore.formats._format import Format

__all__ = ["E4M3", "E4M3_FNUZ"]


def _encode(x: torch.Tensor, into: Any, rounding: str) -> None:
    _scaled.fill_scales(x, into, torch.finfo(into.data.dtype).max, scale_of_zeros=1)
    _encode_scaled(x, into)


def _encode_scaled(x: torch.Tensor, into: Any) -> None:
    limit = torch.finfo(into.data.dtype).max
    for values, scale, codes in _scaled.scaled_pieces(x, into):
        codes.copy_((values / scale).clamp_(-limit, limit).nan_to_num_(0))


def _dialect(name: str, dtype: torch.dtype, summary: str, *short_names: str) -> Format:
    return Format(
        name,
        8,
        dtype,
        scalings=_scaled.SCALINGS,
        encode=_encode,
        encode_scaled=_encode_scaled,
        decode=_scaled.decode,
        sample=_scaled.sample,
        exact_in=_scaled.EXACT_IN,
        largest=torch.finfo(dtype).max,
        short_names=short_names,
        summary=summary,
    )


E4M3 = _dialect("fp8_e4m3", torch.float8_e4m3fn, "The OCP's FP8 E4M3, up to 448, with fp32 scales.", "fp8")
"""The format "fp8_e4m3", or "fp8" for short."""
E4M3_FNUZ = _dialect("fp8_e4m3fnuz", torch.float8_e4m3fnuz, "The MI300's FP8, up to 240, with fp32 scales.")
"""The format "fp8_e4m3fnuz"."""
