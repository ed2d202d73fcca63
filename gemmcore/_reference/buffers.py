"""Tensors surrounded by poison, and the check that nothing but the result was written."""

import math
from collections.abc import Callable, Sequence

import torch

from gemmcore._functions.expression import MAX_INPUTS
from gemmcore._problem.problem import Operand
from gemmcore._reference.comparing import ConformanceError
from gemmcore._spec.operands import named_tensors
from gemmcore._spec.spec import GemmSpec
from gemmcore.formats._quantized import Matrix, Quantized
from gemmcore.formats._registry import named

GUARD_BYTES = 4096
_FIRST_ROLES = ("a", "b", "bias", "out", "a.scale", "b.scale")
ROLES = (
    *_FIRST_ROLES,
    *(f"{role}.{index}" for index in range(MAX_INPUTS) for role in ("epilogue", "a", "b")),
    *("down", "down.scale", "down_bias", "offsets", "expert_ids", "expert_weights"),
)
"""Each has a poison and a padding of its own. A format's further parts share those of its scale."""

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BYTE_NANS = {torch.uint8: -1, torch.float8_e4m3fn: -1, torch.float8_e4m3fnuz: -128}  # uint8 as E8M0


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGERS[tensor.itemsize])


def _number(role: str) -> int:
    return ROLES.index(role if role in ROLES else f"{role.partition('.')[0]}.scale")


def poison(tensor: torch.Tensor, role: str) -> torch.Tensor:
    """NaN in every float format, with a payload for each role, so that a copied NaN shows too."""
    payload = torch.iinfo(bits(tensor).dtype).max - 1 - _number(role)
    bits(tensor).fill_(_BYTE_NANS.get(tensor.dtype, payload))
    return tensor


def place(
    role: str,
    operand: Operand,
    shape: Sequence[int],
    device: torch.device,
    guard_bytes: int,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """A poisoned tensor in the operand's layout, aligned no better than it says; by default of its type."""
    dtype = dtype or named(operand.format).dtype
    unit = operand.alignment // dtype.itemsize
    # Each role gets other padding, or a kernel could use one operand's stride for another.
    strides = _strides(operand, shape, unit, padding=2 * _number(role))
    span = 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    guard = guard_bytes // dtype.itemsize
    start = guard + (3 * unit if guard or operand.alignment < 16 else 0)
    buffer = poison(torch.empty(start + span + guard, dtype=dtype, device=device), role)
    return buffer.as_strided(shape, strides, start)


def _strides(operand: Operand, shape: Sequence[int], unit: int, padding: int) -> list[int]:
    if operand.layout in ("packed", "vector"):
        return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    order = list(reversed(range(len(shape))))
    if operand.layout == "column":
        order[:2] = order[1::-1]
    strides = [0] * len(shape)
    step = 3 * unit if operand.layout == "strided" else 1
    for dim in order:
        strides[dim] = step
        step = (((step * shape[dim] // unit + 1) | 1) + padding) * unit  # a gap, and an odd number of units
    return strides


def with_stored(spec: GemmSpec, role: str, tensor: torch.Tensor) -> GemmSpec:
    """The spec with an operand in other memory. A quantised one keeps its scales."""
    old = getattr(spec, role)
    new = old._rebuilt(tensor, *old.tensors[1:]) if isinstance(old, Quantized) else tensor
    return spec.replace(**{role: new})


def viewed(matrix: Matrix, view: Callable[[torch.Tensor], torch.Tensor]) -> Matrix:
    """With its rows arranged in another way. They must not share blocks of scales."""
    if not isinstance(matrix, Quantized):
        return view(matrix)
    parts = {part.name: each if part.is_scalar else view(each) for part, each in matrix._described_parts()}
    return Quantized(view(matrix.data), format=matrix.format, **parts)


class Snapshot:
    """The whole buffers behind a spec's tensors, as they were before a call."""

    def __init__(self, spec: GemmSpec) -> None:
        self._tensors = named_tensors(spec)
        self._before = {role: _buffer(tensor).clone() for role, tensor in self._tensors.items()}

    def check(self, *, out_written: bool = True) -> None:
        for role, tensor in self._tensors.items():
            expected, start = self._before[role], int(tensor.storage_offset())
            if out_written and tensor is self._tensors.get("out"):
                expected.as_strided(tensor.shape, tensor.stride(), start).copy_(bits(tensor))
            if not torch.equal(_buffer(tensor), expected):
                changed = (_buffer(tensor) != expected).nonzero()
                raise ConformanceError(
                    f"stray write: {len(changed)} elements in or around {role} changed, "
                    f"the first {int(changed[0]) - start} elements from its start"
                )


def _buffer(tensor: torch.Tensor) -> torch.Tensor:
    return bits(tensor).as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
