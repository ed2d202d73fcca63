"""The quantiser through which transformers' loader fills a model with quantised weights.

The model keeps its own modules while it loads, so transformers' plans and device maps apply to it as ever.
Each quantised weight takes the place of a float parameter as its turn comes, and the modules become
gemmcore's layers at the end.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from gemmcore._base.errors import SpecError, warn_once
from gemmcore._weights.checkpoints.description import CACHE_SCALES, describe
from gemmcore._weights.checkpoints.files import checkpoint_of
from gemmcore._weights.checkpoints.layers import Layers
from gemmcore._weights.checkpoints.layout import Loaded
from gemmcore._weights.quantize import dequantize
from gemmcore.nn import _offload, _sharded
from gemmcore.nn._convert import Filter, install, planned, tied_by_name
from gemmcore.nn._coverage import report
from gemmcore.nn._experts import is_interleaved
from gemmcore.nn._layer import SMOOTHING
from gemmcore.nn._options import Options, as_parameter, matrix_of
from gemmcore.nn._site import Site
from gemmcore.nn._transformers import METHOD, teach_to_save
from gemmcore.nn._transformers.sources import Source, sources


@dataclass
class Request:
    """What `from_pretrained` was asked for."""

    options: Options
    follows_checkpoint: bool
    """Whether the activations' recipe is the checkpoint's, and not that of `options`."""
    filter: Filter | None
    stored: Mapping[str, Any] | None
    """The checkpoint's `quantization_config`."""

    def __deepcopy__(self, memo: object) -> "Request":
        return self


