"""Between floats and the quantised formats."""

import torch

from gemmcore import _codec
from gemmcore._devices import made_current
from gemmcore._errors import SpecError
from gemmcore._formats import (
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
from gemmcore._prepared import Prepared, unwrap
from gemmcore._quantized import Matrix, Quantized, plain
from gemmcore._registry import quantizer_for
from gemmcore._validate import check_choice, check_memory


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
    with made_current(x.device):
        scaling = None if format == "mxfp4" else scale or "row"
        return _codec.encoded(x.detach(), format, scaling, rounding or "even", quantizer_for(x.device))


def dequantize(q: Matrix | Prepared, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The real values, in a new tensor. Also undoes `prepare`, of a dense weight too."""
    check_choice("dtype", dtype, (torch.float32, torch.bfloat16, torch.float16, torch.float64))
    if not isinstance(q, Quantized | Prepared):
        raise SpecError(f"q is a {type(q).__name__}; it must be a Quantized, or the result of prepare")
    matrix = unwrap(q)
    if q.format != "mxfp4":  # which is unpacked piece by piece
        matrix = plain(matrix)
    if not isinstance(matrix, Quantized):
        return matrix.to(dtype, copy=True)
    values = torch.empty(matrix.shape, dtype=dtype, device=matrix.device)
    _codec.decode(matrix, values)
    return values
