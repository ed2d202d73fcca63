"""Puts gemmcore's layers into a model."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from gemmcore._base.errors import GemmWarning, SpecError
from gemmcore.nn import _offload, _sharded, _transformers
from gemmcore.nn._coverage import report
from gemmcore.nn._layer import Layer
from gemmcore.nn._linear import Linear
from gemmcore.nn._options import Options, matrix_of
from gemmcore.nn._site import Site
from gemmcore.nn._survey import survey

Model = TypeVar("Model", bound=torch.nn.Module)
Filter = Callable[[str, torch.nn.Linear], object]


def convert(
    model: Model,
    format: str | None = None,
    *,
    filter: Filter | None = None,
    scale: str | None = None,
    group_size: int | None = None,
    zero_point: bool = False,
    quantize_a: str | None = None,
    a_scale: str | torch.Tensor | None = None,
    batch_invariant: bool = False,
) -> Model:
    """Replace the model's linear layers and experts, and return it. The other arguments are `Linear`'s.

    `filter(name, layer)` says whether a layer is converted; it is always shown a `torch.nn.Linear`. A weight
    that is tied to a module which is not converted, such as an embedding, stays dense and tied. What is left
    is logged, and `coverage` tells it again.
    """
    if not isinstance(model, torch.nn.Module):
        raise SpecError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    options = Options(format, scale, group_size, zero_point, quantize_a, a_scale, batch_invariant)
    plan, reasons = planned(model, options, filter)
    _warn_of_dropped_recipes(plan)
    converted: Any = model
    weights: dict[int, torch.nn.Parameter] = {}
    while plan:  # each old layer is let go before the next is quantised
        site, own = plan.popitem()
        converted = install(converted, site, own, weights)
    _transformers.teach_to_save(converted)
    report(converted, reasons)
    return converted  # type: ignore[no-any-return]


def planned(
    model: torch.nn.Module, options: Options, filter: Filter | None
) -> tuple[dict[Site, Options], dict[str, str]]:
    """The sites to convert, with their options; and by name, why others are not. It changes nothing."""
    if not (filter is None or callable(filter)):
        raise SpecError(f"filter is {filter!r:.60}; it must be a function of a layer's name and the layer")
    sites = [
        site
        for site in survey(model).sites
        if not filter or all(filter(*each) for each in site.as_linear_layers())
    ]
    chosen = {site.module for site in sites if not site.transposed}
    others = (each for each in model.modules() if each not in chosen)
    users: dict[int, set[torch.nn.Module]] = {}
    for module in others:
        for parameter in module.parameters(recurse=False):
            users.setdefault(id(parameter), set()).add(module)

    plan, reasons, tied_names = {}, {}, tied_by_name(model)
    for site in sites:
        is_tied = any(
            users.get(id(site.weight(name)), set()) - {site.module} or f"{site.names[0]}.{name}" in tied_names
            for name in site.weight_names
        )
        own = Options(batch_invariant=options.batch_invariant) if is_tied and options.format else options
        try:
            if is_tied and site.transposed:
                raise SpecError("its weight is tied, and transposed")
            for name in site.weight_names:
                own.check(site.weight(name), site.is_transposed(name))
            plan[site] = own
        except SpecError as error:
            if type(site.module) not in (torch.nn.Linear, Linear):  # release 0.1.0 passed over these
                reasons[site.names[0]] = str(error)
                continue
            name = site.names[0] or "the layer"
            raise SpecError(f"cannot convert {name}: {error}. filter= can skip it") from None
    return plan, reasons


def _warn_of_dropped_recipes(plan: dict[Site, Options]) -> None:
    """Each call gives a layer all of its options anew, which may end the W8A8 of a checkpoint."""
    dropped = [
        site
        for site, own in plan.items()
        if isinstance(site.module, Layer) and site.module.quantize_a and not own.quantize_a
    ]
    if dropped:
        warnings.warn(
            f"{len(dropped)} converted layers, such as {dropped[0].names[0] or 'the model'}, will no longer "
            "quantise their activations; give quantize_a again to keep that, or leave them out with filter=",
            GemmWarning,
            stacklevel=3,
        )


def tied_by_name(model: torch.nn.Module) -> set[str]:
    """The parameters that transformers ties, where being on the meta device may hide that."""
    empty = {name for name, each in model.named_parameters(remove_duplicate=False) if each.is_meta}
    return empty & {
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules()
        for pair in vars(module).get("all_tied_weights_keys", {}).items()
        for name in pair
    }


def install(
    model: torch.nn.Module, site: Site, options: Options, weights: dict[int, torch.nn.Parameter]
) -> torch.nn.Module:
    """Put a site's layer in its place, and return the model. Ties hold through `weights`, the new ones."""
    new_weights = {}
    for name in site.weight_names:
        if id(old := site.weight(name)) not in weights or _offload.hook_of(site.module):
            weights[id(old)] = _new_weight(site, name, options)
        new_weights[name] = weights[id(old)]
    layer = site.exchanged()
    for name, weight in new_weights.items():
        if weight is not getattr(layer, name):
            _offload.store(layer, name, weight)
    layer._use(options)
    if site.module is model:
        return layer
    for name in site.names:
        parent_name, _, own_name = name.rpartition(".")
        setattr(parent := model.get_submodule(parent_name), own_name, layer)
        if site.transposed and getattr(parent, "fan_in_fan_out", False):
            parent.fan_in_fan_out = False  # type: ignore[assignment]  # peft would merge a transposed sum
    return model


def _new_weight(site: Site, name: str, options: Options) -> torch.nn.Parameter:
    weight, transposed = site.weight(name), site.is_transposed(name)
    if matrix_of(weight) or not (options.format or transposed):
        return weight  # type: ignore[no-any-return]
    values = _offload.values_of(site.module, name)
    if options.format:
        return options.quantized(values, transposed)
    return torch.nn.Parameter(_sharded.transposed(values.detach()), weight.requires_grad)
