"""Which quantised layers of a checkpoint make each weight of a transformers model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from gemmcore._base.errors import SpecError
from gemmcore._weights.checkpoints.layers import Layers
from gemmcore._weights.checkpoints.layout import Activations, Loaded
from gemmcore._weights.joining import join, stack
from gemmcore.formats._quantized import Quantized

ROLES = {"gate_proj": "gate", "w1": "gate", "up_proj": "up", "w3": "up", "down_proj": "down", "w2": "down"}
"""What checkpoints call an expert's matrices."""
STACKS = {"gate_up_proj": ("gate", "up"), "up_proj": ("up",), "down_proj": ("down",)}
"""transformers' stacks of experts, and the matrices in each, from the top."""

_EXPERT = re.compile(rf"(?P<owner>.+)\.(?P<index>\d+)\.(?P<name>{'|'.join(ROLES)})")
_STACKING = {"MergeModulelist", "Concatenate", "Transpose"}
"""transformers' operations that leave each expert's rows as they are."""


@dataclass
class Source:
    """The layers that make one weight: one that is stored whole, or each expert's."""

    whole: str | None = None
    experts: dict[tuple[int, str], str] = field(default_factory=dict)
    """By the expert's index, and the matrix's role."""

    @property
    def layers(self) -> list[str]:
        return [self.whole] if self.whole else list(self.experts.values())

    def load(self, checkpoint: Layers, key: str, count: int) -> Loaded:
        """The weight with this key in the model; a stack has `count` experts."""
        if self.whole:
            return checkpoint.load(self.whole)
        roles = STACKS[key.rpartition(".")[2]]
        if odd := self.experts.keys() ^ {(index, role) for index in range(count) for role in roles}:
            index, role = min(odd)
            raise SpecError(
                f"it has {count} experts, but the quantised ones differ in expert {index}'s {role}"
            )
        loaded = [[checkpoint.load(self.experts[index, role]) for role in roles] for index in range(count)]
        every = [each for own in loaded for each in own]
        if any(each.smoothing is not None for each in every):
            raise SpecError("gemmcore does not apply a pre_quant_scale to experts")
        if len(recipes := {each.activations for each in every}) > 1:
            raise SpecError("its experts quantise their activations in different ways")
        static = [each.a_scale.flatten() for each in every if each.a_scale is not None]
        weight: Quantized = stack(join(each.weight for each in own) for own in loaded)
        activations: Activations = recipes.pop()
        return Loaded(weight, torch.cat(static) if static else None, None, activations)


def sources(checkpoint: Layers, model: Any, transforms: Sequence[Any]) -> tuple[dict[str, Source], list[str]]:
    """The source of each quantised weight, by its key in the model; and the layers that the model lacks."""
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    operations = {
        pattern: {type(operation).__name__ for operation in each.operations}
        for each in converters
        for pattern in each.source_patterns
    }
    parameters = dict(model.named_parameters(remove_duplicate=False))

    def renamed(key: str, with_converters: bool = True) -> tuple[str, str | None]:
        used = converters if with_converters else []
        new, pattern = rename_source_key(key, renamings, used, model.base_model_prefix, parameters)
        return (key, None) if new not in parameters and key in parameters else (new, pattern)

    def stack_of(layer: str, expert: re.Match[str]) -> str | None:
        key, pattern = renamed(f"{layer}.weight")
        if pattern is not None:
            return key if key.rpartition(".")[2] in STACKS and operations[pattern] <= _STACKING else None
        names = (name for name, roles in STACKS.items() if ROLES[expert["name"]] in roles)
        keys = (renamed(f"{expert['owner']}.{name}", False)[0] for name in names)  # as in Llama 4
        return next((each for each in keys if each in parameters), None)

    found: dict[str, Source] = {}
    strays = []
    for layer in checkpoint.quantized:
        key, pattern = renamed(f"{layer}.weight")
        if key in parameters and pattern is None:
            found[key] = Source(layer)
        elif (expert := _EXPERT.fullmatch(layer)) and (whole := stack_of(layer, expert)) in parameters:
            assert whole is not None
            found.setdefault(whole, Source()).experts[int(expert["index"]), ROLES[expert["name"]]] = layer
        elif (whole := renamed(layer, False)[0]) in parameters:
            found[whole] = Source(layer)
        elif key in parameters:
            raise SpecError(
                f"transformers makes {key} out of {layer} with {' and '.join(sorted(operations[pattern]))}, "
                "which gemmcore cannot do to a quantised weight"
            )
        else:
            strays.append(layer)
    return found, strays
