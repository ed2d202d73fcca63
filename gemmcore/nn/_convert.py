"""Puts gemmcore's layers into a model."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from gemmcore._base.errors import SpecError
from gemmcore.formats._registry import named
from gemmcore.nn._linear import Linear, check_weight, checked_options, matrix_of, quantized

Model = TypeVar("Model", bound=torch.nn.Module)


def convert(
    model: Model,
    format: str | None = None,
    *,
    filter: Callable[[str, torch.nn.Linear], object] | None = None,
    scale: str | None = None,
    quantize_a: str | None = None,
    batch_invariant: bool = False,
) -> Model:
    """Replace the model's `torch.nn.Linear` layers, and return it. The other arguments are `Linear`'s.

    `filter(name, layer)` says whether a layer is converted. A weight that is tied to a module which is not,
    such as an embedding, stays dense and tied.
    """
    if not isinstance(model, torch.nn.Module):
        raise SpecError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    if not (filter is None or callable(filter)):
        raise SpecError(f"filter is {filter!r:.60}; it must be a function of a layer's name and the layer")
    format, quantize_a = checked_options(format, scale, quantize_a, batch_invariant)
    places = _places(model, filter)
    others = (module for module in model.modules() if module not in places)
    tied = {id(each) for module in others for each in module.parameters(recurse=False)}
    for layer, names in places.items():
        try:
            check_weight(layer.weight, None if id(layer.weight) in tied else format, scale)
            if quantize_a:
                named(quantize_a).check_k(layer.in_features)
        except SpecError as error:
            raise SpecError(
                f"cannot convert {names[0] or 'the layer'}: {error}. filter= can skip it"
            ) from None

    weights: dict[int, torch.nn.Parameter] = {}
    while places:  # each old layer is let go before the next is quantised
        layer, names = places.popitem()
        new = _copied(layer)
        stays_dense = format is not None and id(layer.weight) in tied
        new.quantize_a, new.batch_invariant = None if stays_dense else quantize_a, batch_invariant
        if format is not None and not stays_dense and not matrix_of(layer.weight):
            if id(layer.weight) not in weights:
                weights[id(layer.weight)] = quantized(layer.weight, format, scale)
            new.weight = weights[id(layer.weight)]
        if layer is model:
            return new  # type: ignore[return-value]
        for name in names:
            model.set_submodule(name, new)
    return model


def _places(model: torch.nn.Module, filter: Any) -> dict[Any, list[str]]:
    """Each layer to convert, with all its names. One with a `forward` of its own does something else."""
    found: dict[Any, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if type(module) in (torch.nn.Linear, Linear) and "forward" not in vars(module):
            found.setdefault(module, []).append(name)
    return {
        layer: names
        for layer, names in found.items()
        if not filter or all(filter(name, layer) for name in names)
    }


def _copied(layer: torch.nn.Linear) -> Linear:
    """With the same parameters, hooks and attributes."""
    new = object.__new__(Linear)
    vars(new).update(
        {
            name: copy.copy(each) if isinstance(each, dict | set) else each
            for name, each in vars(layer).items()
        }
    )
    return new
