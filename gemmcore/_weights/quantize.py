"""Between floats and the quantised formats."""

import torch

from gemmcore._base.caches import LOCK, Cache
from gemmcore._base.devices import made_current
from gemmcore._base.errors import GemmError, SpecError, summarise, warn_once
from gemmcore._base.tracers import is_traced
from gemmcore._base.validation import check_choice, check_memory
from gemmcore._selection.registry import quantizer_of, target_of
from gemmcore._spec.operands import tensors_of
from gemmcore._spec.prepared import unwrap
from gemmcore._weights.flat import flattened
from gemmcore._weights.prepare import Prepared
from gemmcore.formats import _codec
from gemmcore.formats._format import WHOLE_ROW, Format
from gemmcore.formats._grouped import GROUP_SIZES
from gemmcore.formats._plain import FLOATS, PLAIN
from gemmcore.formats._quantized import Matrix, Quantized, plain
from gemmcore.formats._registry import named, quantized_named

_quantizers: Cache[tuple[torch.device, str, str | None], _codec.Quantizer | None] = Cache()


def quantize(
    x: torch.Tensor,
    format: str,
    *,
    scale: str | None = None,
    rounding: str | None = None,
    group_size: int | None = None,
    zero_point: bool = False,
) -> Quantized:
    """Quantise along the last dimension, on x's device. The result has no gradient.

    format:     "fp8_e4m3" ("fp8"), "fp8_e4m3fnuz", "int8", "int4", "mxfp4", "mxfp8", "nvfp4", or a plugin's
    scale:      for FP8 and int8 "row" (the default), "tensor", "block" or "group"; for NVFP4 the first two;
                or any `Quantized.scaling` of the format
    rounding:   for MXFP4 and MXFP8, how a block's scale is chosen: "even" (the default), "floor" or "rceil"
    group_size: for int4 and int8, how many values share a scale of x's 16-bit type (bf16 for fp32):
                32, 64, 128 (int4's default), or a whole row, as -1 or K
    zero_point: for int4 and int8, whether each group has one, so that its range may be asymmetric
    """
    own = check_quantizable(x, format)
    is_whole_row = type(group_size) is int and group_size not in GROUP_SIZES and group_size == x.shape[-1]
    scaling = own.scaling_for(scale, x.dtype, WHOLE_ROW if is_whole_row else group_size, zero_point)
    rule = own.rounding_for(rounding)
    if is_traced():
        tensors = torch.ops.gemmcore.quantize_parts(x.detach(), own.name, scaling, rule)
        return _codec.of_tensors(tensors, own, scaling)
    return encode(x.detach(), own.name, scaling, rule)


def quantize_activations(
    a: torch.Tensor, format: str, rounding: str | None, a_scale: str | torch.Tensor | None
) -> Quantized:
    """What a spec with these options multiplies in a's place."""
    if isinstance(a_scale, torch.Tensor):
        return _codec.encoded_statically(a.detach(), format, a_scale.detach())
    return quantize(a, format, rounding=rounding, scale=None if a_scale == "row" else a_scale)


def check_quantizable(x: torch.Tensor, format: str) -> Format:
    own = quantized_named(format)
    check_memory("x", x)
    if PLAIN.get(x.dtype) not in FLOATS or not x.dim():
        raise SpecError(f"x is {x.dtype} {list(x.shape)}; it must be float16, bfloat16 or float32 [..., K]")
    own.check_k(x.shape[-1], "x has K =")
    return own


def encode(x: torch.Tensor, format: str, scaling: str | None, rounding: str) -> Quantized:
    """By a backend's kernel if there is one, and it works here. torch's operations give the same bytes."""
    key = x.device, format, scaling
    with LOCK:
        quantizer = (
            _quantizers[key]
            if key in _quantizers
            else _quantizers.put(key, quantizer_of(target_of(x.device), format, scaling))
        )
    with made_current(x.device):
        if quantizer is not None:
            try:
                return _codec.encoded(x, format, scaling, rounding, quantizer)
            except GemmError as error:
                _quantizers.put(key, None)
                message = f"gemmcore is quantising to {format} with torch's operations: {summarise(error)}"
                warn_once(f"quantizer {x.device} {format}", message)
        return _codec.encoded(x, format, scaling, rounding)


def dequantize(q: Matrix | Prepared, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The real values, in a new tensor. Also undoes `prepare`, of a dense weight too."""
    check_choice("dtype", dtype, (torch.float32, torch.bfloat16, torch.float16, torch.float64))
    if not isinstance(q, Quantized | Prepared):
        raise SpecError(f"q is a {type(q).__name__}; it must be a Quantized, or the result of prepare")
    if isinstance(unwrap(q), Quantized) and is_traced():
        return torch.ops.gemmcore.dequantize(*flattened(q), dtype)  # type: ignore[no-any-return]
    return decode(unwrap(q), dtype)


def decode(matrix: Matrix, dtype: torch.dtype) -> torch.Tensor:
    for name, tensor in tensors_of("q", matrix).items():
        check_memory(name, tensor)
    if isinstance(matrix, torch.Tensor):
        return matrix.to(dtype, copy=True)
    if not named(matrix.format).is_quantized(matrix.scaling):  # a bare tensor, repacked
        return decode(plain(matrix), dtype).contiguous()
    values = torch.empty(matrix.shape, dtype=dtype, device=matrix.device)
    _codec.decode(matrix, values)
    return values
