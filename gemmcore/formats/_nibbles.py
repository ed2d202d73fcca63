"""Four-bit codes: two to a byte with even k in the low nibble, and their meaning as E2M1 floats."""

import torch

E2M1_LARGEST = 6
_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5)  # between magnitudes; at every other one a tie goes up


def packed(codes: torch.Tensor) -> torch.Tensor:
    codes = codes.to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpacked(data: torch.Tensor) -> torch.Tensor:
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


def to_e2m1(values: torch.Tensor) -> torch.Tensor:
    """The nearest codes, with ties to the even one. It saturates, and keeps the sign of zero."""
    codes, magnitudes = values.signbit().to(torch.uint8) << 3, values.abs()
    for index, midpoint in enumerate(_MIDPOINTS):
        codes += magnitudes >= midpoint if index % 2 else magnitudes > midpoint
    return codes


def from_e2m1(data: torch.Tensor, dtype: torch.dtype, divisor: int = 1) -> torch.Tensor:
    """The values of packed codes, divided by a small power of two."""
    codes = unpacked(data).to(torch.int16)
    halves = ((codes & 7) << 9 | (codes & 8) << 12).view(torch.float16)  # the value × 2^-14
    return halves.to(dtype).mul_(2**14 / divisor)
