"""A quantised weight that passes for a float tensor, so that modules and DTensor can hold it as a parameter.

It can be moved, copied, cut at the edges of its scales and sent to other ranks, and stays quantised. Any
other operation reads its real values. A write to the weight is quantised into the memory that it has, and a
write to a view of it is refused.

Everything that a call reads is a stored attribute, as there is one for each layer and each token.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import torch
from torch._guards import CompileContext
from torch._subclasses.fake_tensor import UnsupportedOperatorException
from torch.autograd.graph import increment_version
from torch.utils._pytree import tree_leaves, tree_map_only

from gemmcore._base.devices import synchronize
from gemmcore._base.errors import SpecError
from gemmcore._base.tracers import is_traced, uncompiled
from gemmcore._weights.flat import flattened, restored
from gemmcore._weights.prepare import Prepared, prepare, prepare_as
from gemmcore._weights.quantize import dequantize, quantize
from gemmcore.formats._format import MAX_PARTS
from gemmcore.formats._quantized import Quantized, each_tensor
from gemmcore.formats._registry import named
from gemmcore.formats._repacked import Repacked
from gemmcore.nn import _cuts
from gemmcore.nn._cuts import as_bytes, describe
from gemmcore.nn._watched import VIEW_REFUSAL, Watched, wait_for, written_by

INNER_NAMES = ("codes", "scales", *(f"part_{index}" for index in range(2, MAX_PARTS + 1)))
"""The attributes by which torch's compilers reach the tensors. Exported programs store them."""

_DERIVED = ("prepared", "_flat", "_keyed", "_is_cut", "_mirrors", *INNER_NAMES)


