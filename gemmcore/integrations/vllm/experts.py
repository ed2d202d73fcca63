"""vLLM's routed experts on gemmcore. vLLM routes, runs shared experts, and adds up the ranks' results."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.expert_substitution import SubstitutedRoutedExperts
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from gemmcore._base.errors import SpecError
from gemmcore._spec.spec import GemmSpec, MoeSpec
from gemmcore._torch.calls import run
from gemmcore.integrations.vllm.activations import activation_of
from gemmcore.integrations.vllm.held import InPlace
from gemmcore.integrations.vllm.startup import Startup
from gemmcore.nn._layer import placeholder

GATHERING_BACKENDS = ("allgather_reducescatter", "naive")
"""With these vLLM moves the tokens among data-parallel ranks. The others leave that to its own kernels."""


class Experts(FusedMoEMethodBase):  # type: ignore[misc]
    """The call, whatever the weights are."""

    def __init__(self, layer: Any, startup: Startup) -> None:
        """Raises `SpecError` if gemmcore cannot take the layer."""
        super().__init__(moe := layer.moe_config)
        self._name, self._startup, self._invariant = layer.layer_name, startup, startup.batch_invariant
        self._dtype, self.moe_quant_config = layer.params_dtype, self.get_fused_moe_quant_config(layer)
        self._activation = activation_of(
            moe.activation.value, layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
        )
        parallel = moe.moe_parallel_config
        exchange = parallel.all2all_backend
        for is_used, what in (
            (parallel.enable_eplb, "expert load balancing"),
            (
                parallel.use_all2all_kernels and exchange not in GATHERING_BACKENDS,
                f"--all2all-backend {exchange}",
            ),
            (moe.is_lora_enabled, "LoRA on experts"),
            (isinstance(layer, SubstitutedRoutedExperts), "experts that constants stand in for"),
            (layer.expert_map_manager.num_fused_shared_experts, "shared experts among the routed ones"),
            (layer.apply_router_weight_on_input and layer.top_k > 1, "several routing weights on an input"),
        ):
            if is_used:
                raise SpecError(f"gemmcore does not support {what}")
        sizes = [(moe.num_local_experts, *size) for size in self.shapes]
        ids = torch.empty(1, layer.top_k, dtype=torch.int32, device="meta")
        x, gate_up, down = (torch.empty(each, device="meta") for each in ((1, moe.hidden_dim), *sizes))
        _ = MoeSpec(x, gate_up, down, ids, ids.float(), activation=self._activation).problem  # for its limits

    @property
    def shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """Of an expert's two weights on this rank."""
        inner, hidden = self.moe.intermediate_size_per_partition, self.moe.hidden_dim
        return (inner * (2 if self.moe.is_act_and_mul else 1), hidden), (hidden, inner)

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def maybe_roundup_sizes(self, hidden_size: int, intermediate_size: int, *_: Any) -> tuple[int, int]:
        return hidden_size, intermediate_size

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """vLLM is to hand the activations over as they are."""
        return FUSED_MOE_UNQUANTIZED_CONFIG

    def operands(self, layer: Any) -> dict[str, Any]:
        """The keywords of a `MoeSpec` that come from the checkpoint."""
        raise NotImplementedError

    def apply(
        self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **_: Any
    ) -> torch.Tensor:
        if (local := layer.expert_map) is not None:  # another rank's expert becomes -1, as padding is
            within = topk_ids.clamp(0, len(local) - 1)
            topk_ids = torch.where(within == topk_ids, local[within], -1)
        if layer.apply_router_weight_on_input:
            x, topk_weights = (x * topk_weights).to(x.dtype), torch.ones_like(topk_weights)
        return run(self._spec(layer, x, topk_ids, topk_weights))

    def templates(self, layer: Any) -> list[GemmSpec]:
        x = placeholder(self.operands(layer)["down"], self.moe.hidden_dim, self._dtype)
        ids = placeholder(x, layer.top_k, self.topk_indices_dtype)
        return [self._spec(layer, x, ids, ids.float())]

    def _spec(self, layer: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> MoeSpec:
        return MoeSpec(
            x,
            expert_ids=ids,
            expert_weights=weights,
            activation=self._activation,
            batch_invariant=self._invariant,
            **self.operands(layer),
        )


class GemmcoreDenseExperts(Experts):
    """Weights in floats. vLLM makes and loads them."""

    _weights: tuple[InPlace, InPlace] | None = None

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        UnquantizedFusedMoEMethod.create_weights(self, layer, **sizes)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._weights = self._weights or (InPlace(layer.w13_weight), InPlace(layer.w2_weight))
        self._startup.loaded(layer)

    def operands(self, layer: Any) -> dict[str, Any]:
        assert self._weights is not None
        return {
            "gate_up": self._weights[0].of(layer.w13_weight),
            "down": self._weights[1].of(layer.w2_weight),
            "gate_up_bias": getattr(layer, "w13_bias", None),
            "down_bias": getattr(layer, "w2_bias", None),
        }
