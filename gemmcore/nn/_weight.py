"""A quantised weight that passes for a float tensor, so that modules and DTensor can hold it as a parameter.

It can be moved, copied, cut at the edges of its scales and sent to other ranks, and stays quantised. Any
other operation reads its real values, and none may edit them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from gemmcore._base.devices import synchronize
from gemmcore._base.errors import SpecError
from gemmcore._weights.flat import flattened, restored
from gemmcore._weights.prepare import Prepared, prepare, prepare_as
from gemmcore._weights.quantize import dequantize, quantize
from gemmcore.formats._format import MAX_PARTS
from gemmcore.formats._quantized import Quantized, each_tensor
from gemmcore.formats._registry import named

INNER_NAMES = ("codes", "scales", *(f"part_{index}" for index in range(2, MAX_PARTS + 1)))
"""The attributes by which torch's compilers reach the tensors. Exported programs store them."""


class QuantizedWeight(torch.Tensor):
    """The weight of a quantised `Linear`: a tensor that stands for its real values."""

    prepared: Prepared
    """Shared by all aliases."""

    def __new__(cls, matrix: Quantized | Prepared, dtype: torch.dtype) -> QuantizedWeight:
        with torch.inference_mode(False):  # an alias of an ordinary tensor must be one too
            return torch.Tensor._make_wrapper_subclass(cls, matrix.shape, dtype=dtype, device=matrix.device)

    def __init__(self, matrix: Quantized | Prepared, dtype: torch.dtype) -> None:
        """`dtype` is that of the layer's activations."""
        self.prepared = matrix if isinstance(matrix, Prepared) else prepare(matrix)

    @property
    def matrix(self) -> Quantized:
        """The quantised matrix, which may be repacked."""
        return self.prepared._matrix  # type: ignore[return-value]

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        """torch's own would change the shape and the type, but leave the values."""
        if not isinstance(other, QuantizedWeight):
            raise SpecError("a quantised weight's data cannot become dense; copy_ quantises new values")
        torch.Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.prepared = other.prepared

    def share_memory_(self) -> Self:
        """Move the codes and the parts to shared memory."""
        for tensor in self.matrix.tensors:
            tensor.share_memory_()
        return self

    def assign(self, other: Quantized) -> None:
        """Take new values, within the memory that it has, which aliases and captured graphs know."""
        new: Any = prepare_as(other.to(self.device), getattr(self.matrix, "layout", "packed"))._matrix
        for own, values in zip(self.matrix.tensors, new.tensors, strict=True):
            if own.numel():  # an earlier release may have left a packing's tensor empty
                own.copy_(values)
        synchronize(self.device)  # as `prepare` does

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.matrix}, dtype={self.dtype})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, torch.dtype]]:
        tensors, kind = flattened(self.prepared)
        return list(INNER_NAMES[: len(tensors)]), (kind, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor], context: tuple[str, torch.dtype], *_: object
    ) -> QuantizedWeight:
        return QuantizedWeight(
            restored([inner[name] for name in INNER_NAMES[: len(inner)]], context[0]), context[1]
        )

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        handler = HANDLERS.get(func.name()) if isinstance(tree_leaves(args[0])[0], cls) else None
        for attempt in (handler, func.decompose):  # inference mode leaves composite operations whole
            if attempt and (result := attempt(*args, **kwargs)) is not NotImplemented:
                return result
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        written = [
            given.get(each.name)
            for each in func._schema.arguments
            if each.alias_info and each.alias_info.is_write
        ]
        if any(isinstance(each, cls) for each in tree_leaves(written)):
            raise SpecError(f"{func} cannot edit a quantised weight; replace all of it, with copy_")
        args, kwargs = tree_map_only(cls, lambda each: dequantize(each.prepared, each.dtype), (args, kwargs))
        return func(*args, **kwargs)


def _inner(index: int) -> property:
    def tensor(weight: QuantizedWeight) -> torch.Tensor:
        tensors = weight.matrix.tensors
        if index >= len(tensors):
            raise AttributeError(INNER_NAMES[index])
        return tensors[index]

    return property(tensor, doc="One of the matrix's tensors.")


for _index, _name in enumerate(INNER_NAMES):
    setattr(QuantizedWeight, _name, _inner(_index))


def describe(matrix: Quantized) -> str:
    return f"{matrix.format}{f' per {matrix.scaling}' if matrix.scaling else ''} {list(matrix.shape)}"


def _alias(weight: QuantizedWeight, shape: Sequence[int] | None = None) -> Any:
    same = shape is None or tuple(shape) == weight.shape
    return QuantizedWeight(weight.prepared, weight.dtype) if same else NotImplemented


def _moved(weight: QuantizedWeight, dtype: Any = None, device: Any = None, **_: object) -> Any:
    if dtype is not None and not dtype.is_floating_point:
        return NotImplemented
    moved = weight.matrix._plain().to(device or weight.device)
    copy = each_tensor(torch.clone, moved) if moved.device == weight.device else moved
    return QuantizedWeight(copy, dtype or weight.dtype)  # type: ignore[arg-type]


