"""Which modules of a model gemmcore's layers can stand in for, and why not the others."""

import inspect
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from gemmcore.nn import _offload
from gemmcore.nn._linear import Linear
from gemmcore.nn._site import Site, has_its_own_forward
from gemmcore.nn._stock_experts import experts_site

_HARMLESS_METHODS = {"__init__", "__repr__", "extra_repr", "forward", "reset_parameters"}
_LINEAR_OPERATORS = {
    *("linear", "matmul", "mm", "bmm", "addmm", "add", "add_"),
    *("t", "permute", "transpose", "view", "_unsafe_view", "reshape", "expand", "detach", "alias"),
}
_ADAPTED = ("base_layer", "original_module")
"""Where peft's wrappers keep the model's own module. All else in them is an adapter."""


class Survey(NamedTuple):
    sites: list[Site]
    reasons: dict[torch.nn.Module, str]
    """Why a module that looks like a layer is not a site."""


def survey(model: torch.nn.Module) -> Survey:
    modules = dict(model.named_modules(remove_duplicate=False))
    found: dict[torch.nn.Module, Site | str | None] = {}
    for name, module in modules.items():
        if module not in found:
            found[module] = _site_of(module)
        if isinstance(site := found[module], Site):
            site.names.append(name)
            found[module] = _objection_of_parents(name, modules) or site
    return Survey(
        [each for each in found.values() if isinstance(each, Site)],
        {module: each for module, each in found.items() if isinstance(each, str)},
    )


def _site_of(module: torch.nn.Module) -> Site | str | None:
    if (site := _linear_site(module) or experts_site(module)) and has_its_own_forward(module):
        return "its forward has been replaced"
    return site


def _linear_site(module: torch.nn.Module) -> Site | str | None:
    kind = type(module)
    if kind in (torch.nn.Linear, Linear):
        return Site(module, Linear)
    if kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers."):
        k, n = module.get_parameter("weight").shape
        return Site(module, Linear, transposed=True, attributes={"in_features": k, "out_features": n})
    if not isinstance(module, torch.nn.Linear):
        return None
    if isinstance(module, Linear):
        return Site(module, kind)  # type: ignore[arg-type]
    return Site(module, Linear) if _only_multiplies(module) else f"{kind.__name__} does more than multiply"


def _objection_of_parents(name: str, modules: dict[str, torch.nn.Module]) -> str | None:
    words = name.split(".") if name else []
    for depth, word in enumerate(words):
        parent = modules[".".join(words[:depth])]
        if hasattr(type(parent), "adapter_layer_names") and word not in _ADAPTED:
            return "it is an adapter, and stays trainable"
        if isinstance(parent, torch.nn.MultiheadAttention):
            return "MultiheadAttention reads its weight, and never calls it"
        if getattr(_offload.hook_of(parent), "place_submodules", False):
            return "accelerate offloads it together with its parent"
    return None


class _Operators(TorchDispatchMode):
    """Notes the names of the operators that run."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def _only_multiplies(layer: torch.nn.Linear) -> bool:
    """Whether a subclass adds no method or tensor, and a small copy runs only a linear layer's steps."""
    own = (each for each in type(layer).__mro__ if each not in torch.nn.Linear.__mro__)
    methods = {name for each in own for name, value in vars(each).items() if inspect.isroutine(value)}
    methods |= {name for name in ("weight", "bias") if hasattr(type(layer), name)}
    if methods - _HARMLESS_METHODS or layer._parameters.keys() != {"weight", "bias"}:
        return False
    if layer._buffers or layer._modules or len(inspect.signature(type(layer).forward).parameters) != 2:
        return False

    n, k, generator = 5, 7, torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randint(-99, 100, shape, generator=generator, device="cpu", dtype=torch.float64)
        for shape in ((2, 3, k), (n, k), (n,))
    )
    small, tensors = (
        object.__new__(type(layer)),
        {"weight": weight, "bias": None if layer.bias is None else bias},
    )
    vars(small).update(vars(layer), in_features=k, out_features=n, _parameters=tensors)
    expected = F.linear(x, **tensors)
    for small.training in (False, True):
        try:
            with _Operators() as operators:
                result = type(layer).forward(small, x)
        except Exception:  # it needs more than a weight and a bias
            return False
        if operators.names - _LINEAR_OPERATORS or not (torch.is_tensor(result) and result.equal(expected)):
            return False
    return True
