"""What torch.compile reads of a quantised layer, in place of its parameters.

Before each run of a graph, the compiler checks everything that the traced code read. For a tensor subclass it
does so in Python, which for a whole model takes about as long as a step of decoding. So a quantised layer
keeps a mirror of its parameters with only ordinary tensors in it, and a compiled call reads that.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.compiler import is_dynamo_compiling

from gemmcore._base.tracers import is_traced
from gemmcore._weights.flat import flattened
from gemmcore.formats._quantized import Quantized
from gemmcore.nn._weight import QuantizedWeight


def _and_reflect(name: str) -> Callable[..., Any]:
    def method(self: "Mirrored", *arguments: Any, **keywords: Any) -> Any:
        result = getattr(super(Mirrored, self), name)(*arguments, **keywords)
        self.reflect()
        return result

    return method


class Mirrored(dict[str, Any]):
    """A module's `_parameters`. Tools write to that directly, so only it can keep the mirror true."""

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self.reflect()

    def reflect(self) -> None:
        self.mirror = {name: self._stand_in(each) for name, each in self.items()}

    def _stand_in(self, weight: Any) -> Any:
        if type(weight) is not QuantizedWeight or is_traced():
            return weight
        vars(weight).setdefault("_mirrors", WeakValueDictionary())[id(self)] = self
        (tensors, kind), matrix = flattened(weight.prepared), weight.matrix
        # The compiler takes the shapes and the addresses of parameters for constants.
        return kind, matrix.format, matrix.scaling, *(torch.nn.Parameter(each, False) for each in tensors)

    def forget(self, weight: QuantizedWeight) -> None:
        """Compiled calls then read the weight itself."""
        own = dict(self)
        self.mirror = self.mirror | {name: each for name, each in own.items() if each is weight}
        super().clear()  # the compiler looks at the mirror again only if this dict has changed
        super().update(own)

    __setitem__, __delitem__ = _and_reflect("__setitem__"), _and_reflect("__delitem__")
    update, __ior__ = _and_reflect("update"), _and_reflect("__ior__")
    pop, popitem = _and_reflect("pop"), _and_reflect("popitem")
    setdefault, clear = _and_reflect("setdefault"), _and_reflect("clear")


class Flat(Quantized):
    """A weight as just what the operators take: its tensors and its text."""

    __slots__ = ("_kind",)


def _flat(kind: str, format: str, scaling: str | None, *tensors: torch.Tensor) -> Flat:
    flat = object.__new__(Flat)
    flat._data, flat._scale, flat._others = tensors[0], tensors[1], tensors[2:]
    flat._kind, flat._format, flat._scaling = kind, format, scaling  # type: ignore[misc]
    return flat


def parameter(layer: torch.nn.Module, name: str, *default: None) -> Any:
    """From the mirror where that will do. Autograd and an exported program need the parameter itself."""
    own: Any = layer._parameters
    if is_dynamo_compiling() and type(own) is Mirrored and name in own.mirror and not _needs_parameters():
        found = own.mirror[name]
        return _flat(*found) if type(found) is tuple else found
    return own[name] if name in own else getattr(layer, name, *default)  # it may be pruned or parametrised


def _needs_parameters() -> bool:
    return torch.is_grad_enabled() or torch.compiler._is_exporting_flag  # 2.11's function always says yes


def operand(weight: Any) -> Any:
    """What a spec takes for a layer's weight. A dense one is not prepared, as it may be written any time."""
    if type(weight) is not QuantizedWeight:
        return weight
    if not is_dynamo_compiling():
        return weight.prepared
    # The compiler already guards the inner tensors. It would compare `prepared`'s with them, in Python.
    names, (kind, _) = weight._flat
    matrix: Any = weight.prepared._matrix
    return _flat(kind, matrix._format, matrix._scaling, *[getattr(weight, name) for name in names])
