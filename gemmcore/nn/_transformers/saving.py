"""What transformers' `save_pretrained` asks of a quantiser: the tensors, and the `quantization_config`."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from gemmcore._base.errors import warn_once
from gemmcore._weights.checkpoints.producers import own
from gemmcore.nn import _offload, _sharded
from gemmcore.nn._layer import SMOOTHING, STATIC_SCALE, Layer
from gemmcore.nn._options import matrix_of
from gemmcore.nn._transformers import METHOD, compressed, is_saving
from gemmcore.nn._transformers.compressed import Weight


class Saver(HfQuantizer):  # type: ignore[misc]
    """The `hf_quantizer` of a model with gemmcore's quantised layers. Pickles of such models name it."""

    is_trainable = is_compileable = is_qat_trainable = True

    def __init__(self) -> None:
        super().__init__(QuantizationConfigMixin(METHOD))

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(
        self, model: Any
    ) -> tuple[dict[str, torch.Tensor] | None, dict[str, str]]:
        """It also sets the model's config, which transformers writes next."""
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}  # only the adapters are saved
        token = is_saving.set(True)
        try:
            tensors = model.state_dict()
        finally:
            is_saving.reset(token)
        weights = list(_taken_out(model, tensors))
        if not weights:
            vars(model.config).pop("quantization_config", None)
            return tensors, {}
        if (written := compressed.written(model, weights)) is None:
            written = _in_own_format(weights)
            model._weight_conversions = []  # so that the names in the files are the model's
        model.config.quantization_config = written[1]
        return tensors | written[0], {}


def _taken_out(model: torch.nn.Module, tensors: dict[str, torch.Tensor]) -> Iterator[Weight]:
    """The quantised weights of a state dict, in the host's memory. It keeps the floats."""
    for prefix, layer in model.named_modules(remove_duplicate=False):
        if not isinstance(layer, Layer):
            continue
        static, smoothing = (tensors.pop(f"{prefix}.{name}", None) for name in (STATIC_SCALE, SMOOTHING))
        for index, name in enumerate(layer._weight_names):
            key, values = f"{prefix}.{name}", _offload.values_of(layer, name)
            if not matrix_of(values):
                if _offload.hook_of(layer) and layer._transposed:
                    tensors[key] = values.mT
                if layer.quantize_a:
                    warn_once(
                        "saving", f"no checkpoint can say that {prefix} has quantize_a and float weights"
                    )
                continue
            del tensors[key]
            scale = None if static is None else static.flatten()[index % static.numel()].cpu()
            a_scale = "static" if scale is not None else layer.a_scale
            matrix = _sharded.gathered(values).to("cpu")
            yield Weight(key, layer, matrix, layer.quantize_a, a_scale, scale, smoothing)


def _in_own_format(weights: list[Weight]) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    tensors: dict[str, torch.Tensor] = {}
    layers: dict[own.Scheme, list[str]] = {}
    for weight in weights:
        name = weight.key.removesuffix(".weight")
        tensors |= own.written(name, weight.matrix, weight.static_scale, weight.smoothing)
        scheme = own.Scheme(
            format=weight.matrix.format,
            scaling=weight.matrix.scaling,
            quantize_a=weight.quantize_a,
            a_scale=weight.a_scale,
        )
        layers.setdefault(scheme, []).append(name)
    return tensors, own.config_of(layers)
