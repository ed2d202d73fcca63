"""What FP8 and int8 share: one byte for each value, and an fp32 scale that kernels apply to the sums."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from gemmcore.formats._format import Part
from gemmcore.formats._grouped import divided
from gemmcore.formats._pieces import pieces

SCALE_BLOCK = 128
"""The side of a block, and the length of a group, that shares an fp32 scale: DeepSeek's."""

SCALINGS: dict[str | None, tuple[Part, ...]] = {
    name: (Part("scale", torch.float32, rows, k, factor=True),)
    for name, rows, k in (
        ("row", 1, None),
        ("tensor", None, None),
        ("group", 1, SCALE_BLOCK),
        ("block", SCALE_BLOCK, SCALE_BLOCK),
    )
}
EXACT_IN = (torch.bfloat16, torch.float16)
SMALLEST_SCALE = torch.finfo(torch.float32).smallest_normal


def fill_scales(x: torch.Tensor, into: Any, limit: float, scale_of_zeros: float) -> None:
    """So that the largest magnitude under each scale gets the code `limit`."""
    (part,) = SCALINGS[into.scaling]
    into.scale.copy_(scale_for(largest_of(x, part), limit, scale_of_zeros))


def scaled_pieces(x: torch.Tensor, into: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """For each piece: x in fp32, its scales, and where its codes go."""
    (part,) = SCALINGS[into.scaling]
    for index in pieces(x.shape, part.rows or 1):
        piece = into[index]
        yield x[index].float(), part.for_each_value(piece.scale, piece.shape), piece.data


def largest_of(x: torch.Tensor, part: Part) -> torch.Tensor:
    """The largest magnitude among the values that share each scale."""
    if part.is_scalar:
        return torch.stack([x[index].abs().amax() for index in pieces(x.shape)]).amax()

    def of_groups(magnitudes: torch.Tensor, size: int) -> torch.Tensor:
        return torch.amax(F.pad(magnitudes, (0, -magnitudes.shape[-1] % size)).unflatten(-1, (-1, size)), -1)

    largest = of_groups(x.abs(), part.k) if part.k else x.abs().amax(-1, keepdim=True)
    return of_groups(largest.mT, part.rows).mT if part.rows and part.rows > 1 else largest


def scale_for(largest: torch.Tensor, limit: float, scale_of_zeros: float) -> torch.Tensor:
    """Rounded to x's type, as torchao's is; unless it is a subnormal there, and would lose its digits."""
    wide = largest.float()
    exact = divided(wide, limit)
    is_normal = exact >= torch.finfo(largest.dtype).smallest_normal
    scale = torch.where(is_normal, exact.to(largest.dtype).float(), exact.clamp(min=SMALLEST_SCALE))
    return torch.where(wide.isfinite(), torch.where(wide > 0, scale, scale_of_zeros), torch.nan)


def decode(matrix: Any, dtype: torch.dtype) -> torch.Tensor:
    return matrix.data.to(dtype)  # type: ignore[no-any-return]


def sample(into: Any, exact: bool, generator: torch.Generator) -> None:
    sample_codes(into, exact, generator)
    if exact:
        into.scale.copy_((1 << _integers(into.scale, 0, 2, generator)) / 2)
    else:
        into.scale.uniform_(1 / 80, 1 / 20, generator=generator)


def sample_codes(into: Any, exact: bool, generator: torch.Generator) -> None:
    if exact:  # sums of 128 such products fit even the 14 bits of FP8 tensor cores
        into.data.copy_(_integers(into.data, -7, 7, generator))
    else:
        normal = torch.randn(into.shape, generator=generator, device=into.device)
        into.data.copy_((40 * normal).clamp_(-127, 127))


def _integers(like: torch.Tensor, low: int, high: int, generator: torch.Generator) -> torch.Tensor:
    return torch.randint(
        low, high + 1, like.shape, generator=generator, device=like.device, dtype=torch.int16
    )
