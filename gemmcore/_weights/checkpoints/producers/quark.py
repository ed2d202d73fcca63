"""AMD's Quark. Its config has a scheme for all layers, and others by shell pattern or by class.

Floats are stored as ModelOpt stores them. Integers in groups are transposed: `weight` is [K, N], and the
scales and zero points [G, N]. Four-bit integers are packed along the last dimension, in AWQ's order unless
the `pack_method` is "order"; "int4" is in two's complement, and "uint4" unsigned.
"""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, Literal, Self

import torch
from pydantic import Field, field_validator, model_validator

from gemmcore._base.errors import SpecError
from gemmcore._weights.checkpoints import words
from gemmcore._weights.checkpoints.layout import WIDEST_GROUP, Activations, Cut, Layout, Recipe, Stored
from gemmcore._weights.checkpoints.producers import common, modelopt

_INTEGERS = {"int4": 4, "uint4": 4, "int8": 8}
_MICROSCALED = {("fp4", common.MX_BLOCK): "mxfp4", ("fp8_e4m3", common.MX_BLOCK): "mxfp8"}
_FOLDED_ALGORITHMS = {"awq", "gptq", "gptaq", "qronos", "smooth", "autosmoothquant"}
"""These only choose the stored values."""


class Stage(common.Settings):
    """One step of quantising an operand. NVFP4 has a second, for its scales."""

    dtype: str
    qscheme: str | None = None
    ch_axis: int | None = None
    group_size: int | None = None
    block_size: tuple[int, int] | None = None
    symmetric: bool | None = None
    is_dynamic: bool = False
    scale_format: str | None = None
    scale_calculation_mode: str | None = None


class Scheme(common.Settings):
    weight: list[Stage] = Field(default_factory=list)
    input_tensors: list[Stage] = Field(default_factory=list)
    output_tensors: list[Stage] = Field(default_factory=list)
    bias: Any = None

    @field_validator("weight", "input_tensors", "output_tensors", mode="before")
    @classmethod
    def _as_list(cls, stages: Any) -> Any:
        return [] if stages is None else [stages] if isinstance(stages, dict) else stages


class Export(common.Settings):
    pack_method: Literal["reorder", "order"] = "reorder"
    weight_format: Literal["real_quantized"] = "real_quantized"


class Quark(common.Reader):
    global_quant_config: Scheme
    layer_quant_config: dict[str, Scheme] | None = None
    layer_type_quant_config: dict[str, Scheme] | None = None
    exclude: list[str] | None = None
    export: Export = Export()
    algo_config: list[dict[str, Any]] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for algorithm in self.algo_config or ():
            name = str(algorithm.get("name"))
            is_online = any(algorithm.get(each) for each in ("online_r1_rotation", "r3", "r4"))
            if name not in _FOLDED_ALGORITHMS and (is_online or name not in ("rotation", "quarot")):
                raise ValueError(f"gemmcore does not apply the algo_config {name!r:.40} to activations")
        return self

    def layout(self, name: str, classes: Sequence[str]) -> Layout | None:
        if not common.is_linear(classes) or any(fnmatchcase(name, each) for each in self.exclude or ()):
            return None
        if not (scheme := self._scheme(name, classes)).weight:
            return None
        if scheme.bias:
            raise SpecError("its bias is quantised, which gemmcore does not read")
        recipe = _recipe(scheme.weight, _activations(scheme))
        tensors = dict(modelopt.layout(recipe).tensors) | common.input_zero_point(recipe)
        tensors["weight_zero_point"] = common.must_be_zero(recipe.scale_dims)
        if recipe.format.startswith("int"):
            tensors |= _integers(recipe, scheme.weight[0].dtype, self.export.pack_method == "reorder")
        return Layout(recipe, tensors)

    def _scheme(self, name: str, classes: Sequence[str]) -> Scheme:
        by_name, by_class = self.layer_quant_config or {}, self.layer_type_quant_config or {}
        found = [
            by_name.get(name),
            *(scheme for pattern, scheme in by_name.items() if fnmatchcase(name, pattern)),
            *(by_class.get(each) for each in classes),
        ]
        return next(filter(None, found), self.global_quant_config)


def _words(stages: Sequence[Stage]) -> str:
    return ", then ".join(f"{each.dtype} {each.qscheme} {each.group_size or ''}".strip() for each in stages)


