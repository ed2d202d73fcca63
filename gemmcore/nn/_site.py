"""A module that one of gemmcore's layers can stand in for, and the exchange itself."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch

from gemmcore.nn import _offload
from gemmcore.nn._layer import Layer
from gemmcore.nn._options import matrix_of

_PARALLELISM = "transformers.distributed."


@dataclass(eq=False)
class Site:
    """A module of a model, and the layer that it can become."""

    module: torch.nn.Module
    kind: type[Layer]
    weight_names: tuple[str, ...] = ("weight",)
    transposed: bool = False
    """Whether the module's float weights are [..., K, N]."""
    attributes: dict[str, Any] = field(default_factory=dict)
    """What the layer needs that the module lacks."""
    names: list[str] = field(default_factory=list)
    """All the names that the model has for it."""

    def weight(self, name: str) -> Any:
        return getattr(self.module, name)

    def is_transposed(self, name: str) -> bool:
        """Whether that weight is still [..., K, N]. A quantised one never is."""
        return self.transposed and not matrix_of(self.weight(name))

    def sizes(self, name: str) -> tuple[int, int]:
        """N and K of that weight."""
        rows, columns = self.weight(name).shape[-2:]
        return (columns, rows) if self.is_transposed(name) else (rows, columns)

    def as_linear_layers(self) -> list[tuple[str, torch.nn.Linear]]:
        """What a `filter` is asked about. A stack of experts has its own name, and shows its first expert."""
        if isinstance(self.module, torch.nn.Linear):
            return [(name, self.module) for name in self.names]
        found = []
        for own in self.weight_names:
            weight, (n, k) = self.weight(own), self.sizes(own)
            bias = getattr(self.module, "bias" if own == "weight" else f"{own}_bias", None)
            layer = torch.nn.Linear(k, n, bias is not None, "meta", weight.dtype)
            if type(weight) is torch.nn.Parameter:
                first = (0,) * (weight.dim() - 2)
                values = weight[first].T if self.is_transposed(own) else weight[first]
                layer.weight = torch.nn.Parameter(values.detach(), weight.requires_grad)
                if bias is not None:
                    layer.bias = torch.nn.Parameter(bias[first].detach(), bias.requires_grad)
            found += [(name if own == "weight" else f"{name}.{own}", layer) for name in self.names]
        return found

    def exchanged(self) -> Layer:
        """The layer, with the module's parameters, hooks and attributes.

        The module stays as it was, unless a compiled function or a tool's wrapper holds on to it.
        """
        old = self.module
        new: Any = old if {"forward", "_compiled_call_impl"} & vars(old).keys() else _copied(old)
        callers = list(_callers(old, MethodType(type(old).forward, old)))
        new.__class__ = self.kind
        vars(new).update(self.attributes)
        if self.transposed:
            new._transposed = True
        for redirect in callers:
            redirect(MethodType(self.kind.forward, new))
        return new  # type: ignore[no-any-return]


def has_its_own_forward(module: torch.nn.Module) -> bool:
    """Whether the instance has one, other than the wrappers of accelerate and of transformers' plans."""
    own = MethodType(type(module).forward, module)
    return "forward" in vars(module) and not list(_callers(module, own))


def _callers(module: torch.nn.Module, forward: MethodType) -> Iterator[Callable[[Any], None]]:
    """For each place where those wrappers hold the module's `forward`, what puts another there."""
    name = "_old_forward" if _offload.HOOK in vars(module) else "forward"
    places: list[tuple[Any, str]] = [(module, name)] if name in vars(module) else []
    for holder, name in places:  # which grows
        held = getattr(holder, name, None)
        if isinstance(held, MethodType) and held == forward:
            yield functools.partial(setattr, holder, name)
        elif inspect.isfunction(held) and held.__globals__["__name__"].startswith(_PARALLELISM):
            places += [(cell, "cell_contents") for cell in held.__closure__ or ()]
        elif type(held).__module__.startswith(_PARALLELISM) and callable(held):
            places += [(held, each) for each in vars(held)]


def _copied(module: torch.nn.Module) -> torch.nn.Module:
    """It shares the tables of hooks, as those are what a hook's handle removes it from."""
    new = object.__new__(type(module))
    for name, each in vars(module).items():
        vars(new)[name] = copy.copy(each) if isinstance(each, dict | set) and "hook" not in name else each
    for hook in new._load_state_dict_pre_hooks.values():
        if getattr(hook, "with_module", False):
            hook.module = weakref.ref(new)  # type: ignore[attr-defined]
    return new