class QuantizedWeight(torch.Tensor):
    """The weight of a quantised layer: a tensor that stands for its real values."""

    prepared: Prepared
    """What to give to `gemmcore.run`. All aliases share it."""
    codes: torch.Tensor
    scales: torch.Tensor
    _flat: tuple[list[str], tuple[str, torch.dtype]]
    _keyed: tuple[int, Hashable] = (-1, None)
    """The codes' address, and what stands for the weight in the keys of calls while they are there."""
    _is_cut = False
    """Whether it was cut out of another. It is a copy, so a write would not reach that."""

    def __new__(cls, matrix: Any, dtype: Any = None, requires_grad: bool = False) -> QuantizedWeight:
        if not isinstance(matrix, Quantized | Prepared | QuantizedWeight):
            raise SpecError(
                f"a quantised weight cannot be made of a {type(matrix).__name__}, which has no scales"
            )
        with torch.inference_mode(False):  # an alias of an ordinary tensor must be one too
            return torch.Tensor._make_wrapper_subclass(
                cls, matrix.shape, dtype=dtype or getattr(matrix, "dtype", None), device=matrix.device
            )

    def __init__(
        self,
        matrix: Quantized | Prepared | QuantizedWeight,
        dtype: torch.dtype | None = None,
        requires_grad: bool = False,
    ) -> None:
        """`dtype` is that of the layer's activations. Given another weight, it acts as `Parameter` does."""
        if isinstance(matrix, QuantizedWeight):  # so accelerate rebuilds a parameter that it has moved
            self._is_param, matrix = True, matrix.prepared
        self._hold(matrix if isinstance(matrix, Prepared) else prepare(matrix))

    def _hold(self, prepared: Prepared) -> None:
        tensors, kind = flattened(prepared)
        inner = dict(zip(INNER_NAMES, tensors, strict=False))
        self._leave_mirrors()
        for name in _DERIVED:
            vars(self).pop(name, None)
        vars(self).update(inner, prepared=prepared, _flat=(list(inner), (kind, self.dtype)))

    def _leave_mirrors(self) -> None:
        """It is about to have other tensors than those that layers have copied for torch.compile."""
        for mirror in vars(self).pop("_mirrors", {}).values():
            mirror.forget(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__":  # the first step of `swap_tensors`
            self._leave_mirrors()
        super().__setattr__(name, value)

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
        if isinstance(other, QuantizedWeight):
            torch.Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
            self._hold(other.prepared)
        elif (other.shape, other.device) == (self.shape, self.device) and other.is_floating_point():
            self.detach().copy_(other.detach())
        else:
            raise SpecError(
                f"a quantised weight of {list(self.shape)} on {self.device} cannot become "
                f"{other.dtype} {list(other.shape)} on {other.device}"
            )

    def data_ptr(self) -> int:
        """The address of the codes. accelerate takes parameters with the same one to be tied."""
        return self.codes.data_ptr()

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
                increment_version(own)  # which torch leaves out inside __torch_dispatch__
        synchronize(self.device)  # as `prepare` does

    def _requantize(self, values: torch.Tensor) -> None:
        """Rows whose values stay keep their codes, which a calibrated method may have chosen."""
        old = self.matrix._plain()
        new = quantize(values, old.format, scale=old.scaling)
        if not (self.is_meta or is_traced()):
            stays = (values == dequantize(old, values.dtype)).all(-1, keepdim=True)
            if stays.all():
                return
            if all(part.rows == 1 for part in named(old.format).parts(old.scaling)):
                pairs = zip(old.tensors, new.tensors, strict=True)
                new = new._rebuilt(*[as_bytes(a).where(stays, as_bytes(b)).view(a.dtype) for a, b in pairs])
        self.assign(new)

    def _edit(self, change: Callable[[torch.Tensor], object]) -> None:
        """Change the real values in place."""
        self._check_writable()
        change(values := dequantize(self.prepared, self.dtype))
        self._requantize(values)

    def _check_writable(self) -> None:
        if CompileContext.try_get() and not torch.compiler.is_exporting():
            # This breaks the graph. The compiler does not know that a layer's mirror shares the memory.
            raise UnsupportedOperatorException(torch.ops.aten.copy_.default)
        if self._is_cut:
            raise SpecError(f"gemmcore {VIEW_REFUSAL}")

    def _plain_tensors(self) -> list[torch.Tensor]:
        """The codes and the parts in the plain layout. A write to one of them reaches the weight."""
        if not isinstance(self.matrix, Repacked):
            return [each.detach() for each in self.matrix.tensors]
        with torch.inference_mode(False):
            copies = [each.contiguous() for each in self.matrix._plain().tensors]

        def write_back(index: int) -> None:
            now = self.matrix._plain()
            self.assign(now._rebuilt(*now.tensors[:index], copies[index], *now.tensors[index + 1 :]))

        return [Watched(each, functools.partial(write_back, index)) for index, each in enumerate(copies)]

    @uncompiled
    def __setitem__(self, index: Any, values: Any) -> None:
        """torch's own would write to a view."""
        self._edit(lambda own: own.__setitem__(index, values))

    def __reduce_ex__(self, protocol: Any) -> Any:
        others = {name: each for name, each in vars(self).items() if name not in _DERIVED}
        return QuantizedWeight, (self.prepared, self.dtype), others

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 had the weight itself in the state."""
        vars(self).update(state)
        self._hold(self.prepared)

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedWeight:
        copy: QuantizedWeight = _moved(self)
        copy.__setstate__(self.__reduce_ex__(None)[2])
        return copy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.matrix}, dtype={self.dtype})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, torch.dtype]]:
        return self._flat

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor], context: tuple[str, torch.dtype], *_: object
    ) -> QuantizedWeight:
        return QuantizedWeight(
            restored([inner[name] for name in INNER_NAMES[: len(inner)]], context[0]), context[1]
        )

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        handler = HANDLERS.get(func.name()) if isinstance(tree_leaves(args[0])[0], cls) else None
        for attempt in (handler, func.decompose):  # inference mode leaves composite operations whole
            if attempt and (result := attempt(*args, **kwargs)) is not NotImplemented:
                return result
        if func.is_view:
            with torch.inference_mode(False):
                views = func(dequantize(args[0].prepared, args[0].dtype), *args[1:], **kwargs)
                return tree_map_only(torch.Tensor, Watched, views)
        return _on_real_values(func, args, kwargs)


def _on_real_values(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operator on decoded copies, and quantises those that it writes."""
    written = [each for each in written_by(func, args, kwargs) if isinstance(each, QuantizedWeight)]
    for weight in written:
        weight._check_writable()
    if written and (torch.Tag.inplace_view in func.tags or func.namespace == "c10d"):
        raise SpecError(f"{func} cannot be applied to a quantised weight")
    weights = {id(each): each for each in tree_leaves((args, kwargs)) if isinstance(each, QuantizedWeight)}
    values = {key: dequantize(each.prepared, each.dtype) for key, each in weights.items()}
    args, kwargs = tree_map_only(QuantizedWeight, lambda each: values[id(each)], (args, kwargs))
    result = func(*args, **kwargs)
    for weight in written:
        if (new := values[id(weight)]).shape != weight.shape:
            raise SpecError(f"{func} cannot resize a quantised weight to {list(new.shape)}")
        weight._requantize(new)
    owners = {id(values[id(each)]): each for each in written}
    return tree_map_only(torch.Tensor, lambda each: owners.get(id(each), each), result)


def _alias(weight: QuantizedWeight, shape: Sequence[int] | None = None) -> Any:
    if shape is not None and tuple(shape) != weight.shape:
        return NotImplemented
    alias = QuantizedWeight(weight.prepared, weight.dtype)
    alias._is_cut = weight._is_cut
    return alias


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
    weight._check_writable()
    if not isinstance(source, QuantizedWeight):
        weight._requantize(source.to(weight.device).expand(weight.shape))
    elif describe(source.matrix) != describe(weight.matrix):
        raise SpecError(
            f"the weight is {describe(weight.matrix)}, and cannot take one that is {describe(source.matrix)}"
        )
    else:
        weight.assign(source.matrix._plain())
    return weight


def _pieces(weight: QuantizedWeight, dim: int, edges: Sequence[tuple[Any, Any]]) -> list[QuantizedWeight]:
    matrix = weight.matrix._plain()
    pieces = [QuantizedWeight(_cuts.cut(matrix, dim, *each), weight.dtype) for each in edges]
    for piece in pieces:
        piece._is_cut = True
    return pieces


def _slice(
    weight: QuantizedWeight, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Any:
    return _pieces(weight, dim, [(start, end)])[0] if step == 1 else NotImplemented


def _split(weight: QuantizedWeight, size: int, dim: int = 0) -> list[QuantizedWeight]:
    return _pieces(weight, dim, [(start, start + size) for start in range(0, weight.shape[dim], size)])


def _cat(pieces: Sequence[Any], dim: int = 0) -> Any:
    """Of cuts, as DTensor makes a strided shard. Whole weights give their real values."""
    if not all(isinstance(each, QuantizedWeight) and each._is_cut for each in pieces):
        return NotImplemented
    whole = _cuts.rejoined([each.matrix._plain() for each in pieces], dim)
    return NotImplemented if whole is None else QuantizedWeight(whole, pieces[0].dtype)


def _pad(weight: QuantizedWeight, sizes: Sequence[int], value: float = 0) -> Any:
    """At the ends, as DTensor evens out its shards."""
    if any(sizes[::2]) or value or min(sizes) < 0:
        return NotImplemented
    more = [*[0] * weight.dim(), *sizes[:0:-2]][-weight.dim() :]
    shape = [size + each for size, each in zip(weight.shape, more, strict=True)]
    return QuantizedWeight(_cuts.padded(weight.matrix._plain(), shape), weight.dtype)


def _collective(name: str) -> Callable[..., Any]:
    """One that fills its first argument. The plain codes go as bytes, and then each part."""

    def send(*arguments: Any) -> Any:
        weights = {id(each): each for each in tree_leaves(arguments) if isinstance(each, QuantizedWeight)}
        plain: dict[int, Any] = {
            key: each_tensor(torch.Tensor.contiguous, each.matrix._plain()) for key, each in weights.items()
        }

        def flat_bytes(index: int, weight: QuantizedWeight) -> Any:
            return plain[id(weight)].tensors[index].view(-1).view(torch.uint8)

        for each in arguments[0]:
            each._check_writable()
        for index in range(len(next(iter(plain.values())).tensors)):
            given = tree_map_only(QuantizedWeight, functools.partial(flat_bytes, index), arguments)
            _, work = getattr(torch.ops.c10d, name)(*given)
            wait_for(work)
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
    "aten::cat": _cat,
    "aten::constant_pad_nd": _pad,
    "c10d::scatter_": _collective("scatter_"),
    "c10d::broadcast_": _collective("broadcast_"),
}
