"""compressed-tensors, the format of llmcompressor.

Each of its `config_groups` has targets, and a scheme for weights and for activations. Integers are signed.
Where they are packed into int32 words, `weight_packed` along K and `weight_zero_point` along N, each field
holds the value plus 2^(bits − 1). NVFP4's global scales divide.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from pydantic import model_validator

from gemmcore._base.errors import SpecError
from gemmcore._weights.checkpoints import words
from gemmcore._weights.checkpoints.layout import (
    WIDEST_GROUP,
    Activations,
    Cut,
    Layout,
    Recipe,
    Stored,
)
from gemmcore._weights.checkpoints.producers import common
from gemmcore.formats import named

PACKED = "pack-quantized"
_UNPACKED = ("int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized")
_FORMATS = (PACKED, *_UNPACKED, "nvfp4-pack-quantized", "mxfp4-pack-quantized")
_MICROSCALED = {
    (4, common.NVFP4_BLOCK): "nvfp4",
    (4, common.MX_BLOCK): "mxfp4",
    (8, common.MX_BLOCK): "mxfp8",
}
_DIVISOR_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
"""Not every fp32 scale is the reciprocal of another, so gemmcore saves some in fp64."""


class Scheme(common.Settings):
    """How one operand is quantised."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None
    dynamic: bool | str = False
    actorder: bool | str | None = None

    @property
    def sharing(self) -> str:
        """The strategy, which old configs leave to the group size."""
        return self.strategy or {None: "tensor", -1: "channel"}.get(self.group_size, "group")

    @property
    def microscaled(self) -> str | None:
        """Its format, if that is NVFP4 or one of the MX formats."""
        return _MICROSCALED.get((self.num_bits, self.group_size or 0)) if self.type == "float" else None

    def __str__(self) -> str:
        kind = f"{'' if self.symmetric else 'asymmetric '}{self.num_bits}-bit {self.type}"
        return f"{kind} per {self.sharing}{f' of {self.group_size}' if self.group_size else ''}"


class Group(common.Settings):
    targets: list[str]
    weights: Scheme | None = None
    input_activations: Scheme | None = None
    output_activations: Scheme | None = None
    format: str | None = None


class CompressedTensors(common.Reader):
    config_groups: dict[str, Group]
    format: str | None = None
    ignore: list[str] | None = None
    quantization_status: str | None = None
    transform_config: dict[str, Any] | None = None
    sparsity_config: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for scheme in (self.transform_config or {}).get("config_groups", {}).values():
            if places := {each.get("location") for each in scheme.get("apply", ())} - _FUSED_TRANSFORMS:
                raise ValueError(f"gemmcore does not apply the transform_config at {min(map(str, places))}")
        if (sparse := (self.sparsity_config or {}).get("format", "dense")) != "dense":
            raise ValueError(f"sparsity_config has the format {sparse!r:.40}; gemmcore reads dense weights")
        return self

    def layout(self, name: str, classes: Sequence[str]) -> Layout | None:
        if any(_rank(each, name, classes) is not None for each in self.ignore or ()):
            return None
        ranked = [
            (rank, target, group)
            for group in self.config_groups.values()
            for target in group.targets
            if (rank := _rank(target, name, classes)) is not None
        ]
        if not ranked or (group := min(ranked, key=lambda each: each[:2])[2]).weights is None:
            return None
        if (stored := group.format or self.format) not in _FORMATS:
            raise SpecError(f"format is {stored!r:.40}; gemmcore reads {', '.join(_FORMATS)}")
        return layout(_recipe(group.weights, _activations(group)), stored)


_FUSED_TRANSFORMS = {"weight_input", "weight_output"}
"""These are already multiplied into the weights."""


def _rank(target: str, name: str, classes: Sequence[str]) -> int | None:
    """A name comes before a pattern, and that before a class. None if the target is not this module."""
    if target.startswith("re:"):
        return 1 if common.matches(target.removeprefix("re:"), name) else None
    return 0 if target == name else 2 if target in classes else None


