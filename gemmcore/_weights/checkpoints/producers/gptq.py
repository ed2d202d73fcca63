"""GPTQ, versions 1 and 2, as AutoGPTQ, GPTQModel and AutoRound write it.

qweight  int32 [K · bits / 32, N], packed along K
qzeros   int32 [G, N · bits / 32], packed along N
scales   [G, N]
g_idx    [K]: W[n, k] = (q − z[g_idx[k], n]) · scales[g_idx[k], n]
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import torch
from pydantic import AliasChoices, Field, model_validator

from gemmcore._weights.checkpoints import words
from gemmcore._weights.checkpoints.layout import Cut, Layout, Recipe, Stored
from gemmcore._weights.checkpoints.producers import common

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


class Gptq(common.Reader):
    bits: int
    group_size: int = -1
    sym: bool = True
    desc_act: bool = False
    lm_head: bool = False
    checkpoint_format: str = Field("gptq", validation_alias=AliasChoices("checkpoint_format", "format"))
    pack_dtype: str = "int32"
    dynamic: dict[str, dict[str, Any] | bool] | None = None
    """Other settings for the modules that a pattern matches. After "-:" they stay in floats."""
    modules_in_block_to_quantize: list[list[str]] | None = None
    is_marlin_format: bool = False
    rotation: Any = None
    adapter: Any = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        common.refuse(self, is_marlin_format="Marlin's layout", rotation="rotations", adapter="adapters")
        if self.checkpoint_format.lower() not in ("gptq", "gptq_v2"):
            raise ValueError(
                f"gemmcore reads the layouts gptq and gptq_v2, not {self.checkpoint_format!r:.40}"
            )
        if self.pack_dtype.removeprefix("torch.") != "int32":
            raise ValueError(f"pack_dtype is {self.pack_dtype!r:.40}; gemmcore reads int32")
        common.integer_recipe(self.bits, self.group_size)
        return self

    def layout(self, name: str, classes: Sequence[str]) -> Layout | None:
        if not (common.is_linear(classes) and self._covers(name)):
            return None
        for pattern, changes in (self.dynamic or {}).items():
            if common.matches(pattern.removeprefix("-:").removeprefix("+:"), name):
                if pattern.startswith("-:") or not isinstance(changes, dict):
                    return None
                return self.of(dict(self) | changes)._layout()
        return self._layout()

    def _covers(self, name: str) -> bool:
        if common.is_head(name):
            return self.lm_head
        if self.modules_in_block_to_quantize is None:
            return True
        return any(
            f".{name}".endswith(f".{each}") for step in self.modules_in_block_to_quantize for each in step
        )

    def _layout(self) -> Layout:
        act_order = self.desc_act and self.group_size != -1
        recipe = common.integer_recipe(
            self.bits, self.group_size, zero_point=not self.sym, act_order=act_order
        )
        return layout(recipe, self.bits, zeros_less_one=self.checkpoint_format.lower() == "gptq")


def layout(recipe: Recipe, bits: int, *, zeros_less_one: bool) -> Layout:
    """GPTQ's tensors. A symmetric layer's zero point is the middle of the range, whatever is stored."""
    per_word, groups = words.WORD_BITS // bits, recipe.scale_dims[1]
    zeros = Stored("unused", (groups, Cut("n", per_word)), words.WORDS, optional=True)
    if recipe.zero_point:
        zeros = Stored("zero", zeros.dims, words.WORDS, partial(_zeros, bits=bits, less_one=zeros_less_one))
    tensors = {
        "qweight": Stored("data", (Cut("k", per_word), Cut("n")), words.WORDS, partial(_codes, bits=bits)),
        "qzeros": zeros,
        "scales": Stored("scale", (groups, Cut("n")), unpack=common.transposed),
        "g_idx": Stored("groups", (Cut("k"),), (torch.int32, torch.int64), optional=not recipe.act_order),
    }
    return Layout(recipe, tensors)


def _codes(packed: torch.Tensor, bits: int) -> torch.Tensor:
    return words.codes_of_words(packed.mT, bits)


def _zeros(packed: torch.Tensor, bits: int, less_one: bool) -> torch.Tensor:
    """Version 1 took one from each field in a single subtraction, so a zero of 0 borrowed from the next."""
    packed = packed + _ONE_IN_EACH_FIELD[bits] if less_one else packed
    return words.zero_points(words.fields(packed, bits), bits).mT
