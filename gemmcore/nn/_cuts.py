"""Cutting, padding and joining quantised matrices as DTensor does to a parameter, with no rounding.

Unlike indexing a `Quantized`, none of these changes the scaling, on which all ranks must agree.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from gemmcore._base.errors import SpecError
from gemmcore.formats._quantized import Quantized
from gemmcore.formats._registry import named


def describe(matrix: Quantized) -> str:
    return f"{matrix.format}{f' per {matrix.scaling}' if matrix.scaling else ''} {list(matrix.shape)}"


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Few of torch's operations take FP8."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def extents(matrix: Quantized, dim: int) -> list[int | None]:
    """For the codes and each part, how many indices of a dimension one element serves. None means all."""
    own, dims = named(matrix.format), len(matrix.shape)
    parts = own.parts(matrix.scaling)
    if dim % dims == dims - 1:
        return [own.values_per_element, *(part.k for part in parts)]
    if dim % dims == dims - 2:
        return [1, *(part.rows for part in parts)]
    return [1, *(None if part.is_scalar else 1 for part in parts)]


def _step(matrix: Quantized, dim: int) -> int:
    """What the edges of a cut are multiples of."""
    is_k = dim % len(matrix.shape) == len(matrix.shape) - 1
    return math.lcm(named(matrix.format).k_multiple if is_k else 1, *filter(None, extents(matrix, dim)))


def cut(matrix: Quantized, dim: int, start: int | None, end: int | None) -> Quantized:
    """A copy, so that a shard does not keep the whole alive."""
    size, step = matrix.shape[dim], _step(matrix, dim)
    kept, axis = range(size)[start:end], ["its experts"] * (len(matrix.shape) - 2) + ["N", "K"]
    refusal = f"{describe(matrix)} cannot be cut to {kept.start}:{kept.stop} along {axis[dim]}"
    if axis[dim] == "K" and "order" in matrix.parts and len(kept) != size:
        raise SpecError(f"{refusal}, as act-order scatters each group over all of K")
    if any(edge % step and edge != size for edge in (kept.start, kept.stop)):
        raise SpecError(f"{refusal}, as {step} values there share a scale")
    tensors = (
        tensor.narrow(dim, -(-kept.start // extent), -(-len(kept) // extent)) if extent else tensor
        for tensor, extent in zip(matrix.tensors, extents(matrix, dim), strict=True)
    )
    return matrix._rebuilt(*map(torch.clone, tensors))


def rejoined(pieces: Sequence[Quantized], dim: int) -> Quantized | None:
    """Pieces that `cut` made of one matrix, side by side. None if they do not fit together."""
    first = pieces[0]
    if any(each._kind != first._kind for each in pieces):
        return None
    if any(each.shape[dim] % _step(first, dim) for each in pieces[:-1]):
        return None
    tensors, is_k = [], dim % len(first.shape) == len(first.shape) - 1
    if is_k and "order" in first.parts:
        return None
    for index, extent in enumerate(extents(first, dim)):
        own, *others = (as_bytes(each.tensors[index]) for each in pieces)
        if not (extent or own.is_meta or all(torch.equal(own, each) for each in others)):
            return None
        tensors.append((torch.cat([own, *others], dim) if extent else own).view(first.tensors[index].dtype))
    return first._rebuilt(*tensors)


def padded(matrix: Quantized, shape: Sequence[int]) -> Quantized:
    """The matrix, grown to that shape with bytes of zero, as DTensor evens out its shards to send them."""
    own = named(matrix.format)

    def grown(tensor: torch.Tensor, wanted: Sequence[int]) -> torch.Tensor:
        more = [side for new, old in zip(wanted, tensor.shape, strict=False) for side in (new - old, 0)]
        return F.pad(as_bytes(tensor), more[::-1]).view(tensor.dtype) if wanted else tensor

    shapes = own.data_shape(shape), *(part.shape(shape) for part in own.parts(matrix.scaling))
    return matrix._rebuilt(*map(grown, matrix.tensors, shapes))
