"""NVIDIA's ModelOpt. Its config is in `config.json`, or under "quantization" in `hf_quant_config.json`.

Every scale multiplies: `weight_scale`, NVFP4's global `weight_scale_2`, and `input_scale`. SmoothQuant and
AWQ leave a `pre_quant_scale`, by which the input is multiplied.
"""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Self

from pydantic import AliasChoices, Field

from gemmcore._base.errors import SpecError
from gemmcore._weights.checkpoints.layout import WIDEST_GROUP, Activations, Layout, Recipe, Stored
from gemmcore._weights.checkpoints.producers import common

_NVFP4 = Recipe("nvfp4", common.NVFP4_BLOCK, activations=Activations("nvfp4", "static"))
_RECIPES = {
    "FP8": Recipe("fp8_e4m3", rows=None, activations=Activations("fp8_e4m3", "static")),
    "FP8_PER_CHANNEL_PER_TOKEN": Recipe("fp8_e4m3", activations=Activations("fp8_e4m3", "row")),
    "FP8_PB_WO": Recipe("fp8_e4m3", WIDEST_GROUP, WIDEST_GROUP),
    "MXFP8": Recipe("mxfp8", common.MX_BLOCK, activations=Activations("mxfp8")),
    "NVFP4": _NVFP4,
    "NVFP4_AWQ": _NVFP4,
    "W4A16_NVFP4": Recipe("nvfp4", common.NVFP4_BLOCK),
    "W8A16": Recipe("int8"),
    "W8A8_SQ_PER_CHANNEL": Recipe("int8", activations=Activations("int8", "static")),
}


class Algorithm(common.Settings):
    quant_algo: str
    group_size: int | None = None


class ModelOpt(common.Reader, Algorithm):
    ignore: list[str] | None = Field(None, validation_alias=AliasChoices("ignore", "exclude_modules"))
    """Shell patterns."""
    quantized_layers: dict[str, Algorithm] = Field(default_factory=dict)
    """With MIXED_PRECISION, all the modules that are quantised."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        inner = config.get("quantization")
        reader = super().of(inner if isinstance(inner, Mapping) else config)
        if reader.quant_algo != "MIXED_PRECISION":
            _layout(reader)
        return reader

    def layout(self, name: str, classes: Sequence[str]) -> Layout | None:
        if not common.is_linear(classes):
            return None
        words = name.split(".")
        ancestry = [".".join(words[:end]) for end in range(len(words), 0, -1)]
        if self.quant_algo == "MIXED_PRECISION":
            own = next(
                (self.quantized_layers[each] for each in ancestry if each in self.quantized_layers), None
            )
            return _layout(own) if own else None
        if any(fnmatchcase(each, pattern) for pattern in self.ignore or () for each in ancestry):
            return None
        return _layout(self)


def _layout(algorithm: Algorithm) -> Layout:
    if (recipe := _RECIPES.get(algorithm.quant_algo.upper())) is None:
        raise SpecError(f"quant_algo is {algorithm.quant_algo!r:.40}; gemmcore reads {', '.join(_RECIPES)}")
    if recipe.group_size and algorithm.group_size not in (None, recipe.group_size):
        raise SpecError(
            f"group_size is {algorithm.group_size}; {algorithm.quant_algo} needs {recipe.group_size}"
        )
    return layout(recipe)


def layout(recipe: Recipe) -> Layout:
    """ModelOpt's tensors."""
    tensors = common.codes_and_scales(recipe) | common.static_scale(recipe) | common.SMOOTHING
    if recipe.format == "nvfp4":
        tensors["weight_scale_2"] = Stored("global_scale", ())
    return Layout(recipe, tensors)
