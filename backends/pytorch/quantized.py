"""The product of quantised operands: their stored values exactly, and then their scales in fp32."""

import functools
from typing import Any, NamedTuple

import torch

from gemmcore import Problem, Quantized
from gemmcore.backends.pytorch.products import Product
from gemmcore.formats._codec import MX_HEADROOM, mxfp4_values, scale_of_rows
from gemmcore.formats._names import SCALE_BLOCK
from gemmcore.formats._quantized import Matrix


class Decoded(NamedTuple):
    values: torch.Tensor
    scale: torch.Tensor | int | None = None
    in_blocks: bool = False
    """Whether the scale changes along K."""


def narrow_dtype(problem: Problem) -> torch.dtype | None:
    """A 16-bit type that holds the values of both operands, unless they are summed as integers."""
    formats = set(problem.formats[:2])
    if "fp32" in formats or formats in ({"int8"}, {"fp16", "mxfp4"}):
        return None
    return torch.float16 if "fp16" in formats else torch.bfloat16


def decoded(matrix: Matrix, dtype: Any) -> Decoded:
    if not isinstance(matrix, Quantized):
        return Decoded(matrix.to(dtype))
    if matrix.format == "mxfp4":
        return Decoded(mxfp4_values(matrix, dtype, 1 / MX_HEADROOM), MX_HEADROOM)
    return Decoded(matrix.data.to(dtype), scale_of_rows(matrix), matrix.scaling in ("block", "group"))


def product(multiply: Product, a: Decoded, b: Decoded) -> torch.Tensor:
    def part(index: int, length: int) -> torch.Tensor:
        along_k = slice(index * length, (index + 1) * length)
        total = multiply(a.values[..., along_k], b.values[..., along_k]).float()
        for scale, axis in ((a.scale, -1), (b.scale, -2)):
            if isinstance(scale, torch.Tensor) and scale.dim():
                total.mul_(scale[..., index % scale.shape[-1]].unsqueeze(axis))
            elif scale is not None:
                total.mul_(scale)
        return total

    k = a.values.shape[-1]
    if not k or (a.scale is None and b.scale is None):
        return multiply(a.values, b.values)
    length = SCALE_BLOCK if a.in_blocks or b.in_blocks else k
    return functools.reduce(torch.Tensor.add_, (part(index, length) for index in range(-(-k // length))))
