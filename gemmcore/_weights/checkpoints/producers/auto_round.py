"""AutoRound's own config, for integers in GPTQ's or AWQ's tensors. Each layer may have its own settings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from gemmcore._weights.checkpoints.layout import Layout
from gemmcore._weights.checkpoints.producers import awq, common, gptq

FLOAT_BITS = 16


class AutoRound(common.Reader):
    packing_format: Literal["auto_round:auto_gptq", "auto_round:auto_awq"] = "auto_round:auto_gptq"
    bits: int
    group_size: int = 128
    sym: bool = True
    data_type: Literal["int"] = "int"
    act_bits: int | None = None
    block_name_to_quantize: str | list[str] | None = None
    extra_config: dict[str, dict[str, Any]] | None = None
    """Other settings, by a module's name, some words of it, or a pattern."""

    def layout(self, name: str, classes: Sequence[str]) -> Layout | None:
        if not common.is_linear(classes):
            return None
        extra = self.extra_config or {}
        changes = extra.get(name) or next(
            (extra[each] for each in extra if common.is_listed(name, [each])), None
        )
        if changes is None:
            return self._layout() if self._covers(name) else None
        return None if changes.get("bits") in (FLOAT_BITS, 32) else self.of(dict(self) | changes)._layout()

    def _covers(self, name: str) -> bool:
        blocks = self.block_name_to_quantize
        blocks = blocks.split(",") if isinstance(blocks, str) else blocks
        return name.startswith(tuple(each.strip() for each in blocks)) if blocks else not common.is_head(name)

    def _layout(self) -> Layout:
        if self.packing_format.endswith("awq"):
            found = awq.layout(self.bits, self.group_size)
        else:
            recipe = common.integer_recipe(self.bits, self.group_size, zero_point=not self.sym)
            found = gptq.layout(recipe, self.bits, zeros_less_one=True)
        if (self.act_bits or FLOAT_BITS) >= FLOAT_BITS:
            return found
        unmet = common.unmet(f"activations to AutoRound's {self.act_bits} bits")
        return replace(found, recipe=replace(found.recipe, activations=unmet))
