"""NVFP4: E2M1 codes, an E4M3 scale for each 16 along K, and an fp32 global scale for each row or for all.

The real value is code × scale × global scale. Each step of the encoder is one IEEE operation in fp32:

    global scale   g = max(largest magnitude / 2688, 2^-126); 1 for zeros; NaN with a NaN or an infinity
    scale          s = e4m3(clamp((the block's largest magnitude / 6) / g, 2^-9, 448))
    code           e2m1(x / (s · g))

Both conversions round to the nearest with ties to even, and the second saturates. Where g is NaN, s is 2^-9
and the codes are zero.
"""

from typing import Any

import torch

from gemmcore.formats import _nibbles, _scaled
from gemmcore.formats._format import Format, Part
from gemmcore.formats._grouped import divided
from gemmcore.formats._pieces import pieces

__all__ = ["BLOCK", "NVFP4"]

BLOCK = 16
"""The number of values along K that share a scale."""

_GLOBAL = "global_scale"
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-9, 448
_LARGEST = _nibbles.E2M1_LARGEST * _LARGEST_SCALE
_SCALINGS: dict[str | None, tuple[Part, ...]] = {
    name: (
        Part("scale", torch.float8_e4m3fn, 1, BLOCK),
        Part(_GLOBAL, torch.float32, rows, None, factor=True),
    )
    for name, rows in (("row", 1), ("tensor", None))
}


def _encode(x: torch.Tensor, into: Any, rounding: str) -> None:
    largest = _scaled.largest_of(x, _SCALINGS[into.scaling][1]).float()
    into.parts[_GLOBAL].copy_(_scaled.scale_for(largest, _LARGEST, scale_of_zeros=1))
    _encode_scaled(x, into)


def _encode_scaled(x: torch.Tensor, into: Any) -> None:
    for index in pieces(x.shape):
        piece, blocks = into[index], x[index].float().unflatten(-1, (-1, BLOCK))
        outer = piece.parts[_GLOBAL].unsqueeze(-1)
        wanted = divided(blocks.abs().amax(-1, keepdim=True), _nibbles.E2M1_LARGEST) / outer
        piece.scale.copy_(wanted.nan_to_num_(0).clamp_(_SMALLEST_SCALE, _LARGEST_SCALE).squeeze(-1))
        values = (blocks / (piece.scale.float().unsqueeze(-1) * outer)).nan_to_num_(0)
        piece.data.copy_(_nibbles.packed(_nibbles.to_e2m1(values.flatten(-2))))


def _decode(matrix: Any, dtype: torch.dtype) -> torch.Tensor:
    values = _nibbles.from_e2m1(matrix.data, dtype)
    values.unflatten(-1, (matrix.scale.shape[-1], BLOCK)).mul_(matrix.scale.to(dtype).unsqueeze(-1))
    return values


def _sample(into: Any, exact: bool, generator: torch.Generator) -> None:
    scale, outer = torch.empty_like(into.scale, dtype=torch.float32), into.parts[_GLOBAL]
    into.data.random_(0, 256, generator=generator)
    if exact:
        into.scale.copy_(scale.random_(1, 3, generator=generator))
        outer.random_(-1, 2, generator=generator).exp2_()
    else:
        into.scale.copy_(scale.uniform_(32, _LARGEST_SCALE, generator=generator))
        outer.uniform_(1 / 1200, 1 / 300, generator=generator)


NVFP4 = Format(
    "nvfp4",
    4,
    torch.uint8,
    scalings=_SCALINGS,
    encode=_encode,
    encode_scaled=_encode_scaled,
    decode=_decode,
    sample=_sample,
    k_multiple=BLOCK,
    exact_in=_scaled.EXACT_IN,
    largest=_LARGEST,
    dtype_alias=torch.float4_e2m1fn_x2,
    summary="E2M1 codes, two to a byte, with an E4M3 scale for each 16 along K and an fp32 global scale.",
)
"""The format "nvfp4"."""