def _microscaled(stages: Sequence[Stage]) -> str | None:
    first = stages[0]
    if [(each.dtype, each.group_size) for each in stages] == [
        ("fp4", common.NVFP4_BLOCK),
        ("fp8_e4m3", None),
    ]:
        return "nvfp4"
    is_mx = len(stages) == 1 and first.scale_format == "e8m0"
    return _MICROSCALED.get((first.dtype, first.group_size or 0)) if is_mx else None


def _recipe(stages: Sequence[Stage], activations: Activations) -> Recipe:
    first = stages[0]
    extents = {
        "per_tensor": (None, None),
        "per_channel": (1, None) if first.ch_axis == 0 else None,
        "per_group": (1, first.group_size) if first.ch_axis in (1, -1) else None,
        "per_block": first.block_size,
    }.get(first.qscheme or "")
    if extents and not first.is_dynamic:
        rows, size = extents
        if name := _microscaled(stages):
            return Recipe(name, size, activations=activations)
        if len(stages) == 1 and first.dtype == "fp8_e4m3":
            return common.fp8_recipe(rows, size, activations)
        bits = _INTEGERS.get(first.dtype)
        if len(stages) == 1 and bits and (rows == 1 or (bits, rows) == (8, None)):
            has_zeros = first.dtype == "uint4" or first.symmetric is False
            return common.integer_recipe(bits, size, rows=rows, zero_point=has_zeros, activations=activations)
    raise SpecError(f"gemmcore does not read weights that are {_words(stages)}")


def _activations(scheme: Scheme) -> Activations:
    found = _inputs(scheme.input_tensors) if scheme.input_tensors else Activations()
    if scheme.output_tensors and not found.unmet:
        return replace(found, unmet=common.unmet("a layer's outputs").unmet)
    return found


def _inputs(stages: Sequence[Stage]) -> Activations:
    first = stages[0]
    if (name := _microscaled(stages)) == "nvfp4":
        return Activations(name, "tensor" if stages[1].is_dynamic else "static")
    if name and first.scale_calculation_mode in (None, "even"):
        return Activations(name)
    if len(stages) == 1 and first.dtype in ("fp8_e4m3", "int8") and first.symmetric is not False and not name:
        if first.qscheme == "per_tensor":
            return Activations(first.dtype, "tensor" if first.is_dynamic else "static")
        if first.is_dynamic and first.qscheme == "per_channel":
            return Activations(first.dtype, "row")
        if first.is_dynamic and (first.dtype, first.group_size) == ("fp8_e4m3", WIDEST_GROUP):
            return Activations(first.dtype, "group")
    return common.unmet(f"activations to {_words(stages)}")


def _integers(recipe: Recipe, dtype: str, interleaved: bool) -> dict[str, Stored]:
    bits = _INTEGERS[dtype]
    step, dtypes = (words.WORD_BITS // bits, words.WORDS) if bits == 4 else (1, (torch.int8,))
    is_transposed = recipe.group_size is not None

    def values(stored: torch.Tensor) -> torch.Tensor:
        """As the format holds them, one to an element."""
        if bits == 4:
            stored = (words.interleaved_fields if interleaved else words.fields)(stored, bits)
            stored = stored ^ 8 if dtype == "int4" else stored
        return stored.mT if is_transposed else stored

    def codes(stored: torch.Tensor) -> torch.Tensor:
        return words.codes(values(stored), bits) if bits == 4 else values(stored)

    if is_transposed:
        groups = recipe.scale_dims[1]
        tensors = {
            "weight": Stored("data", (Cut("k"), Cut("n", step)), dtypes, codes),
            "weight_scale": Stored("scale", (groups, Cut("n")), unpack=common.transposed),
        }
        zeros = Stored("zero", (groups, Cut("n", step)), dtypes, values)
    else:
        tensors = {"weight": Stored("data", (Cut("n"), Cut("k", step)), dtypes, codes)}
        zeros = Stored("zero", (), dtypes)
        if recipe.rows:
            zeros = Stored("zero", (Cut("n", step),), dtypes, lambda stored: values(stored)[..., None])
    return tensors | {"weight_zero_point": zeros if recipe.zero_point else common.must_be_zero(zeros.dims)}
