"""Between floats and any quantised format, with torch's operations, on every device."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gemmcore.formats._format import DEFAULT_ROUNDING, Format
from gemmcore.formats._pieces import pieces
from gemmcore.formats._quantized import Quantized, assembled
from gemmcore.formats._registry import named

Quantizer = Callable[[torch.Tensor, Quantized, str], object]
"""Fills a new, contiguous `Quantized` from floats that are not empty, with the bytes that a CPU gives.

Its arguments are those of a format's `encode`.
"""


def room_for(x: torch.Tensor, own: Format, scaling: str | None) -> list[torch.Tensor]:
    """Empty codes, and then each part."""
    parts = [x.new_empty(each.shape(x.shape), dtype=each.dtype) for each in own.parts(scaling)]
    return [x.new_empty(own.data_shape(x.shape), dtype=own.dtype), *parts]


def of_tensors(tensors: list[torch.Tensor], own: Format, scaling: str | None) -> Quantized:
    """From what `room_for` gives. Where its shapes also fit a simpler scaling, it has that."""
    parts = {part.name: each for part, each in zip(own.parts(scaling), tensors[1:], strict=True)}
    return Quantized(tensors[0], format=own.name, **parts)


def encoded(
    x: torch.Tensor,
    format: str,
    scaling: str | None,
    rounding: str = DEFAULT_ROUNDING,
    quantizer: Quantizer | None = None,
) -> Quantized:
    """`x` in a new `Quantized`: by the quantizer if one is given, or else by the format's own `encode`."""
    own = named(format)
    result = of_tensors(room_for(x, own, scaling), own, scaling)
    if not x.numel():
        for part in result.tensors[1:]:
            part.fill_(1)
    elif not x.is_meta:
        (quantizer or encode)(x, result, rounding)
    return result


def multiplied_a(a: torch.Tensor, problem: Any, a_scale: object) -> Quantized:
    """What a problem's `quantize_a` makes of the floats, by torch's operations. `a_scale` is the spec's."""
    if isinstance(a_scale, torch.Tensor):
        return encoded_statically(a, problem.quantize_a, a_scale.detach())
    return encoded(a, problem.quantize_a, problem.multiplied_a.scale, problem.rounding)


def encoded_statically(x: torch.Tensor, format: str, scale: torch.Tensor) -> Quantized:
    """`x` with a given fp32 scale, at which values saturate.

    The result has it once for each row, as that is NaN for a row with a NaN or an infinity.
    """
    own = named(format)
    assert own.encode_scaled
    data, *parts = room_for(x, own, "row")
    result = assembled(data, parts[0], own.name, "row", *parts[1:])
    (factor,) = (tensor for part, tensor in result._described_parts() if part.factor)
    factor.copy_(torch.where(x.isfinite().all(-1, keepdim=True), scale.reshape(()), torch.nan))
    if x.numel():
        own.encode_scaled(x, result)
    return result


def encode(x: torch.Tensor, into: Quantized, rounding: str) -> None:
    """The quantizer that needs only torch."""
    own = named(into.format)
    assert own.encode
    spans_rows = any(part.rows is None for part in own.parts(into.scaling))
    for index in [()] if spans_rows else _pieces_of(into):
        own.encode(x[index], into[index], rounding)


def decode(matrix: Quantized, into: torch.Tensor) -> None:
    """Write the real values. A repacked matrix is unpacked piece by piece."""
    own, wide = named(matrix.format), torch.promote_types(into.dtype, torch.float32)
    assert own.decode
    for index in _pieces_of(matrix):
        piece = matrix[index]._plain()
        values = own.decode(piece, wide)
        for part, tensor in piece._described_parts():
            if part.factor:
                values = values * part.for_each_value(tensor, piece.shape)
        into[index].copy_(values * own.headroom if own.headroom > 1 else values)


def _pieces_of(matrix: Quantized) -> Iterator[tuple[Any, ...]]:
    return pieces(matrix.shape, math.lcm(*(part.rows or 1 for part, _ in matrix._described_parts())))
