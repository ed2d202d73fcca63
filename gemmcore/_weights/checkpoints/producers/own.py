"""gemmcore's own `quantization_config`, for a model that compressed-tensors' format cannot describe.

    {"quant_method": "gemmcore", "version": 1,
     "groups": [{"format": "int4", "scaling": "group128_bf16", "layers": ["model.layers.0.mlp.up_proj"]}]}

A layer has `weight`, `weight_<part>`, and maybe `input_scale` and `pre_quant_scale`, in the plain layout. A
stack of experts has `<stack>`, `<stack>_<part>` and `<stack>_input_scale`. The codes have one more dimension,
of size 1, so that a loader which does not know the method finds a wrong shape, and not a plausible weight.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import field_validator

from gemmcore._base.errors import SpecError
from gemmcore._weights.checkpoints.layout import Activations, Cut, Layout, Loaded, Recipe, Stored
from gemmcore._weights.checkpoints.producers import common
from gemmcore.formats import Quantized, assembled, named

METHOD, VERSION = "gemmcore", 1


class Scheme(common.Settings):
    """How some layers are quantised."""

    format: str
    scaling: str | None = None
    quantize_a: str | None = None
    a_scale: Literal["row", "group", "tensor", "static"] | None = None


class Group(Scheme):
    layers: frozenset[str]


class Own(common.Reader):
    version: int
    groups: list[Group]

    @field_validator("version")
    @classmethod
    def _is_known(cls, version: int) -> int:
        if version > VERSION:
            raise ValueError("a later release wrote this checkpoint; update gemmcore")
        return version

    def layout(self, name: str, classes: Sequence[str]) -> Layout | None:
        group = next((each for each in self.groups if name in each.layers), None)
        if group is None:
            return None
        return _layout(group.format, group.scaling, Activations(group.quantize_a, group.a_scale))


@dataclass(frozen=True)
class _PlainLayout(Layout):
    """Its parts need no unpacking, whatever the format."""

    scaling: str | None = None

    def read(self, tensors: Mapping[str, torch.Tensor]) -> Loaded:
        """A layer's weight, from all its tensors but the bias."""
        found = self._by_own_names(tensors)
        own, shape = named(self.recipe.format), self._weight_shape(found)
        parts = {f"weight_{part.name}": part.shape(shape) for part in own.parts(self.scaling)}
        wanted = parts | {
            "weight": (*own.data_shape(shape), 1),
            "input_scale": (),
            "pre_quant_scale": shape[-1:],
        }
        for name, tensor in found.items():
            if tensor.shape != wanted[name]:
                raise SpecError(f"{name} has shape {list(tensor.shape)}; it needs {list(wanted[name])}")
        scale, *others = (found[name] for name in parts)
        weight = assembled(found["weight"].squeeze(-1), scale, own.name, self.scaling, *others)
        return Loaded(weight, found.get("input_scale"), found.get("pre_quant_scale"), self.recipe.activations)


@functools.cache
def _layout(format: str, scaling: str | None, activations: Activations) -> Layout:
    own = named(format)
    if not own.is_quantized(scaling):
        raise SpecError(f"{own.name} has no scaling {scaling!r:.40}")
    parts = own.parts(scaling)
    names = [part.name for part in parts]
    recipe = Recipe(own.name, parts[0].k, parts[0].rows, "zero" in names, "order" in names, activations)
    tensors = {"weight": Stored("data", (Cut("n"), Cut("k", own.values_per_element), 1), (own.dtype,))}
    for part in parts:
        dims: Any = Cut("n", part.rows) if part.rows else 1, Cut("k", part.k) if part.k else 1
        role: Any = part.name
        tensors[f"weight_{part.name}"] = Stored(role, () if part.is_scalar else dims, (part.dtype,))
    return _PlainLayout(recipe, tensors | common.static_scale(recipe) | common.SMOOTHING, scaling=scaling)


def written(
    layer: str, weight: Quantized, a_scale: torch.Tensor | None, smoothing: torch.Tensor | None
) -> dict[str, torch.Tensor]:
    """The tensors of a layer or of a stack of experts, by their keys."""
    key, beside = (f"{layer}.weight", f"{layer}.") if len(weight.shape) == 2 else (layer, f"{layer}_")
    tensors = {key: weight.data.unsqueeze(-1)} | {
        f"{key}_{name}": each for name, each in weight.parts.items()
    }
    optional = {f"{beside}input_scale": a_scale, f"{beside}pre_quant_scale": smoothing}
    tensors |= {name: each for name, each in optional.items() if each is not None}
    return {name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}


def config_of(layers: Mapping[Scheme, Sequence[str]]) -> dict[str, Any]:
    """The `quantization_config` for these layers, by their schemes."""
    groups = [each.model_dump(exclude_none=True) | {"layers": list(names)} for each, names in layers.items()]
    return {"quant_method": METHOD, "version": VERSION, "groups": groups}