@register_quantization_config(METHOD)
class Config(QuantizationConfigMixin):  # type: ignore[misc]
    """Takes a request through transformers' loader. It has none if it was read from a `config.json`."""

    def __init__(self, request: Request | None = None, **_: object) -> None:
        self.quant_method, self.request = METHOD, request

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    """It never says that the checkpoint is quantised, so transformers reads one tensor at a time."""

    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return False  # the loaded model gets a `Saver`

    def validate_environment(self, *_: object, device_map: Any = None, **others: object) -> None:
        if self.quantization_config.request is None:
            raise SpecError("this checkpoint is in gemmcore's format; use gemmcore.nn.from_pretrained")
        self.request: Request = self.quantization_config.request
        self.device_map = device_map  # the last call has the final one

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any, **_: object) -> None:
        self.model, self.checkpoint = model, _opened(checkpoint_files, self.request.stored)
        if self.checkpoint and self.checkpoint.quantized and self.request.options.format:
            raise SpecError("the checkpoint is quantised already; leave out format")
        self.tied = tied_by_name(model)
        self.plan, self.reasons = planned(model, self.request.options, self.request.filter)
        self.sites = {
            f"{prefix}.{name}": site
            for site in self.plan
            for prefix in site.names
            for name in site.weight_names
        }
        self.sources: dict[str, Source] = {}
        self.strays: list[str] = []
        self.loaded: dict[Site, dict[str, Loaded]] = {}

    def update_weight_conversions(self, transforms: list[Any], *_: object) -> list[Any]:
        """Takes the tensors of quantised layers out of transformers' hands."""
        if (checkpoint := self.checkpoint) is None or not checkpoint.quantized:
            return transforms
        self.sources, self.strays = sources(checkpoint, self.model, transforms)
        targets = {
            stored: key
            for key, source in self.sources.items()
            for layer in source.layers
            for stored in (*checkpoint.keys_of(layer).values(), *self._spare_biases(key, layer))
        }
        if scales := [key for key in checkpoint.keys if key.rpartition(".")[2] in CACHE_SCALES]:
            _differs(f"gemmcore does not quantise the KV cache, so {scales[0]} and its like are not used")
            ignored = self.model._keys_to_ignore_on_load_unexpected or ()
            self.model._keys_to_ignore_on_load_unexpected = {*ignored, rf"\.({'|'.join(CACHE_SCALES)})$"}
        return [_Marking(targets), _Loading(self, list(targets.values())), *transforms]

    def _spare_biases(self, key: str, layer: str) -> list[str]:
        """Some producers store a bias of zeros for a layer that has none."""
        assert self.checkpoint is not None
        module = self.model.get_submodule(key.rpartition(".")[0])
        if (bias := f"{layer}.bias") not in self.checkpoint.keys or getattr(module, "bias", None) is not None:
            return []
        if self.checkpoint.tensor(bias).any():
            raise SpecError(f"the checkpoint has {bias}, for which the model has no place")
        return [bias]

    def param_needs_quantization(self, model: Any, param_name: str, **_: object) -> bool:
        return param_name in self.sites and self.plan[self.sites[param_name]].format is not None

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        """By which transformers shares out the devices, and reserves their memory."""
        if self.checkpoint and param_name in self.sources and self._stays_quantized(param_name):
            keys = (
                key
                for each in self.sources[param_name].layers
                for key in self.checkpoint.keys_of(each).values()
            )
            return sum(self.checkpoint.checkpoint.meta(key).nbytes for key in keys) / param.numel()
        if self.param_needs_quantization(model, param_name):
            site = self.sites[param_name]
            n, k = site.sizes(param_name.rpartition(".")[2])
            return self.plan[site].nbytes(n, k, param.dtype) / (n * k)
        return param.element_size()

    def get_quantize_ops(self) -> Any:
        return _Quantizing(self)

    def _stays_quantized(self, key: str) -> bool:
        return key in self.sites and key not in self.tied

    def _put(self, key: str, weight: torch.nn.Parameter, missing: set[str]) -> None:
        module = self.sites[key].module
        weight._is_hf_initialized = module._is_hf_initialized = True  # type: ignore[attr-defined, assignment]
        module._parameters[key.rpartition(".")[2]] = weight
        missing.discard(key)

    def _device(self, key: str) -> torch.device:
        if (device := get_device(self.device_map, key)) == "disk":
            raise SpecError("a quantised weight cannot be offloaded to disk; allow more in max_memory")
        return torch.device(device)

    def quantize(self, key: str, values: torch.Tensor, missing: set[str]) -> None:
        """Quantise a float weight of the checkpoint, or this rank's shard of it."""
        site, name = self.sites[key], key.rpartition(".")[2]
        like = site.weight(name)
        if values.shape != _sharded.local(like).shape:
            raise SpecError(f"the checkpoint has {list(values.shape)} for {key}, which is {list(like.shape)}")
        values = _sharded.placed_like(values.to(self._device(key), like.dtype), like)
        self._put(key, self.plan[site].quantized(values, site.transposed), missing)

    def load(self, key: str, missing: set[str]) -> dict[str, torch.Tensor]:
        """Read a quantised weight. It is returned in floats if its module stays as it is."""
        assert self.checkpoint is not None
        like, (prefix, _, name) = self.model.get_parameter(key), key.rpartition(".")
        site, device = self.sites.get(key), self._device(key)
        transposed = site.transposed if site else _is_transposed(self.model.get_submodule(prefix))
        loaded = self.sources[key].load(self.checkpoint, key, len(like))
        matrix = loaded.weight.to(device)
        if matrix.shape != (wanted := (*like.shape[:-2], *like.shape[-2:][:: -1 if transposed else 1])):
            raise SpecError(
                f"the checkpoint's weight is {list(matrix.shape)}, but the model's is {list(wanted)}"
            )
        if self.sources[key].experts and site and is_interleaved(site.attributes["activation"]):
            raise SpecError("the model interleaves gate and up, which the checkpoint keeps apart")
        if site and self._stays_quantized(key):
            if loaded.smoothing is not None and (like.dim() > 2 or _sharded.shares_k(like)):
                raise SpecError("gemmcore applies a pre_quant_scale only to a linear layer that has all of K")
            self.loaded.setdefault(site, {})[name] = loaded._replace(weight=None)  # type: ignore[arg-type]
            self._put(key, as_parameter(matrix, like, transposed), missing)
            return {}
        _differs(f"{re.sub(r'[0-9]+', '*', key)} is decoded to floats, and its activations are not quantised")
        values = dequantize(matrix) * (
            1 if loaded.smoothing is None else loaded.smoothing.to(device).unsqueeze(-2)
        )
        values = (values.mT if transposed else values).to(like.dtype).contiguous()
        return {key: _sharded.local(_sharded.sharded_like(values, like))}

    def finish(self, missing: set[str]) -> None:
        """Once transformers has loaded the model, put gemmcore's layers into it."""
        model = self.model
        self._check_whole(missing)
        weights: dict[int, torch.nn.Parameter] = {}
        quantizes_activations = False
        for site, options in self.plan.items():
            if loaded := [
                self.loaded[site][name] for name in site.weight_names if name in self.loaded.get(site, ())
            ]:
                options = self._options_for(site, loaded) if self.request.follows_checkpoint else options
                if loaded[0].smoothing is not None:
                    device = _offload.device_of(site.module, "weight")
                    site.module.register_buffer(SMOOTHING, loaded[0].smoothing.to(device))
            install(model, site, options, weights)
            quantizes_activations |= options.quantize_a is not None
        if quantizes_activations:  # which has no gradient, so a call outside no_grad would fail
            model.requires_grad_(False)
        del model.hf_quantizer, model.quantization_method, model.config.quantization_config
        model.is_quantized = False
        teach_to_save(model)
        if hasattr(model, "hf_quantizer"):
            model.is_quantized, model.quantization_method = True, METHOD
        report(model, self.reasons)

    def _check_whole(self, missing: set[str]) -> None:
        for key in sorted(missing):
            if self.strays:
                raise SpecError(
                    f"the checkpoint lacks {key}, and the model has no place for its {self.strays[0]}"
                )
            prefix = key.rpartition(".")[0]
            if any(prefix in site.names for site in self.sites.values() if _is_filled(site)):
                raise SpecError(f"the checkpoint lacks {key}")

    def _options_for(self, site: Site, loaded: list[Loaded]) -> Options:
        """The checkpoint's recipe for a layer's activations."""
        recipe, options = loaded[0].activations, self.request.options
        if len(loaded) < len(site.weight_names) or any(each.activations != recipe for each in loaded):
            if any(each.activations.quantize_a for each in loaded):
                _differs(
                    "the two GEMMs of an expert have different recipes, so neither quantises its activations"
                )
            return options
        if recipe.unmet:
            _differs(recipe.unmet)
        a_scale: Any = recipe.a_scale
        if a_scale == "static":
            scales = [each.a_scale.unique() for each in loaded if each.a_scale is not None]
            a_scale = torch.cat(scales).squeeze()
            if any(len(each) > 1 for each in scales):
                _differs("experts have static scales of their own, so their activations are scaled per token")
                a_scale = None
        return replace(options, quantize_a=recipe.quantize_a, a_scale=a_scale)


