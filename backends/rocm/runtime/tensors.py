"""Which tensors a simulated launch may touch, and which bytes are each one's own."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gemmcore import Bound, GemmSpec, Quantized
from gemmcore.backends.rocm.runtime.program import Argument, Program
from gemmcore.jit import POINTER, Array, Struct
from gemmcore.plugin import extent

MAX_DIMS = 8  # as in csrc_hip/simulator/machine.h


def reachable(program: Program, arguments: Sequence[Argument]) -> list[tuple[str, torch.Tensor]]:
    """Each tensor with its argument's name. With named fields: those given that some pointer points into."""
    fields = program.parameters
    if isinstance(fields, str):
        return [(f"argument {i}", each) for i, each in enumerate(arguments) if isinstance(each, torch.Tensor)]
    given = [tensor for each in arguments[1:] for tensor in _tensors_of(each)]
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for name, address in _pointers(fields, fields.unpack(program.pack(arguments)), ""):
        starting = [each for each in given if each.data_ptr() == address]
        for tensor in starting or [each for each in given if 0 <= address - each.data_ptr() < extent(each)]:
            found.setdefault(id(tensor), (name, tensor))
    return list(found.values())


def _tensors_of(value: object) -> Sequence[torch.Tensor]:
    if isinstance(value, GemmSpec):
        inputs = (
            value.a,
            value.b,
            value.bias,
            value.epilogue,
            value.offsets,
            value.ready and value.ready.flags,
        )
        return [tensor for each in inputs for tensor in _tensors_of(each)]
    if isinstance(value, Quantized | Bound):
        return value.tensors
    return [value] if isinstance(value, torch.Tensor) else []


def _pointers(member: object, value: Any, path: str) -> Iterator[tuple[str, int]]:
    """The path and the address of each pointer that is not null, in unpacked arguments."""
    if isinstance(member, Struct):
        for name, field in member.fields.items():
            yield from _pointers(field.type, value[name], f"{path}.{name}".lstrip("."))
    elif isinstance(member, Array):
        for index, each in enumerate(value):
            yield from _pointers(member.element, each, f"{path}[{index}]")
    elif member == POINTER and value:
        yield path, value


def runs(tensor: torch.Tensor) -> tuple[int, list[tuple[int, int]]]:
    """The bytes in each contiguous run of elements, and the runs' (stride, count), longest stride first."""
    run = reach = tensor.itemsize
    dims: list[tuple[int, int]] = []
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        stride *= tensor.itemsize
        if size == 1 or stride == 0:
            continue
        if stride <= reach and not dims:
            run += (size - 1) * stride
        elif stride < reach or len(dims) == MAX_DIMS:  # too tangled: everything within its reach will do
            run, dims = reach + (size - 1) * stride, []
        else:
            dims.insert(0, (stride, size))
        reach += (size - 1) * stride
    return run, dims
