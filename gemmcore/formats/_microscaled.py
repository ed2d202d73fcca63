"""What the OCP's MX formats share: an E8M0 scale, which is a power of two, for each 32 values along K."""

from typing import Any

import torch

from gemmcore.formats._format import Part

BLOCK = 32
SCALINGS: dict[str | None, tuple[Part, ...]] = {
    None: (Part("scale", torch.uint8, 1, BLOCK, dtype_alias=torch.float8_e8m0fnu),)
}
_NAN_SCALE = 255


def scaled(x: torch.Tensor, into: Any, carry: int, largest_exponent: int) -> torch.Tensor:
    """Fills in the scales, and returns x over them in fp32. A block that is not finite becomes zeros.

    carry:            is added to the fp32 bits of a block's largest magnitude before its exponent is read
    largest_exponent: that of the largest code
    """
    blocks = x.float().unflatten(-1, (-1, BLOCK))
    bits = (blocks.view(torch.int32) & 0x7FFFFFFF).amax(-1, keepdim=True)
    finite = bits < 0x7F800000
    scale = (((bits * finite + carry) >> 23) - largest_exponent).clamp_(min=0)
    into.scale.copy_(torch.where(finite, scale, _NAN_SCALE).squeeze(-1))
    values: torch.Tensor = blocks * ((254 - scale) << 23).view(torch.float32)
    return values.masked_fill_(~finite, 0).flatten(-2)


def apply_scales(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Multiplies in place."""
    blocks = values.unflatten(-1, (scale.shape[-1], BLOCK))
    blocks.mul_(scale.view(torch.float8_e8m0fnu).to(values.dtype).unsqueeze(-1))
    return values
