"""The layouts that a layer's tensors show by their names, types and shapes, where there is no config.

Only what has one meaning is read. No recipe for the activations is inferred, so their scales are passed over.
"""

from collections.abc import Mapping

import torch

from gemmcore._base.errors import SpecError
from gemmcore._weights.checkpoints import words
from gemmcore._weights.checkpoints.layout import FLOAT_TYPES, Layout, Loaded, Recipe
from gemmcore._weights.checkpoints.producers import awq, common, compressed_tensors, gpt_oss, modelopt
from gemmcore.formats import Quantized, fp8, named

Tensors = Mapping[str, torch.Tensor]

_OF_ACTIVATIONS = (*common.STATIC_NAMES, "input_global_scale", "input_zero_point", "input_scale_ub")
_OUR_PARTS = {"weight_zero": "zero", "weight_order": "order", "weight_global_scale": "global_scale"}
"""As the state dict of a `gemmcore.nn.Linear` has them."""
_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_FP8 = {each.dtype: each.name for each in (fp8.E4M3, fp8.E4M3_FNUZ)}
_NEEDS_CONFIG = "so it needs the quantization_config of its folder"


def read(tensors: Tensors) -> Loaded:
    """A layer's weight, from all its tensors but the bias."""
    tensors = {name: each for name, each in tensors.items() if name not in _OF_ACTIVATIONS}
    if layout := _producers_layout(tensors):
        return layout.read(tensors)
    smoothing = tensors.pop("pre_quant_scale", None)
    return Loaded(_codes_and_scales(tensors), smoothing=smoothing)


def _producers_layout(tensors: Tensors) -> Layout | None:
    if "qweight" in tensors:
        return _awq(tensors)
    if "blocks" in tensors and tensors["blocks"].dim() > tensors.get("scales", tensors["blocks"]).dim():
        return gpt_oss.LAYOUT
    if "weight_scale_2" in tensors:
        return modelopt.layout(Recipe("nvfp4", common.NVFP4_BLOCK))
    if (packed := tensors.get("weight_packed")) is None:
        return None
    if "weight_global_scale" in tensors:
        return compressed_tensors.layout(Recipe("nvfp4", common.NVFP4_BLOCK), "nvfp4-pack-quantized")
    return _packed_integers(tensors) if packed.dtype in words.WORDS else None


def _awq(tensors: Tensors) -> Layout:
    """AWQ packs along N, and GPTQ along K."""
    codes, scales = tensors["qweight"], tensors.get("scales")
    per_word = words.WORD_BITS // awq.BITS
    if scales is None or not codes.dim() == scales.dim() == 2 or scales.shape[1] != per_word * codes.shape[1]:
        raise SpecError(f"GPTQ's tensors do not show what their zero points mean, {_NEEDS_CONFIG}")
    return awq.layout(awq.BITS, _group_size(len(codes), len(scales)))


def _packed_integers(tensors: Tensors) -> Layout:
    size, scale = tensors.get("weight_shape"), tensors.get("weight_scale")
    if size is None or size.numel() != 2 or scale is None or scale.dim() != 2:
        raise SpecError(
            f"weight_packed has no weight_shape and weight_scale to show its width, {_NEEDS_CONFIG}"
        )
    k = max(1, int(size.flatten()[1]))
    bits = words.WORD_BITS * tensors["weight_packed"].shape[-1] // k
    recipe = common.integer_recipe(
        bits, _group_size(k, scale.shape[1]), zero_point="weight_zero_point" in tensors
    )
    return compressed_tensors.layout(recipe, compressed_tensors.PACKED)


def _group_size(k: int, groups: int) -> int:
    if not groups or k % groups:
        raise SpecError(f"{groups} groups do not divide K = {k}, {_NEEDS_CONFIG}")
    return k // groups if groups > 1 else -1


def _codes_and_scales(tensors: dict[str, torch.Tensor]) -> Quantized:
    """Codes [N, K] and scales that multiply them: Quark's, DeepSeek's, and our layers'."""
    may_be_ours = "weight" in tensors
    data = next(
        (tensors.pop(name) for name in ("weight", "weight_packed", "blocks") if name in tensors), None
    )
    scales = {name: tensors.pop(name) for name in (*common.SCALE_NAMES, "scales") if name in tensors}
    parts = {part: tensors.pop(name) for name, part in _OUR_PARTS.items() if name in tensors}
    if (zeros := tensors.pop("weight_zero_point", None)) is not None and zeros.float().any():
        raise SpecError(f"weight_zero_point is not zero, {_NEEDS_CONFIG}")
    if unknown := tensors.keys() - {"weight_shape"}:
        raise SpecError(f"gemmcore does not read a weight that has {', '.join(sorted(unknown))}")
    if data is None or len(scales) != 1:
        raise SpecError("quantised data needs one tensor of scales, such as weight_scale")
    ((name, scale),) = scales.items()
    if scale.dim() == data.dim() + 2 and scale.shape[-1] == scale.shape[-3] == 1:
        scale = scale[..., 0, :, 0]  # ModelOpt's blocks
    format = _format(data, scale, may_be_ours)
    if format in _FP8.values() or (format == "int8" and not parts and _has_no_groups(data, scale)):
        scale = common.float_scale(scale).float() if scale.dtype in FLOAT_TYPES + _E8M0 else scale
    if name == "weight_scale_inv" and format in _FP8.values() and scale.numel() > 1:
        _check_blocks(data, scale)
    if named(format).bits == 4:
        data = data.view(torch.uint8)
    return Quantized(data, scale, format, **parts)


def _format(data: torch.Tensor, scale: torch.Tensor, may_be_ours: bool) -> str:
    def fits(values_in_a_byte: int) -> bool:
        k = data.shape[-1] * values_in_a_byte if data.dim() else 0
        return scale.dtype in _E8M0 and scale.shape == (*data.shape[:-1], k / common.MX_BLOCK)

    if data.dtype in _FP8:
        return "mxfp8" if fits(1) else _FP8[data.dtype]
    if data.dtype == torch.int8:
        return "mxfp4" if fits(2) else "int8"
    if data.dtype not in (torch.uint8, torch.float4_e2m1fn_x2):
        raise SpecError(f"data is {data.dtype}; with a scale it must be E4M3, int8, or pairs of 4-bit codes")
    if may_be_ours and scale.dtype == torch.float8_e4m3fn:
        return "nvfp4"
    if may_be_ours and scale.dtype in FLOAT_TYPES and data.dtype == torch.uint8:
        return "int4"
    return "mxfp4"


def _has_no_groups(data: torch.Tensor, scale: torch.Tensor) -> bool:
    return scale.shape[:-1] != data.shape[:-1] or scale.shape[-1:] in ((), (1,))


def _check_blocks(data: torch.Tensor, scale: torch.Tensor) -> None:
    (part,) = fp8.E4M3.parts("block")
    if scale.shape != (wanted := part.shape(data.shape)):
        raise SpecError(
            f"scale has shape {list(scale.shape)}; blocks of {part.rows} × {part.k} need {list(wanted)}"
        )
