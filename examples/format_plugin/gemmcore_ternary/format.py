"""Ternary weights: each is -1, 0 or 1 times a bf16 scale, which 64 of them along K share.

A code has two bits and is the value plus one, so the unused code 3 means 2. A byte holds four codes, the
first in its lowest bits.
"""

import torch

from gemmcore import Quantized
from gemmcore.formats import Format, Packing, Part

GROUP = 64
VECTOR_BYTES = GROUP // 4
WARP_ROWS = 32


def _shifts(device: torch.device) -> torch.Tensor:
    return torch.arange(0, 8, 2, dtype=torch.uint8, device=device)


def encode(x: torch.Tensor, into: Quantized, rounding: str) -> None:
    """The scale is the group's mean magnitude, summed in float64 so that every device finds the same."""
    groups = x.float().unflatten(-1, (-1, GROUP))
    into.scale.copy_(groups.abs().double().mean(-1))
    values = (groups / into.scale.unsqueeze(-1)).nan_to_num(0).round().clamp(-1, 1)
    codes = (values + 1).to(torch.uint8).flatten(-2).unflatten(-1, (-1, 4))
    into.data.copy_((codes << _shifts(x.device)).sum(-1))


def decode(matrix: Quantized, dtype: torch.dtype) -> torch.Tensor:
    codes = (matrix.data.unsqueeze(-1) >> _shifts(matrix.device) & 3).flatten(-2)
    return (codes.to(dtype) - 1) * matrix.scale.to(dtype).repeat_interleave(GROUP, -1)


def sample(into: Quantized, exact: bool, generator: torch.Generator) -> None:
    into.data.random_(0, 256, generator=generator)
    if exact:
        into.scale.random_(1, 9, generator=generator).div_(4)
    else:
        into.scale.uniform_(0.5, 2, generator=generator)


TERNARY = Format(
    "ternary",
    bits=2,
    dtype=torch.uint8,
    scalings={None: (Part("scale", torch.bfloat16, rows=1, k=GROUP),)},
    encode=encode,
    decode=decode,
    sample=sample,
    k_multiple=GROUP,
    summary="-1, 0 or 1, in two bits, with a bf16 scale for each 64 along K.",
)


def _to_lanes(data: torch.Tensor) -> list[torch.Tensor]:
    vectors = data.view(len(data) // WARP_ROWS, WARP_ROWS, -1, VECTOR_BYTES)
    return [vectors.transpose(1, 2).flatten(1)]


def _from_lanes(data: torch.Tensor) -> list[torch.Tensor]:
    vectors = data.unflatten(1, (-1, WARP_ROWS, VECTOR_BYTES)).transpose(1, 2)
    return [vectors.flatten(2).flatten(0, 1)]


LANES = Packing(
    "lanes",
    TERNARY.name,
    groups={"data": (WARP_ROWS, GROUP)},
    pack=_to_lanes,
    unpack=_from_lanes,
    summary="The same group of 32 rows side by side, so that a warp reads them in one piece.",
)
