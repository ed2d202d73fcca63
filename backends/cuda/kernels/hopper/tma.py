"""TMA descriptors of the Hopper kernel's operands and result. Encoding one is slow, so they are kept."""

import functools
from typing import NamedTuple

import torch

from gemmcore.backends.cuda.kernels.hopper.config import LINE_BYTES, OPERAND
from gemmcore.backends.cuda.runtime import tensor_map

MAPS_KEPT = 4096
STRIDE_ALIGNMENT = 16  # bytes
WIDEST_ELEMENT = 8  # bytes. A box's row has at most 256 elements.

View = tuple[int, int, tuple[int, ...], tuple[int, ...]]
"""A tensor's address, element size, shape and strides. A plain tuple, as one is made in every call."""

_pack_operand = OPERAND.packer()


class Box(NamedTuple):
    """What one TMA instruction copies."""

    bytes: int
    rows: int


class Loads(NamedTuple):
    """How an operand is loaded: its box, and the fields of `HopperOperand` that no tensor changes."""

    box: Box
    policy: int
    line_bytes: int
    prefetch_lines: int = 0
    prepared: bool = False
    side_rows: int = 0


def view(tensor: torch.Tensor) -> View:
    return tensor.data_ptr(), tensor.itemsize, tensor.shape, tensor.stride()


def folded_view(tensor: torch.Tensor) -> View:
    """Of a matrix; or of a contiguous tensor, with all but its last dimension as rows."""
    if len(shape := tensor.shape) == 2:
        return tensor.data_ptr(), tensor.itemsize, shape, tensor.stride()
    return tensor.data_ptr(), tensor.itemsize, (tensor.numel() // shape[-1], shape[-1]), (shape[-1], 1)


@functools.lru_cache(MAPS_KEPT)
def operand(tensor: View, loads: Loads) -> bytes:
    """A packed `HopperOperand`."""
    *_, shape, strides = tensor
    fields = loads._asdict()
    return _pack_operand(
        map=descriptor(tensor, fields.pop("box")), batched=any(strides[:-2]) and shape[0] > 1, **fields
    )


@functools.lru_cache(MAPS_KEPT)
def descriptor(tensor: View, box: Box) -> bytes:
    """The tensor map of a matrix with contiguous rows, or of a batch of them."""
    address, size, shape, strides = tensor
    (count, rows, columns), (batch_stride, row_stride, _) = (1, *shape)[-3:], (0, *strides)[-3:]
    batch_stride *= count > 1
    # A dimension of size 1 can have any stride, but TMA wants an aligned one.
    strides = row_stride * size if rows > 1 else STRIDE_ALIGNMENT, batch_stride * size or STRIDE_ALIGNMENT
    element = size if box.bytes <= LINE_BYTES else WIDEST_ELEMENT
    sizes = columns * size // element, rows, count if batch_stride else 1
    return tensor_map(address, element, sizes, strides, (box.bytes // element, box.rows, 1))
