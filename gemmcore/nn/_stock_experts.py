"""Recognises transformers' modules of experts, by the attributes of its experts interface."""

from typing import Any

import torch

from gemmcore._base.errors import summarise
from gemmcore._functions.elementwise import Bound, Elementwise, elementwise, gated
from gemmcore._problem.rules import MAX_GROUPS, MAX_TOP_K
from gemmcore.nn._experts import GATED_NAMES, UNGATED_NAMES, Experts, PreroutedExperts
from gemmcore.nn._site import Site

_INTERFACE = {"has_gate", "has_bias", "is_transposed", "config"}
_TOP_K_NAMES = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")


def experts_site(module: Any) -> Site | str | None:
    """The site of a module of experts, or why it is none; None for other modules."""
    if isinstance(module, Experts):
        return Site(module, type(module), module._weight_names, attributes={"activation": module.activation})
    is_llama_4 = type(module).__name__ == "Llama4TextExperts"
    if not (is_llama_4 or vars(module).keys() >= _INTERFACE):
        return None
    names = GATED_NAMES if is_llama_4 or module.has_gate else UNGATED_NAMES
    known = {*names, *(f"{name}_bias" for name in names)}
    tensors = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    if getattr(module, "has_post_expert_norm", False):
        return "it normalises each expert's result"
    if not set(names) <= tensors <= known or any(getattr(module, name).dim() != 3 for name in names):
        return f"its tensors are not just {' and '.join(names)}, with their biases"
    top_k = 1 if is_llama_4 else _top_k(module.config)
    if len(module.down_proj) > MAX_GROUPS or (top_k or 1) > MAX_TOP_K:
        return f"gemmcore.moe takes up to {MAX_GROUPS} experts, and {MAX_TOP_K} for a token"
    try:
        activation = _activation(module, is_llama_4)
    except Exception as error:
        return f"its activation cannot be fused: {summarise(error)}"
    attributes = {"activation": activation, "top_k": top_k, "_weight_names": names}
    kind = PreroutedExperts if is_llama_4 else Experts
    return Site(module, kind, names, is_llama_4 or module.is_transposed, attributes)


def _top_k(config: object) -> int | None:
    return next((each for name in _TOP_K_NAMES if type(each := getattr(config, name, None)) is int), None)


def _activation(module: Any, is_llama_4: bool) -> Bound | Elementwise:
    if is_llama_4:
        return gated(lambda gate, up: module.act_fn(gate) * up)
    if not module.has_gate:
        return elementwise(lambda up: module.act_fn(up))
    probe = _GateAndUp(torch.zeros(1), torch.zeros(1))
    module._apply_gate(probe)
    return gated(lambda gate, up: module._apply_gate(_GateAndUp(gate, up)), interleaved=probe.is_interleaved)


class _GateAndUp:
    """Stands for the first GEMM's result in a model's own `_apply_gate`, and notes how that splits it."""

    def __init__(self, gate: Any, up: Any) -> None:
        self.gate, self.up, self.is_interleaved = gate, up, False

    def chunk(self, chunks: int, dim: int) -> tuple[Any, Any]:
        if (chunks, dim) != (2, -1):
            raise ValueError(f"it makes {chunks} chunks along dimension {dim}")
        return self.gate, self.up

    def __getitem__(self, index: Any) -> Any:
        for start, half in ((None, self.gate), (0, self.gate), (1, self.up)):
            if index == (..., slice(start, None, 2)):
                self.is_interleaved = True
                return half
        raise ValueError(f"it takes {index} of gate and up")
