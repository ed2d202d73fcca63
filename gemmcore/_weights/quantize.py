"""Between floats and the quantised formats."""

import torch

from gemmcore._base.devices import made_current
from gemmcore._base.errors import SpecError
from gemmcore._base.validation import check_choice, check_memory
from gemmcore._selection.registry import quantizer_for
from gemmcore._spec.prepared import Prepared, unwrap
from gemmcore._weights.flat import flattened
from gemmcore.formats import _codec
from gemmcore.formats._names import (
    FLOATS,
    FORMATS,
    MX_BLOCK,
    QUANTIZED,
    ROUNDINGS,
    SCALINGS,
    QuantizedFormat,
    Rounding,
    Scaling,
)
from gemmcore.formats._quantized import Matrix, Quantized


def quantize(
    x: torch.Tensor,
    format: QuantizedFormat,
    *,
    scale: Scaling | None = None,
    rounding: Rounding | None = None,
) -> Quantized:
    """Quantise along the last dimension, on x's device. The result has no gradient.

    scale:    for FP8 "tensor", "row" (the default), "block" or "group"; for int8 the first two
    rounding: for MXFP4, how a block's scale is chosen: "even" (the default), "floor" or "rceil"
    """
    check_quantizable(x, format, scale, rounding)
    scaling = None if format == "mxfp4" else scale or "row"
    if torch.compiler.is_compiling():
        data, scales = torch.ops.gemmcore.quantize(x.detach(), format, scaling, rounding or "even")
        return Quantized(data, scales, format)
    return encode(x.detach(), format, scaling, rounding or "even")


def check_quantizable(x: torch.Tensor, format: QuantizedFormat, scale: object, rounding: object) -> None:
    check_choice("format", format, QUANTIZED)
    check_memory("x", x)
    if FORMATS.get(x.dtype) not in FLOATS or not x.dim():
        raise SpecError(f"x is {x.dtype} {list(x.shape)}; it must be float16, bfloat16 or float32 [..., K]")
    if format == "mxfp4":
        check_choice("scale", scale, (None, "block"), " for mxfp4")
        check_choice("rounding", rounding, (None, *ROUNDINGS))
        if x.shape[-1] % MX_BLOCK:
            raise SpecError(f"x has K = {x.shape[-1]}; mxfp4 needs a multiple of {MX_BLOCK}")
    else:
        check_choice("scale", scale, (None, *SCALINGS[format]), f" for {format}")
        check_choice("rounding", rounding, (None,), f" for {format}: only mxfp4 has a choice")


def encode(
    x: torch.Tensor, format: QuantizedFormat, scaling: Scaling | None, rounding: Rounding
) -> Quantized:
    with made_current(x.device):
        return _codec.encoded(x, format, scaling, rounding, quantizer_for(x.device))


def dequantize(q: Matrix | Prepared, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The real values, in a new tensor. Also undoes `prepare`, of a dense weight too."""
    check_choice("dtype", dtype, (torch.float32, torch.bfloat16, torch.float16, torch.float64))
    if not isinstance(q, Quantized | Prepared):
        raise SpecError(f"q is a {type(q).__name__}; it must be a Quantized, or the result of prepare")
    matrix = unwrap(q)
    if not isinstance(matrix, Quantized):
        return matrix.to(dtype, copy=True)
    if torch.compiler.is_compiling():
        return torch.ops.gemmcore.dequantize(*flattened(q), dtype)  # type: ignore[no-any-return]
    return decode(matrix, dtype)


def decode(matrix: Quantized, dtype: torch.dtype) -> torch.Tensor:
    if matrix.format != "mxfp4":  # which is unpacked piece by piece
        matrix = matrix._plain()
    if isinstance(matrix, torch.Tensor):  # it was a dense one, repacked
        return matrix.to(dtype, copy=True, memory_format=torch.contiguous_format)
    values = torch.empty(matrix.shape, dtype=dtype, device=matrix.device)
    _codec.decode(matrix, values)
    return values