def _empty_like(
    weight: QuantizedWeight, dtype: Any = None, device: Any = None, **_: object
) -> QuantizedWeight:
    matrix = weight.matrix._plain()
    zeros = (torch.zeros_like(each, device=device) for each in matrix.tensors)
    return QuantizedWeight(matrix._rebuilt(*zeros), dtype or weight.dtype)


def _copy(weight: QuantizedWeight, source: torch.Tensor, non_blocking: bool = False) -> QuantizedWeight:
    own = weight.matrix
    if not isinstance(source, QuantizedWeight):
        weight.assign(quantize(source.to(weight.device).expand(weight.shape), own.format, scale=own.scaling))
    elif describe(source.matrix) != describe(own):
        raise SpecError(
            f"the weight is {describe(own)}, and cannot take one that is {describe(source.matrix)}"
        )
    else:
        weight.assign(source.matrix._plain())
    return weight


def _slice(
    weight: QuantizedWeight, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Any:
    if step != 1:
        return NotImplemented
    return QuantizedWeight(_part(weight.matrix._plain(), dim, start, end), weight.dtype)


def _split(weight: QuantizedWeight, size: int, dim: int = 0) -> list[QuantizedWeight]:
    matrix, starts = weight.matrix._plain(), range(0, weight.shape[dim], size)
    return [QuantizedWeight(_part(matrix, dim, start, start + size), weight.dtype) for start in starts]


def _part(matrix: Quantized, dim: int, start: int | None, end: int | None) -> Quantized:
    """A copy, so that a shard does not keep the whole alive."""
    dim %= 2
    kept = range(matrix.shape[dim])[start:end]
    own = named(matrix.format)
    extents = [
        (1, own.values_per_element)[dim],
        *((part.rows, part.k)[dim] for part in own.parts(matrix.scaling)),
    ]
    step = math.lcm(own.k_multiple if dim else 1, *filter(None, extents))
    if any(edge % step and edge != matrix.shape[dim] for edge in (kept.start, kept.stop)):
        raise SpecError(
            f"{describe(matrix)} cannot be cut to {kept.start}:{kept.stop} along {'NK'[dim]}, "
            f"as {step} values there share a scale"
        )
    tensors = (
        tensor.narrow(dim, -(-kept.start // extent), -(-len(kept) // extent)) if extent else tensor
        for tensor, extent in zip(matrix.tensors, extents, strict=True)
    )
    return matrix._rebuilt(*map(torch.clone, tensors))


def _pad(weight: QuantizedWeight, sizes: Sequence[int], value: float = 0) -> Any:
    """With zeros at the ends, as DTensor evens out its shards."""
    before_k, more_k, before_n, more_n = (*sizes, 0, 0)[:4]
    if before_k or before_n or value or min(sizes) < 0:
        return NotImplemented
    matrix, whole = weight.matrix._plain(), (weight.shape[0] + more_n, weight.shape[1] + more_k)
    own = named(matrix.format)

    def padded(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        if not shape:
            return tensor
        as_bytes, columns = tensor.contiguous().view(torch.uint8), shape[1] * tensor.itemsize
        return F.pad(as_bytes, (0, columns - as_bytes.shape[1], 0, shape[0] - len(tensor))).view(tensor.dtype)

    shapes = own.data_shape(whole), *(part.shape(whole) for part in own.parts(matrix.scaling))
    return QuantizedWeight(matrix._rebuilt(*map(padded, matrix.tensors, shapes)), weight.dtype)


def _collective(name: str) -> Callable[..., Any]:
    """One that fills its first argument. The plain codes go as bytes, and then each part."""

    def send(*arguments: Any) -> Any:
        weights = {id(each): each for each in tree_leaves(arguments) if isinstance(each, QuantizedWeight)}
        plain: dict[int, Any] = {
            key: each_tensor(torch.Tensor.contiguous, each.matrix._plain()) for key, each in weights.items()
        }

        def as_bytes(index: int, weight: QuantizedWeight) -> Any:
            return plain[id(weight)].tensors[index].view(-1).view(torch.uint8)

        for index in range(len(next(iter(plain.values())).tensors)):
            given = tree_map_only(QuantizedWeight, functools.partial(as_bytes, index), arguments)
            _, work = getattr(torch.ops.c10d, name)(*given)
            if (pending := torch.distributed.Work.unbox(work)) is not None:
                pending.wait()
        for each in arguments[0]:
            each.assign(plain[id(each)])
        return arguments[0], work

    return send


HANDLERS: dict[str, Callable[..., Any]] = {
    "aten::detach": _alias,
    "aten::alias": _alias,
    "aten::view": _alias,
    "aten::clone": _moved,
    "aten::_to_copy": _moved,
    "aten::empty_like": _empty_like,
    "aten::copy_": _copy,
    "aten::slice.Tensor": _slice,
    "aten::split.Tensor": _split,
    "aten::constant_pad_nd": _pad,
    "c10d::scatter_": _collective("scatter_"),
    "c10d::broadcast_": _collective("broadcast_"),
}
