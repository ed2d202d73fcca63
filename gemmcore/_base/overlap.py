"""Whether `out` shares memory with an operand or with itself.

The answer is exact: windows of one buffer may interleave without sharing an element.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from gemmcore._base.errors import SpecError

MAX_WORK = 1_000_000
"""Candidate solutions to try before giving up. The question is NP-complete; ordinary views need a few."""


def extent(tensor: torch.Tensor) -> int:
    """The bytes from the tensor's first element to the end of its last."""
    if tensor.numel() == 0 or tensor.is_meta:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def is_same(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Whether both are the very same elements, in the same order."""
    first, second = ((each.data_ptr(), each.dtype, each.shape, each.stride()) for each in (left, right))
    return first == second


def check_disjoint(out: torch.Tensor, name: str, operand: torch.Tensor) -> None:
    """A tensor of the epilogue may be `out` itself: each element is read just before it is written."""
    if name.startswith("epilogue") and is_same(operand, out):
        return
    if extent(out) and extent(operand) and _share(_addresses(out), _addresses(operand), name):
        offset = out.data_ptr() - operand.data_ptr()
        raise SpecError(
            f"out overlaps {name} in memory (it starts {offset} bytes from it); use another buffer"
        )


def check_writable(out: torch.Tensor) -> None:
    if out.is_contiguous() or not extent(out):
        return
    # Two indices of one address first differ in some dimension, and can be shifted so that one is 0 there.
    view = _addresses(out)
    for _ in range(out.dim()):
        if _share(view[:1], view[1:], "itself"):
            raise SpecError(f"out overlaps itself: shape {list(out.shape)}, strides {list(out.stride())}")
        view = view[0, ...]


def _addresses(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """An array over the tensor's addresses, for numpy's solver. It may be device memory: never read it."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share(left: np.ndarray[Any, Any], right: np.ndarray[Any, Any], name: str) -> bool:
    try:
        return np.shares_memory(left, right, MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        raise SpecError(f"out may overlap {name}: their strides are too tangled to tell") from None
