"""Writes quantised weights in compressed-tensors' format, wherever that can say just what they are."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from gemmcore.formats import Quantized, named
from gemmcore.nn._experts import Experts, PreroutedExperts, is_interleaved
from gemmcore.nn._layer import Layer
from gemmcore.nn._options import matrix_of
from gemmcore.nn._transformers.sources import ROLES, STACKS

Scheme = dict[str, Any]

_FLOATS = {"fp8_e4m3": "float-quantized", "mxfp8": "mxfp8-quantized"}
_FLOATS |= {"mxfp4": "mxfp4-pack-quantized", "nvfp4": "nvfp4-pack-quantized"}
_MICROSCALED: dict[str, Scheme] = {
    "mxfp4": {"num_bits": 4, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
    "mxfp8": {"num_bits": 8, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
    "nvfp4": {
        "num_bits": 4,
        "strategy": "tensor_group",
        "group_size": 16,
        "scale_dtype": "torch.float8_e4m3fn",
    },
}
_ACTIVATIONS: dict[str, Scheme] = {
    "row": {"strategy": "token", "dynamic": True},
    "group": {"strategy": "group", "group_size": 128, "dynamic": True},
    "tensor": {"strategy": "tensor", "dynamic": True},
    "static": {"strategy": "tensor", "dynamic": False},
}
_WORD_BYTES = 4


class Weight(NamedTuple):
    """A quantised weight of a model, and the recipe of its layer."""

    key: str
    layer: Layer
    matrix: Quantized
    quantize_a: str | None
    a_scale: Any
    static_scale: torch.Tensor | None
    smoothing: torch.Tensor | None


class _CannotSay(Exception):
    """The format has no words for a layer, or transformers would read them wrongly."""


def written(model: Any, weights: list[Weight]) -> tuple[dict[str, torch.Tensor], dict[str, Any]] | None:
    """The tensors and the `quantization_config`, or None if any weight needs another format."""
    tensors: dict[str, torch.Tensor] = {}
    targets: dict[str, dict[str, None]] = {}
    of_experts = set()
    try:
        for weight in weights:
            for name, matrix in _linear_layers(model, weight):
                group, own = _group(weight, matrix)
                tensors |= {f"{name}.{key}": each.clone().contiguous() for key, each in own.items()}
                targets.setdefault(text := json.dumps(group), {})[_without_expert(name, weight)] = None
                of_experts |= {text} if isinstance(weight.layer, Experts) else set()
    except _CannotSay:
        return None
    if len(of_experts) > 1:  # transformers decodes all experts by one scheme
        return None
    groups = [
        json.loads(text)
        | {"targets": _in_both_spellings(model, list(names)) if len(targets) > 1 else ["Linear"]}
        for text, names in targets.items()
    ]
    formats = {each["format"] for each in groups}
    in_floats = list(_in_floats(model, {each.key for each in weights}))
    if formats != {_FLOATS["fp8_e4m3"]} and any("*" in name for name in in_floats):
        return None  # transformers 5.17 would give the experts in floats random weights
    return tensors, {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": each for index, each in enumerate(groups)},
        "ignore": _in_both_spellings(model, in_floats),
    }


def _linear_layers(model: Any, weight: Weight) -> Iterator[tuple[str, Quantized]]:
    """The format knows only linear layers, so a stack has one for each matrix of each expert."""
    layer, (prefix, _, name) = weight.layer, weight.key.rpartition(".")
    if not isinstance(layer, Experts):
        if layer._transposed:  # a Conv1D
            raise _CannotSay
        yield prefix, weight.matrix
        return
    if is_interleaved(layer.activation) or getattr(layer, "down_proj_bias", None) is not None:
        raise _CannotSay
    if "global_scale" in weight.matrix.parts:  # which transformers drops from experts, without a word
        raise _CannotSay
    names, rows = _matrix_names(model, layer), weight.matrix.shape[1] // len(STACKS[name])
    for index in range(weight.matrix.shape[0]):
        for place, role in enumerate(STACKS[name]):
            yield f"{prefix}.{index}.{names[role]}", weight.matrix[index][place * rows : (place + 1) * rows]


def _matrix_names(model: Any, layer: Experts) -> dict[str, str]:
    """What this family's checkpoints call an expert's matrices, by their roles."""
    if not all(matrix_of(getattr(layer, name)) for name in layer._weight_names):
        raise _CannotSay
    if isinstance(layer, PreroutedExperts):
        return {role: f"{role}_proj" for role in ROLES.values()}
    patterns = (
        each for transform in get_model_conversion_mapping(model) for each in transform.source_patterns
    )
    names = [found[1] for each in patterns if (found := re.search(r"\*\.(\w+)\\?\.weight", each))]
    if layer._transposed or not names or not ROLES.keys() >= set(names):
        raise _CannotSay
    return {ROLES[name]: name for name in names}


def _without_expert(name: str, weight: Weight) -> str:
    return re.sub(r"\.\d+(\.\w+)$", r".*\1", name) if isinstance(weight.layer, Experts) else name


def _in_floats(model: torch.nn.Module, quantized: set[str]) -> Iterator[str]:
    for prefix, module in model.named_modules():
        if isinstance(module, torch.nn.Embedding):
            continue
        for name, parameter in module.named_parameters(prefix, recurse=False):
            if name in quantized:
                continue
            if name.endswith(".weight") and parameter.dim() == 2:
                yield prefix
            elif name.endswith(".down_proj") and parameter.dim() == 3:
                yield f"{prefix}.*.*"


def _in_both_spellings(model: Any, names: list[str]) -> list[str]:
    """transformers matches the model's names, and other loaders the files'. A * stands for one word."""
    in_files = revert_weight_conversion(model, {f"{name}.weight_scale": torch.empty(0) for name in names})
    both = dict.fromkeys([*names, *(key.removesuffix(".weight_scale") for key in in_files)])
    return ["re:" + re.escape(name).replace(r"\*", r"\w+") + "$" if "*" in name else name for name in both]


def _group(weight: Weight, matrix: Quantized) -> tuple[Scheme, dict[str, torch.Tensor]]:
    """A linear layer's entry of `config_groups` but for its targets, and its tensors."""
    if weight.smoothing is not None or "order" in matrix.parts:
        raise _CannotSay
    if matrix.format in ("int4", "int8"):
        stored, scheme, tensors = _integers(matrix, packs=matrix.format == "int4" or not weight.quantize_a)
    else:
        stored, scheme, tensors = _floats(matrix)
    if weight.static_scale is not None:
        is_nvfp4, scale = weight.quantize_a == "nvfp4", weight.static_scale
        tensors |= {"input_global_scale": _divisor(scale)} if is_nvfp4 else {"input_scale": scale.reshape(1)}
    return {"format": stored, "weights": scheme, "input_activations": _activations(weight)}, tensors


