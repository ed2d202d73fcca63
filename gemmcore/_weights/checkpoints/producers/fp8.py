"""The FP8 of DeepSeek, transformers, AutoFP8 and FBGEMM: per tensor, channel or block, or as MXFP8."""

import re
from collections.abc import Sequence
from typing import Literal

from pydantic import PositiveInt

from gemmcore._weights.checkpoints.layout import Activations, Layout, Recipe
from gemmcore._weights.checkpoints.producers import common


class Fp8(common.Reader):
    quant_method: str
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    fmt: Literal["e4m3"] = "e4m3"
    scale_fmt: Literal["float", "ue8m0"] | None = None
    expert_dtype: Literal["fp8", "fp4"] | None = None
    """With "fp4", the routed experts are in MXFP4, as DeepSeek-V4's are."""
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None

    def layout(self, name: str, classes: Sequence[str]) -> Layout | None:
        left = [*(self.modules_to_not_convert or ()), *(self.ignored_layers or ())]
        if not common.is_linear(classes) or common.is_head(name) or common.is_listed(name, left):
            return None
        recipe = self._recipe(name)
        scale = "weight_scale_inv" if recipe.group_size else "weight_scale"
        return Layout(recipe, common.codes_and_scales(recipe, scale=scale) | common.static_scale(recipe))

    def _recipe(self, name: str) -> Recipe:
        if self.quant_method == "fbgemm_fp8":
            note = "gemmcore does not limit the activations' scales (activation_scale_ub)"
            return common.fp8_recipe(1, None, Activations("fp8_e4m3", "row", note))
        is_mx = self.quant_method == "mxfp8"
        rows, size = self.weight_block_size or ((1, common.MX_BLOCK) if is_mx else (None, None))
        if size == common.MX_BLOCK and (is_mx or self.scale_fmt == "ue8m0"):
            recipe = Recipe("mxfp8", size, rows, activations=Activations("mxfp8"))
        else:
            recipe = common.fp8_recipe(rows, size, self._activations())
        if self.expert_dtype == "fp4" and re.search(r"(^|\.)experts(\.|$)", name):
            return Recipe("mxfp4", common.MX_BLOCK, activations=recipe.activations)
        return recipe

    def _activations(self) -> Activations:
        if self.activation_scheme == "static":
            return Activations("fp8_e4m3", "static")
        if self.weight_block_size is None:
            return Activations("fp8_e4m3", "row")
        note = "gemmcore does not round the activations' scales to powers of two (scale_fmt ue8m0)"
        return Activations("fp8_e4m3", "group", note if self.scale_fmt == "ue8m0" else None)
