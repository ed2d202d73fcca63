"""The epilogues of csrc_cuda/epilogue/epilogue.cuh and formats/scales.cuh, as arguments."""

import torch

from gemmcore import Bound, Problem, Quantized
from gemmcore.formats._codec import MX_HEADROOM, ROUNDING_CARRY
from gemmcore.formats._names import Rounding
from gemmcore.formats._packing import Repacked
from gemmcore.jit.functions import PLAIN, Functions

MATRIX = "Pqqi 0P "  # and a Scale
TENSOR = f"{MATRIX} qq "
FORMAT_CODES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.int32: 3}
_NONE = (0, 0, 0, 0)


def layout(scaled: bool, functions: Functions = PLAIN) -> str:
    return TENSOR * functions.counts()[0] + (f"{6 * MATRIX} f i I 0P" if scaled else 2 * MATRIX)


def tensors(*functions: object) -> list[int]:
    """Those of the bound ones among them."""
    bound = (tensor for each in functions if isinstance(each, Bound) for tensor in each.tensors)
    return [field for tensor in bound for field in (*matrix(tensor), *batch_strides(tensor, 2))]


def matrix(tensor: torch.Tensor | None) -> tuple[int, ...]:
    """The result or the bias. A vector has no row stride: every row reads the same values."""
    if tensor is None:
        return _NONE
    return tensor.data_ptr(), *(0, *tensor.stride())[-2:], FORMAT_CODES[tensor.dtype]


def batch_strides(tensor: torch.Tensor | None, dims: int) -> tuple[int, ...]:
    """In bytes, with zeros for the dimensions that it lacks."""
    if tensor is None:
        return (0,) * dims
    return ((0,) * dims + tuple(stride * tensor.itemsize for stride in tensor.stride()[:-2]))[-dims:]


def gain(problem: Problem, multiplied: str) -> int:
    """MXFP4 becomes bf16 with some headroom."""
    return MX_HEADROOM ** problem.formats.count("mxfp4") if multiplied == "bf16" else 1


def scale(matrix: Quantized) -> tuple[int, ...]:
    tensor, scaling = matrix.scale, matrix.scaling
    rows, blocks = (0, 0) if scaling == "tensor" else tensor.stride()
    size = 4 if scaling else 1
    return tensor.data_ptr(), size * rows, size * blocks, 7 * (scaling == "block")


def scales(
    a: object, b: object, gain: float, partial: bool = False, rounding: Rounding = "even"
) -> tuple[float, ...]:
    """What ScaledEpilogue has after the bias. Partial sums get only the scales that change along K."""
    outer: tuple[int, ...] = ()
    inner: tuple[int, ...] = ()
    for matrix in (a, b):
        if not isinstance(matrix, Quantized):
            outer, inner = outer + _NONE, inner + _NONE
        elif matrix.scaling in ("tensor", "row"):
            outer, inner = outer + scale(matrix), inner + _NONE
        else:
            outer, inner = outer + _NONE, inner + scale(matrix)
    usual = isinstance(b, Repacked) and b.usual_scales
    outer, gain = (2 * _NONE, 1) if partial else (outer, gain)
    return *outer, *inner, gain, usual, ROUNDING_CARRY[rounding]
