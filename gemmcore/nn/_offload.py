"""Layers under accelerate's hooks, which is never imported here.

An offloaded parameter is on the meta device between calls. Its values are in the hook's `weights_map`, which
accelerate makes of a state dict.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from gemmcore.nn import _state
from gemmcore.nn._weight import QuantizedWeight

HOOK = "_hf_hook"


class _Overlay(Mapping[str, torch.Tensor]):
    """A hook's map, with other weights in the place of some."""

    def __init__(self, weights: dict[str, torch.Tensor], others: Any) -> None:
        self.weights, self.others = weights, others

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.weights[name] if name in self.weights else self.others[name]

    def __iter__(self) -> Iterator[str]:
        yield from self.others

    def __len__(self) -> int:
        return len(self.others)


def offloading(hook: Any) -> Any:
    """The hook, or the one in a sequence of them, that keeps a module's parameters elsewhere; or None."""
    if hasattr(hook, "hooks"):
        return next(filter(None, map(offloading, hook.hooks)), None)
    return hook if getattr(hook, "offload", False) else None


def hook_of(module: torch.nn.Module) -> Any:
    return offloading(vars(module).get(HOOK))


def values_of(module: torch.nn.Module, name: str) -> torch.Tensor:
    """A parameter of a module, wherever its values are."""
    own, hook = getattr(module, name), hook_of(module)
    return own if hook is None else hook.weights_map[name].to(own.dtype)  # type: ignore[no-any-return]


def device_of(module: torch.nn.Module, name: str) -> Any:
    """Where a parameter is during a call."""
    hook = hook_of(module)
    return getattr(module, name).device if hook is None else hook.execution_device


def store(module: torch.nn.Module, name: str, weight: torch.nn.Parameter) -> None:
    """Give a module another parameter, offloaded if the old one was."""
    if hook := hook_of(module):
        hook.weights_map = _Overlay({name: weight.detach()}, hook.weights_map)
        weight = torch.nn.Parameter(weight.to("meta"), weight.requires_grad)
    module._parameters[name] = weight


def teach(hook: Any, names: tuple[str, ...], layer: Any) -> None:
    """A new hook would load a layer's codes as its weight, without their scales; so join them for it."""
    if (hook := offloading(hook)) is None or isinstance(hook.weights_map, _Overlay):
        return
    weights = {}
    for name in names:
        weight = getattr(layer, name)
        if isinstance(weight, QuantizedWeight) or layer._transposed:
            found = {name: hook.weights_map[name]}
            if isinstance(weight, QuantizedWeight) and not isinstance(found[name], QuantizedWeight):
                keys = (f"{name}_{part}" for part in weight.matrix.parts)
                found |= {key: hook.weights_map[key] for key in keys}
            weights[name] = _state.taken(found, name, weight, layer._transposed)
    if weights:
        hook.weights_map = _Overlay(weights, hook.weights_map)