def _recipe(weights: Scheme, activations: Activations) -> Recipe:
    extents = {
        "tensor": (None, None),
        "channel": (1, None),
        "group": (1, weights.group_size),
        "tensor_group": (1, weights.group_size),
        "block": weights.block_structure,
    }.get(weights.sharing)
    if extents and not weights.dynamic:
        rows, size = extents
        if weights.type == "int" and weights.sharing != "tensor_group":
            act_order = weights.actorder in (True, "group", "dynamic")
            options = {
                "zero_point": not weights.symmetric,
                "act_order": act_order,
                "activations": activations,
            }
            return common.integer_recipe(weights.num_bits, size, rows=rows, **options)
        if weights.symmetric and weights.microscaled:
            return Recipe(weights.microscaled, size, activations=activations)
        if weights.symmetric and (weights.type, weights.num_bits) == ("float", 8):
            return common.fp8_recipe(rows, size, activations)
    raise SpecError(f"gemmcore does not read weights that are {weights}")


def _activations(group: Group) -> Activations:
    found = _inputs(group.input_activations) if group.input_activations else Activations()
    if group.output_activations and not found.unmet:
        return replace(found, unmet=common.unmet("a layer's outputs").unmet)
    return found


def _inputs(scheme: Scheme) -> Activations:
    if scheme.symmetric and scheme.microscaled:
        return Activations(scheme.microscaled, "static" if scheme.microscaled == "nvfp4" else None)
    name = {("float", 8): "fp8_e4m3", ("int", 8): "int8"}.get((scheme.type, scheme.num_bits))
    if name and scheme.symmetric:
        if scheme.sharing == "tensor":
            return Activations(name, "tensor" if scheme.dynamic else "static")
        if scheme.dynamic and scheme.sharing == "token":
            return Activations(name, "row")
        if scheme.dynamic and (name, scheme.sharing, scheme.group_size) == (
            "fp8_e4m3",
            "group",
            WIDEST_GROUP,
        ):
            return Activations(name, "group")
    return common.unmet(f"activations to {scheme}")


def layout(recipe: Recipe, stored: str) -> Layout:
    """The tensors of a recipe in one of the config's formats."""
    bits = named(recipe.format).bits
    tensors = common.codes_and_scales(recipe, "weight" if stored in _UNPACKED else "weight_packed")
    zeros = common.must_be_zero(recipe.scale_dims)
    if recipe.format.startswith("int"):
        tensors[next(iter(tensors))], zero_points = _integers(recipe, bits, packed=stored == PACKED)
        zeros = zero_points if recipe.zero_point else zeros
        columns = (Cut("k"),), (torch.int32, torch.int64)
        tensors["weight_g_idx"] = Stored("groups", *columns, optional=not recipe.act_order)
    tensors["weight_zero_point"] = zeros
    tensors["weight_shape"] = Stored("size", (2,), (torch.int64, torch.int32), optional=True)
    if recipe.format == "nvfp4":
        tensors["weight_global_scale"] = Stored("global_scale", (), _DIVISOR_TYPES, _reciprocal)
    if recipe.quantize_a == "nvfp4":
        tensors["input_global_scale"] = Stored("a_scale", (), _DIVISOR_TYPES, _reciprocal)
    else:
        tensors |= common.static_scale(recipe)
    return Layout(recipe, tensors | common.input_zero_point(recipe))


def _integers(recipe: Recipe, bits: int, packed: bool) -> tuple[Stored, Stored]:
    """The codes and the zero points. Only those of groups and channels are ever packed."""
    per_word = words.WORD_BITS // bits
    codes = Stored("data", (Cut("n"), Cut("k")), (torch.int8,), partial(words.codes_of_signed, bits=bits))
    zeros = Stored("zero", recipe.scale_dims, (torch.int8,), partial(words.zero_points_of_signed, bits=bits))
    if packed:
        dims: tuple[Cut | int, ...] = Cut("n"), Cut("k", per_word)
        codes = Stored("data", dims, words.WORDS, partial(words.codes_of_words, bits=bits))
    if packed and recipe.rows == 1:
        dims = Cut("n", per_word), recipe.scale_dims[1]
        zeros = Stored("zero", dims, words.WORDS, partial(_packed_zeros, bits=bits))
    return codes, zeros


def _packed_zeros(packed: torch.Tensor, bits: int) -> torch.Tensor:
    return words.zero_points(words.fields(packed.mT, bits), bits).mT


def _reciprocal(scale: torch.Tensor) -> torch.Tensor:
    return scale.double().reciprocal().float()
