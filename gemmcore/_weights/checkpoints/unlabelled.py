"""Other tools' layouts of a weight, each with its reader. The tensors' types tell the format."""

import difflib
from collections.abc import Callable

import torch

from gemmcore._base.errors import SpecError
from gemmcore._weights.checkpoints.files import Checkpoint
from gemmcore.formats import FLOATS, PLAIN, Matrix, Quantized, fp8, int8, mxfp4

Reader = Callable[[torch.Tensor, torch.Tensor], Quantized]
"""Makes a weight of its codes and its scales."""

# These producers' convention. Only here do bytes stand for MXFP4.
_FORMATS = {
    dtype: each
    for each in (mxfp4.MXFP4, fp8.E4M3, fp8.E4M3_FNUZ, int8.INT8)
    for dtype in (each.dtype, each.dtype_alias)
    if dtype
}
# With one of these after its key, a weight does not mean stored value × scale.
_UNREAD = ("_zero_point", "_scale_2", "_global_scale", "_g_idx")


def _codes_and_scales(data: torch.Tensor, scale: torch.Tensor) -> Quantized:
    """Quark's and compressed-tensors' layout, which is ours, save that fp32 scales may come in 16 bits."""
    if (own := _FORMATS.get(data.dtype)) is None:
        raise SpecError(f"data is {data.dtype}; with a scale it must be {' or '.join(map(str, _FORMATS))}")
    widens = own.parts(own.scaling_for(None))[0].factor and PLAIN.get(scale.dtype) in FLOATS
    return Quantized(data, scale.float() if widens else scale, own.name)


def _deepseek(data: torch.Tensor, scale: torch.Tensor) -> Quantized:
    """Block FP8. In spite of its name, `scale_inv` multiplies."""
    (part,) = fp8.E4M3.parts("block")
    if scale.shape != (wanted := part.shape(data.shape)):
        raise SpecError(
            f"scale has shape {list(scale.shape)}; blocks of {part.rows} × {part.k} need {list(wanted)}"
        )
    return _codes_and_scales(data, scale)


def _gpt_oss(data: torch.Tensor, scale: torch.Tensor) -> Quantized:
    """MXFP4 in which each block's bytes have a dimension of their own: [..., N, K / 32, 16]."""
    (block_bytes,) = mxfp4.MXFP4.data_shape([mxfp4.MXFP4.k_multiple])
    in_blocks = data.dim() == scale.dim() + 1 > 1 and data.shape[-1] == block_bytes
    return _codes_and_scales(data.flatten(-2) if in_blocks else data, scale)


# What follows a layer's name in the key of the codes; and then in that of the scales, with the reader.
_LAYOUTS: dict[str, dict[str, Reader]] = {
    ".weight_packed": {".weight_scale": _codes_and_scales},
    ".weight": {".weight_scale": _codes_and_scales, ".weight_scale_inv": _deepseek},
    "_blocks": {"_scales": _gpt_oss},
    ".blocks": {".scales": _gpt_oss},  # its original release
    "": {"_scale": _codes_and_scales, "_scale_inv": _deepseek},  # a tensor with a name of its own
}


def find(checkpoint: Checkpoint, name: str) -> str:
    """The key of a weight's data, from that key or the name of its layer."""
    if name in checkpoint.homes:
        return name
    given = f".{name}".rstrip(".")  # with a leading dot, a bare "weight" belongs to the layer ""
    stems = [given, *(given.removesuffix(suffix) for suffix in _LAYOUTS)]
    for suffix in sorted(_LAYOUTS, key=len, reverse=True):
        for stem in stems:
            if (key := (stem + suffix)[1:]) in checkpoint.homes:
                return key
    near = ", ".join(difflib.get_close_matches(name, list(checkpoint.homes), cutoff=0))
    raise SpecError(f"{checkpoint.source} has no weight {name!r}; the nearest names are {near or 'none'}")


def read(checkpoint: Checkpoint, key: str) -> Matrix:
    """The weight whose data has this key, by the layout that the keys beside it show."""
    for ending in _UNREAD:
        if (other := key.removesuffix("_packed") + ending) in checkpoint.homes:
            raise SpecError(
                f"{checkpoint.source} has {other}, so {key} is in a format that gemmcore does not read"
            )
    suffix = max((each for each in _LAYOUTS if f".{key}".endswith(each)), key=len)
    layouts = {
        (f".{key}".removesuffix(suffix) + each)[1:]: reader for each, reader in _LAYOUTS[suffix].items()
    }
    scales = [each for each in layouts if each in checkpoint.homes]
    data = checkpoint.read(key)
    if not scales and data.dtype in PLAIN and not key.endswith("_packed"):
        return data
    with checkpoint.blaming(key, *scales):
        if len(scales) != 1:
            raise SpecError(f"{data.dtype} data needs one tensor of scales, such as weight_scale")
        return layouts[scales[0]](data, checkpoint.read(scales[0]))