def _sharing(matrix: Quantized) -> Scheme:
    part = named(matrix.format).parts(matrix.scaling)[0]
    if part.rows is None:
        return {"strategy": "tensor"}
    if part.rows > 1:
        return {"strategy": "block", "block_structure": [part.rows, part.k]}
    if part.k and matrix.shape[-1] % part.k:
        raise _CannotSay
    return {"strategy": "group", "group_size": part.k} if part.k else {"strategy": "channel"}


def _scales(matrix: Quantized) -> torch.Tensor:
    return (
        matrix.scale.reshape(1) if named(matrix.format).parts(matrix.scaling)[0].is_scalar else matrix.scale
    )


def _floats(matrix: Quantized) -> tuple[str, Scheme, dict[str, torch.Tensor]]:
    if matrix.format not in _FLOATS:
        raise _CannotSay
    scheme = _MICROSCALED.get(matrix.format) or {"num_bits": 8} | _sharing(matrix)
    tensors = {"weight_packed" if scheme["num_bits"] == 4 else "weight": matrix.data}
    tensors["weight_scale"] = _scales(matrix)
    if matrix.format == "nvfp4":
        tensors["weight_global_scale"] = _divisor(matrix.parts["global_scale"])
    return _FLOATS[matrix.format], {"type": "float", "symmetric": True} | scheme, tensors


def _divisor(scale: torch.Tensor) -> torch.Tensor:
    """The reciprocal of a global scale: in fp32 if that gives the scale back, and else in fp64."""
    if len(values := scale.unique()) > 1:
        raise _CannotSay
    exact: torch.Tensor = values.double().reciprocal()
    return exact.float() if torch.equal(exact.float().reciprocal(), values) else exact


def _integers(matrix: Quantized, packs: bool) -> tuple[str, Scheme, dict[str, torch.Tensor]]:
    bits, zero, sharing = named(matrix.format).bits, matrix.parts.get("zero"), _sharing(matrix)
    is_factor = named(matrix.format).parts(matrix.scaling)[0].factor
    # Of int8's scales, just those of whole rows and tensors are read back as factors of the sums.
    if is_factor != (bits == 8 and zero is None and sharing["strategy"] in ("tensor", "channel")):
        raise _CannotSay
    scheme = {"type": "int", "num_bits": bits, "symmetric": zero is None} | sharing
    tensors = {"weight_scale": _scales(matrix)}
    if not packs:
        return "int-quantized", scheme, tensors | {"weight": matrix.data} | _zero_points(zero)

    def unsigned(values: torch.Tensor) -> torch.Tensor:
        return values if bits == 4 else values.view(torch.uint8) ^ 0x80

    tensors |= {"weight_packed": _words(unsigned(matrix.data)), "weight_shape": torch.tensor(matrix.shape)}
    if zero is not None:
        along_n = F.pad(unsigned(zero).T, (0, len(zero) % 2 * (bits == 4)))
        zero = _words(along_n[:, 0::2] | along_n[:, 1::2] << 4 if bits == 4 else along_n).T
    return "pack-quantized", scheme, tensors | _zero_points(zero)


def _zero_points(zero: torch.Tensor | None) -> dict[str, torch.Tensor]:
    return {} if zero is None else {"weight_zero_point": zero}


def _words(data: torch.Tensor) -> torch.Tensor:
    """Rows of bytes as int32, the last of which is filled up with zeros."""
    return F.pad(data, (0, -data.shape[-1] % _WORD_BYTES)).flatten().view(torch.int32).view(len(data), -1)


def _activations(weight: Weight) -> Scheme | None:
    format, kind = weight.quantize_a, weight.a_scale or "row"
    if format is None:
        return None
    if format in _MICROSCALED and kind == ("static" if format == "nvfp4" else "row"):
        dynamic = "local" if format == "nvfp4" else True
        return {"type": "float", "symmetric": True, "dynamic": dynamic} | _MICROSCALED[format]
    if format == "fp8_e4m3" or (format == "int8" and kind != "group"):
        return {
            "type": "int" if format == "int8" else "float",
            "num_bits": 8,
            "symmetric": True,
        } | _ACTIVATIONS[kind]
    raise _CannotSay
