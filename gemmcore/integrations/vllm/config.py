"""Chooses each layer's method: gemmcore's where it can take the layer, and otherwise vLLM's own."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.models.utils import WeightsMapper
from vllm.transformers_utils.config import get_safetensors_params_metadata

from gemmcore._base.errors import SpecError, summarise
from gemmcore._weights.checkpoints.description import config_in
from gemmcore._weights.checkpoints.layout import FLOAT_TYPES
from gemmcore._weights.checkpoints.producers import own
from gemmcore.integrations.vllm import quantized_experts
from gemmcore.integrations.vllm.arrivals import add_receivers
from gemmcore.integrations.vllm.experts import GemmcoreDenseExperts
from gemmcore.integrations.vllm.linear import GemmcoreDenseLinear, GemmcoreLinear, shard_ids_of
from gemmcore.integrations.vllm.options import NAME
from gemmcore.integrations.vllm.sources import Sources, Unreadable
from gemmcore.integrations.vllm.startup import Startup, logger

USUAL_FUSIONS = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
"""For models that do not list theirs."""
DECODED_BY_VLLM = (".indexer.wk", ".indexer.weights_proj")
"""vLLM decodes these into a dense layer, and for that it needs its own method's parameters."""


class GemmcoreConfig(QuantizationConfig):  # type: ignore[misc]
    """What `--quantization gemmcore` makes of a checkpoint's `quantization_config`, or of none."""

    def __init__(self, checkpoint: dict[str, Any] | None = None) -> None:
        super().__init__()
        self._checkpoint = checkpoint
        self._sources = Sources(checkpoint, {})
        self._mappers: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        """Each worker starts up by itself."""
        return {name: each for name, each in vars(self).items() if name != "_startup"}

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(FLOAT_TYPES)

    @classmethod
    def get_min_capability(cls) -> int:
        """The torch backend runs anywhere."""
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "GemmcoreConfig":
        return cls(config)

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        """Reads the files' headers: configs do not list all that is in floats, nor a layer's tensors."""
        if self._checkpoint is None and (found := config_in(Path(model_name))) is not None:
            self._checkpoint = dict(found)
        if self._checkpoint is not None:
            headers = get_safetensors_params_metadata(model_name, revision=revision)
            self._sources = Sources(self._checkpoint, headers)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self._mappers.append(hf_to_vllm_mapper)
        self._sources.rename(hf_to_vllm_mapper.map_name)

    def get_checkpoint_weight_mapper(self) -> Any:
        """vLLM would drop `g_idx`, which act-order needs."""
        return WeightsMapper()

    def get_cache_scale_mapper(self) -> Any:
        config: Any = self._stock if self._has_cache_scales else super()
        return config.get_cache_scale_mapper()

    def get_kv_cache_dtype(self, prefix: str) -> Any:
        return self._stock.get_kv_cache_dtype(prefix) if self._has_cache_scales else None

    @property
    def kv_cache_scheme(self) -> Any:
        """Attention asks for compressed-tensors' by this name."""
        return getattr(self._stock, "kv_cache_scheme", None) if self._has_cache_scales else None

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, LinearBase | RoutedExperts | VocabParallelEmbedding):
            return self._stock.get_quant_method(layer, prefix) if self._has_cache_scales else None
        startup = self._startup
        try:
            if isinstance(layer, VocabParallelEmbedding):
                return self._check_embedding(layer, prefix)
            method = self._linear(layer, prefix) if isinstance(layer, LinearBase) else self._experts(layer)
        except Unreadable as error:
            raise SpecError(str(error)) from None
        except SpecError as error:
            return self._vllms_own(layer, prefix, str(error))
        startup.take(layer, method)
        return method

    @functools.cached_property
    def _startup(self) -> Startup:
        startup = Startup(get_current_vllm_config())
        if startup.options.format is not None and self._checkpoint is not None:
            raise SpecError("gemmcore's option format is for float checkpoints, and this one is quantised")
        return startup

    def _check_embedding(self, layer: Any, prefix: str) -> None:
        """Embeddings and the head stay with vLLM, which needs its own method only if they are quantised."""
        kind = "Linear" if isinstance(layer, ParallelLMHead) else "Embedding"
        if not self._sources.is_absent(prefix) and self._sources.source(prefix, kind).layout:
            raise SpecError("gemmcore does not take a quantised embedding or head")

    def _linear(self, layer: Any, prefix: str) -> Any:
        parent, dot, last = prefix.rpartition(".")
        unknown = [last] * len(shard_ids_of(layer))
        shards = self.packed_modules_mapping.get(last) or USUAL_FUSIONS.get(last) or unknown
        names = [prefix] if self._sources.listed(prefix) else [parent + dot + each for each in shards]
        sources = [self._sources.source(name) for name in names]
        if any(each.layout for each in sources):
            if prefix.endswith(DECODED_BY_VLLM):
                raise SpecError("vLLM decodes it into a dense layer")
            return GemmcoreLinear(layer, sources, self._startup)
        if self._startup.options.quantizes(prefix):
            with self._or_floats(prefix):
                return GemmcoreLinear(layer, sources, self._startup)
        return GemmcoreDenseLinear(self._startup)

    def _experts(self, layer: Any) -> Any:
        startup, name = self._startup, layer.layer_name
        is_gpt_oss = get_current_vllm_config().model_config.hf_config.model_type == "gpt_oss"
        if is_gpt_oss and self._sources.method == "mxfp4":
            return quantized_experts.GemmcoreGptOssExperts(layer, startup, is_mxfp4=True)
        stacks = self._sources.listed(name)
        if stacks and any(each.dtype not in FLOAT_TYPES for each in stacks.values()):
            raise SpecError("it takes quantised stacks of experts only in gpt-oss's MXFP4")
        sources = quantized_experts.sources_of(layer, Sources(None, {}) if stacks else self._sources)
        if any(each.layout for each in sources.values()):
            if is_gpt_oss:
                raise SpecError("gemmcore reads gpt-oss's experts in floats and in its own MXFP4")
            return quantized_experts.GemmcoreExperts(layer, startup, sources)
        dense = GemmcoreDenseExperts(layer, startup)
        if startup.options.quantizes(name):
            with self._or_floats(name):
                if is_gpt_oss:
                    return quantized_experts.GemmcoreGptOssExperts(layer, startup, is_mxfp4=False)
                return quantized_experts.GemmcoreExperts(layer, startup, sources)
        return dense

    @staticmethod
    @contextlib.contextmanager
    def _or_floats(name: str) -> Iterator[None]:
        try:
            yield
        except SpecError as error:
            logger.warning("gemmcore leaves %s in floats: %s", name, error)

    def _vllms_own(self, layer: Any, prefix: str, reason: str) -> Any:
        is_experts = isinstance(layer, RoutedExperts)
        try:
            method = None
            if self._checkpoint is not None:
                layer.quant_config = self._stock  # vLLM's layers ask it about their methods' weights
                method = self._stock.get_quant_method(layer, prefix)
            if method is None and is_experts:
                method = UnquantizedFusedMoEMethod(layer.moe_config)
        except Exception as error:
            raise SpecError(
                f"neither gemmcore nor vLLM can run {prefix}. gemmcore: {reason}. vLLM: {summarise(error)}"
            ) from error
        if self._sources.method in ("gptq", "auto-round"):  # vLLM's methods expect g_idx to be dropped
            names = ("w13_g_idx", "w2_g_idx") if is_experts else ("g_idx",)
            add_receivers(layer, dict.fromkeys(names, 0), torch.float32, _discard)
        self._startup.pass_on(prefix, method, reason)
        return method

    @functools.cached_property
    def _has_cache_scales(self) -> bool:
        return self._sources.may_have_cache_scales

    @functools.cached_property
    def _stock(self) -> Any:
        """The config that vLLM would have made without the plugin."""
        if self._sources.method == own.METHOD:
            raise SpecError("it cannot read gemmcore's own layout")
        current = get_current_vllm_config()
        model = copy.copy(current.model_config)
        model.quantization = None
        model._verify_quantization()
        stock = VllmConfig.get_quantization_config(model, current.load_config)
        stock.packed_modules_mapping = self.packed_modules_mapping
        for mapper in self._mappers:
            stock.apply_vllm_mapper(mapper)
        return stock


def _discard(layer: Any, param: Any, *_: Any, **__: Any) -> bool:
    return True
