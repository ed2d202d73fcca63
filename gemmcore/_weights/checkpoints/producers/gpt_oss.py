"""The MXFP4 of gpt-oss and transformers. Only the experts are quantised, and each stack is stored whole.

*_blocks  uint8 [E, N, K / 32, 16]
*_scales  uint8 [E, N, K / 32]
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from gemmcore._weights.checkpoints.layout import Cut, Layout, Recipe
from gemmcore._weights.checkpoints.producers import common


def _merged(blocks: torch.Tensor) -> torch.Tensor:
    return blocks.flatten(-2).view(torch.uint8)


_RECIPE = Recipe("mxfp4", common.MX_BLOCK)
_TENSORS = common.codes_and_scales(_RECIPE, "blocks", "scales")
_BLOCKS = replace(
    _TENSORS["blocks"], dims=(Cut("n"), Cut("k", common.MX_BLOCK), common.MX_BLOCK // 2), unpack=_merged
)
LAYOUT = Layout(_RECIPE, _TENSORS | {"blocks": _BLOCKS})


class GptOss(common.Reader):
    modules_to_not_convert: list[str] | None = None

    def layout(self, name: str, classes: Sequence[str]) -> Layout | None:
        is_stack = name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        return LAYOUT if is_stack and not common.is_listed(name, self.modules_to_not_convert) else None