def _is_filled(site: Site) -> bool:
    return any(matrix_of(site.weight(name)) for name in site.weight_names)


def _is_transposed(module: torch.nn.Module) -> bool:
    return getattr(module, "is_transposed", type(module).__name__ in ("Conv1D", "Llama4TextExperts"))


def _differs(how: str) -> None:
    warn_once(how, f"the model does not run quite as its checkpoint says: {how}")


def _opened(files: list[str] | None, stored: Mapping[str, Any] | None) -> Layers | None:
    if not (files and str(files[0]).endswith(".safetensors")):
        if stored is not None:
            raise SpecError("gemmcore reads quantised checkpoints only from safetensors files")
        return None
    checkpoint = Layers(files[0])
    checkpoint.checkpoint = checkpoint_of(*map(Path, files))  # a folder may hold other variants too
    checkpoint.description = None if stored is None else describe(stored, checkpoint.keys)
    return checkpoint


class _Marking(WeightRenaming):  # type: ignore[misc]
    """Renames each tensor that gemmcore reads to its number, which none of the model's own patterns match."""

    def __init__(self, keys: Mapping[str, str]) -> None:
        super().__init__(METHOD, METHOD)
        self.marks = {key: f"<{index}>" for index, key in enumerate(keys)}

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        return self.marks.get(source_key, source_key), None


class _Loading(WeightConverter):  # type: ignore[misc]
    """Sends each marked tensor to its weight. When the loader comes to that, the quantiser reads it."""

    def __init__(self, quantizer: Quantizer, targets: list[str]) -> None:
        super().__init__(METHOD, METHOD, [_Quantizing(quantizer)])
        self.quantizer, self.targets = quantizer, targets

    def __deepcopy__(self, memo: object) -> "_Loading":
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        mark = re.search(r"<(\d+)>", source_key)
        return (self.targets[int(mark[1])], METHOD) if mark else (source_key, None)

    def add_tensor(self, *_: object) -> None:
        """transformers would cast it to the model's type."""

    def convert(self, layer_name: str, loading_info: Any, **_: object) -> dict[str, torch.Tensor]:
        try:
            return self.quantizer.load(layer_name, loading_info.missing_keys)
        except SpecError as error:
            raise SpecError(f"cannot load {layer_name}: {error}") from None


class _Quantizing(ConversionOps):  # type: ignore[misc]
    """Quantises the float weights that the model's own conversions have made."""

    def __init__(self, quantizer: Quantizer) -> None:
        self.quantizer = quantizer

    def convert(
        self, input_dict: dict[str, Any], model: Any, missing_keys: Any, **_: object
    ) -> dict[str, Any]:
        for key in [key for key in input_dict if self.quantizer.param_needs_quantization(model, key)]:
            values = input_dict.pop(key)
            self.quantizer.quantize(key, values[0] if isinstance(values, list) else values, missing_keys)
        return input_dict
