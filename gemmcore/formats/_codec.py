"""The quantised formats' arithmetic in torch operations. It defines the bytes, on every device.

The rules are those of docs/formats.md. Work goes in pieces, so that temporaries stay small.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from gemmcore.formats._names import (
    DTYPES,
    MX_BLOCK,
    SCALE_BLOCK,
    QuantizedFormat,
    Rounding,
    Scaling,
    values_per_element,
)
from gemmcore.formats._quantized import Quantized, scale_shape

PIECE = 2**22  # values

# Added to the fp32 bits of a block's largest magnitude: it carries into the exponent where the rule bumps.
ROUNDING_CARRY: dict[Rounding, int] = {"even": 0x200000, "floor": 0, "rceil": 0x3FFFFF}
NAN_SCALE = 255

INT8_RANGE = 127.5
MIN_INT8_SCALE = 2.0**-23

# With these, fp32 and bf16 hold every MXFP4 value: the largest is 1.5 × 2^129.
MX_HEADROOM = 4


def pieces(shape: torch.Size) -> Iterator[tuple[Any, ...]]:
    """Indices that cover a matrix, each whole rows. They start at a block's first row."""
    if len(shape) < 2 or shape.numel() <= PIECE:
        yield ()
    elif len(shape) > 2:
        yield from ((member, *rest) for member in range(shape[0]) for rest in pieces(shape[1:]))
    else:
        rows = max(1, PIECE // shape[1] // SCALE_BLOCK) * SCALE_BLOCK
        yield from ((slice(start, start + rows),) for start in range(0, shape[0], rows))


def room_for(
    x: torch.Tensor, format: QuantizedFormat, scaling: Scaling | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Empty data and scales."""
    data = x.new_empty((*x.shape[:-1], x.shape[-1] // values_per_element(format)), dtype=DTYPES[format])
    return data, x.new_empty(scale_shape(x.shape, scaling), dtype=torch.float32 if scaling else torch.uint8)


def encoded(
    x: torch.Tensor,
    format: QuantizedFormat,
    scaling: Scaling | None,
    rounding: Rounding,
    quantizer: Callable[[torch.Tensor, Quantized, Rounding], object] | None = None,
) -> Quantized:
    data, scale = room_for(x, format, scaling)
    result = Quantized(data, scale, format)
    if not x.numel():
        scale.fill_(1)
    elif not x.is_meta:
        (quantizer or _encode)(x, result, rounding)
    return result


def _encode(x: torch.Tensor, into: Quantized, rounding: Rounding) -> None:
    if into.scaling == "tensor":
        largest = torch.stack([x[index].abs().amax() for index in pieces(x.shape)]).amax()
        into.scale.copy_(_scale_for(largest, into))
    for index in pieces(x.shape):
        part, values = into[index], x[index]
        if into.format == "mxfp4":
            _encode_mxfp4(values.float().unflatten(-1, (-1, MX_BLOCK)), part, rounding)
            continue
        if into.scaling != "tensor":
            part.scale.copy_(_scale_for(_largest(values.abs(), into), into))
        scale = scale_of_each(part)
        if into.format == "int8":
            scaled = (values.float() * scale.reciprocal()).round_().clamp_(-128, 127)
        else:
            limit = torch.finfo(into.data.dtype).max
            scaled = (values.float() / scale).clamp_(-limit, limit)
        part.data.copy_(scaled.nan_to_num_(0))


def _largest(magnitudes: torch.Tensor, like: Quantized) -> torch.Tensor:
    if like.scaling == "row":
        return magnitudes.amax(-1, keepdim=True)
    for _ in range(2 if like.scaling == "block" else 1):
        padded = F.pad(magnitudes, (0, -magnitudes.shape[-1] % SCALE_BLOCK))
        magnitudes = padded.unflatten(-1, (-1, SCALE_BLOCK)).amax(-1)
        magnitudes = magnitudes.mT if like.scaling == "block" else magnitudes
    return magnitudes


def _scale_for(largest: torch.Tensor, like: Quantized) -> torch.Tensor:
    wide, is_int8 = largest.float(), like.format == "int8"
    # By a tensor: torch may turn division by a number into multiplication by its reciprocal.
    exact = wide / torch.full_like(wide, INT8_RANGE if is_int8 else torch.finfo(like.data.dtype).max)
    scale = exact.to(largest.dtype).float()
    if is_int8:
        scale = scale.clamp(min=MIN_INT8_SCALE)
    else:
        scale = torch.where(scale > 0, scale, torch.where(exact > 0, exact, 1))
    return torch.where(wide.isfinite(), scale, torch.nan)


def _encode_mxfp4(blocks: torch.Tensor, into: Quantized, rounding: Rounding) -> None:
    bits = (blocks.view(torch.int32) & 0x7FFFFFFF).amax(-1, keepdim=True)
    finite = bits < 0x7F800000
    scale = (((bits * finite + ROUNDING_CARRY[rounding]) >> 23) - 2).clamp_(min=0)
    scaled = blocks.abs().mul_(((254 - scale) << 23).view(torch.float32))
    codes = blocks.signbit().to(torch.uint8) << 3
    # The midpoints between magnitudes. At every other one, the tie goes up.
    for index, midpoint in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5)):
        codes += scaled >= midpoint if index % 2 else scaled > midpoint
    codes = (codes * finite).flatten(-2)
    into.data.copy_(codes[..., 0::2] | codes[..., 1::2] << 4)
    into.scale.copy_(torch.where(finite, scale, NAN_SCALE).squeeze(-1))


def mxfp4_values(matrix: Quantized, dtype: torch.dtype, factor: float = 1) -> torch.Tensor:
    """The real values times a power of two."""
    matrix = matrix._plain()
    codes = torch.stack([matrix.data & 15, matrix.data >> 4], -1).to(torch.int16)
    halves = ((codes & 7) << 9 | (codes & 8) << 12).view(torch.float16)  # the value × 2^-14
    values = halves.flatten(-2).to(dtype).mul_(2**14 * factor)
    blocks = values.unflatten(-1, (matrix.scale.shape[-1], MX_BLOCK))
    blocks.mul_(matrix.scale.view(torch.float8_e8m0fnu).to(dtype).unsqueeze(-1))
    return values


def scale_of_rows(matrix: Quantized) -> torch.Tensor:
    """An fp32 scale, as one value or with a row for each of the matrix's."""
    if matrix.scaling == "block":
        return matrix.scale.repeat_interleave(SCALE_BLOCK, -2)[..., : matrix.shape[-2], :]
    return matrix.scale.reshape(()) if matrix.scaling == "tensor" else matrix.scale


def scale_of_each(matrix: Quantized) -> torch.Tensor:
    """The same, so that it broadcasts to the matrix."""
    scale = scale_of_rows(matrix)
    if matrix.scaling in ("block", "group"):
        return scale.repeat_interleave(SCALE_BLOCK, -1)[..., : matrix.shape[-1]]
    return scale


def decode(matrix: Quantized, into: torch.Tensor) -> None:
    wide = torch.promote_types(into.dtype, torch.float32)
    for index in pieces(matrix.shape):
        part = matrix[index]
        is_mx = matrix.format == "mxfp4"
        into[index].copy_(mxfp4_values(part, wide) if is_mx else part.data.to(wide).mul_(scale_of_each(part)))
