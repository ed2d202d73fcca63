"""The product of quantised operands: their stored values exactly, and then their scales in fp32."""

import functools
from typing import Any

import torch

from gemmcore import Problem, Quantized
from gemmcore._codec import MX_HEADROOM, mxfp4_values, scale_of_rows
from gemmcore._formats import SCALE_BLOCK
from gemmcore._quantized import Matrix
from gemmcore.backends.pytorch.products import Product


def narrow_dtype(problem: Problem) -> torch.dtype | None:
    """A 16-bit type that holds the values of both operands, unless they are summed as integers."""
    formats = set(problem.formats[:2])
    if "fp32" in formats or formats in ({"int8"}, {"fp16", "mxfp4"}):
        return None
    return torch.float16 if "fp16" in formats else torch.bfloat16


def product(multiply: Product, dtype: Any, a: Matrix, b: Matrix) -> torch.Tensor:
    (a_values, a_scale), (b_values, b_scale) = _taken_apart(a, dtype), _taken_apart(b, dtype)

    def part(index: int, length: int) -> torch.Tensor:
        along_k = slice(index * length, (index + 1) * length)
        total = multiply(a_values[..., along_k], b_values[..., along_k]).float()
        for scale, axis in ((a_scale, -1), (b_scale, -2)):
            if isinstance(scale, torch.Tensor) and scale.dim():
                total.mul_(scale[..., index % scale.shape[-1]].unsqueeze(axis))
            elif scale is not None:
                total.mul_(scale)
        return total

    k = a_values.shape[-1]
    if not k:
        return multiply(a_values, b_values)
    in_blocks = any(isinstance(each, Quantized) and each.scaling in ("block", "group") for each in (a, b))
    length = SCALE_BLOCK if in_blocks else k
    return functools.reduce(torch.Tensor.add_, (part(index, length) for index in range(-(-k // length))))


def _taken_apart(matrix: Matrix, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor | int | None]:
    if not isinstance(matrix, Quantized):
        return matrix, None
    if matrix.format == "mxfp4":
        return mxfp4_values(matrix, dtype, 1 / MX_HEADROOM), MX_HEADROOM
    return matrix.data.to(dtype), scale_of_rows(matrix)
