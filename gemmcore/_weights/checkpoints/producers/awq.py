"""AWQ's `gemm` layout, as AutoAWQ and AutoRound write it. Both integer tensors are packed along N.

qweight  int32 [K, N / 8]: column 8c + j is field (0, 4, 1, 5, 2, 6, 3, 7)[j] of word c
qzeros   int32 [G, N / 8]
scales   [G, N]
"""

from collections.abc import Sequence
from typing import Self

import torch
from pydantic import AliasChoices, Field, model_validator

from gemmcore._base.errors import SpecError
from gemmcore._weights.checkpoints import words
from gemmcore._weights.checkpoints.layout import Cut, Layout, Stored
from gemmcore._weights.checkpoints.producers import common

BITS = 4


class Awq(common.Reader):
    bits: int = Field(BITS, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    version: str = Field("gemm", validation_alias=AliasChoices("version", "checkpoint_format", "format"))
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.version.lower() != "gemm" or self.backend == "llm-awq":
            found = self.backend if self.version.lower() == "gemm" else self.version
            raise ValueError(f"gemmcore reads AWQ's layout gemm, not {found!r:.40}")
        layout(self.bits, self.group_size)
        return self

    def layout(self, name: str, classes: Sequence[str]) -> Layout | None:
        if not common.is_linear(classes) or common.is_head(name):
            return None
        return (
            None
            if common.is_listed(name, self.modules_to_not_convert)
            else layout(self.bits, self.group_size)
        )


def layout(bits: int, group_size: int) -> Layout:
    """AWQ's tensors. Its kernels read the zero points even where the config says that it has none."""
    if bits != BITS:
        raise SpecError(f"gemmcore does not read {bits}-bit AWQ, only {BITS}-bit")
    recipe = common.integer_recipe(bits, group_size, zero_point=True)
    rows, groups = Cut("n", words.WORD_BITS // BITS), recipe.scale_dims[1]
    tensors = {
        "qweight": Stored("data", (Cut("k"), rows), words.WORDS, _codes),
        "qzeros": Stored("zero", (groups, rows), words.WORDS, _values),
        "scales": Stored("scale", (groups, Cut("n")), unpack=common.transposed),
    }
    return Layout(recipe, tensors)


def _values(packed: torch.Tensor) -> torch.Tensor:
    return words.interleaved_fields(packed, BITS).mT


def _codes(packed: torch.Tensor) -> torch.Tensor:
    return words.codes(_values(packed), BITS)
