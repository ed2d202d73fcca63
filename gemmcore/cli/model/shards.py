"""A model's matrices, fused as servers have them and cut for one tensor-parallel rank."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch

from gemmcore import Bound, Elementwise, Operand, SpecError
from gemmcore._functions.elementwise import SWIGLU
from gemmcore._weights.checkpoints.layout import Activations
from gemmcore.cli.model.config import Config

Role = Literal["q", "kv", "qkv", "heads", "attention output", "up", "gate-up", "down", "head", "whole"]
"""What a matrix does, which says how it is cut. "heads" is any other that is cut along N."""


class Projection(NamedTuple):
    """One matrix of the whole model, or one stack of experts."""

    module: str
    """Its name in transformers."""
    role: Role
    n: int
    k: int
    bias: bool = False
    label: str = ""
    """What to call it, or what to put before its role."""
    experts: int = 0
    top_k: int = 0
    activation: Bound | Elementwise = SWIGLU


class Structure(NamedTuple):
    projections: list[Projection]
    heads: int
    head_size: int


class Stored(NamedTuple):
    """How the checkpoint has a weight."""

    weight: Operand
    activations: Activations


class Layer(NamedTuple):
    """One rank's matrix."""

    name: str
    n: int
    k: int
    bias: bool = False
    shares_k: bool = False
    """Whether the ranks' results are added."""
    widths: int = 0
    """How many times N holds the rank's share of an MLP's width, which is the next matrix's K."""
    experts: int = 0
    """If it is a whole MoE layer, whose first weight is [experts, n, k]."""
    top_k: int = 0
    activation: Bound | Elementwise = SWIGLU
    stored: Stored | None = None


class Model(NamedTuple):
    config: Config
    structure: Structure

    def layers(self, ranks: int, fused: bool) -> list[Layer]:
        """One rank's layers. Ranks divide the heads and the MLP's width; too few KV heads are repeated."""
        siblings: dict[tuple[str, str], list[Projection]] = {}
        for each in self.structure.projections:
            kind = {"q": "qkv", "kv": "qkv", "up": "gate-up"}.get(each.role, each.module)
            siblings.setdefault((each.module.rpartition(".")[0], kind), []).append(each)
        found = (layer for some in siblings.values() for layer in self._together(some, ranks, fused))
        # Each layer's activation is traced anew, and so equals no other.
        return list({each._replace(activation=SWIGLU): each for each in found}.values())

    def _together(self, siblings: list[Projection], ranks: int, fused: bool) -> Iterator[Layer]:
        """Siblings read the same input. They are fused if they are stored alike."""
        layers, (first, *others) = [self._cut(each, ranks) for each in siblings], siblings
        if first.experts:
            yield from _of_experts(layers[0], first)
        elif not others:
            yield layers[0]
        elif fused and len({(each.k, each.bias, each.stored) for each in layers}) == 1:
            name = first.label + ("gate-up" if first.role == "up" else "qkv")
            yield layers[0]._replace(
                name=name, n=sum(each.n for each in layers), widths=sum(each.widths for each in layers)
            )
        else:
            yield from (
                each._replace(name=f"{first.label}gate, up") if each.widths else each for each in layers
            )

    def _cut(self, whole: Projection, ranks: int) -> Layer:
        _, role, n, k, bias, label, *_ = whole
        heads, size = self.structure.heads, self.structure.head_size
        if role in ("q", "qkv", "heads", "attention output"):
            _share("num_attention_heads", heads, ranks)

        def keys(width: int) -> int:
            count = width // size
            return (
                width
                if ranks == 1
                else size
                if count and ranks % count == 0
                else _share("num_key_value_heads", count, ranks) * size
            )

        widths, width_name = {"up": 1, "gate-up": 2}.get(role, 0), f"the {label}MLP's width"
        if role == "kv":
            n = keys(n)
        elif role == "qkv" and ranks > 1:
            n = heads // ranks * size + 2 * keys((n - heads * size) // 2)
        elif role in ("q", "heads", "head"):
            n = math.ceil(n / ranks)
        elif widths:
            n = widths * _share(width_name, n // widths, ranks)
        shares_k = ranks > 1 and role in ("attention output", "down")
        k = _share(width_name if role == "down" else "the attention's width", k, ranks) if shares_k else k
        name = label if role in ("heads", "whole") else label + ("k, v" if role == "kv" else role)
        return Layer(name, n, k, bias, shares_k, widths * (ranks > 1), stored=self._stored(whole))

    def _stored(self, whole: Projection) -> Stored | None:
        """It reads tensors with no values, of the shapes that the files would have."""
        if (description := self.config.quantization) is None or whole.label == "router":
            return None
        stack, _, name = whole.module.rpartition(".")
        one_expert = f"{stack}.0.{name.removeprefix('gate_')}"
        is_stacked = not whole.experts or self.config.sizes.model_type == "gpt_oss"
        if (layout := description.layout(whole.module if is_stacked else one_expert)) is None:
            return None
        tensors = {
            name: torch.empty(each.shape(whole.n, whole.k), dtype=each.dtypes[0], device="meta")
            for name, each in layout.tensors.items()
            if not each.optional or (each.role == "groups" and layout.recipe.act_order)
        }
        weight = layout.read(tensors).weight
        return Stored(Operand(format=weight.format, scale=weight.scaling), layout.recipe.activations)


def _of_experts(one: Layer, stack: Projection) -> Iterator[Layer]:
    """One expert's matrix, and with the first of the two the whole layer."""
    yield one
    if stack.role != "down" and stack.top_k:
        yield one._replace(
            name="experts", experts=stack.experts, top_k=stack.top_k, activation=stack.activation
        )


def _share(name: str, total: int, ranks: int) -> int:
    if total % ranks:
        raise SpecError(f"{name} is {total}, which {ranks} ranks cannot share evenly")
    return total // ranks
