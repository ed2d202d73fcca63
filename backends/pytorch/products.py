"""a @ b.T in fp32 or wider, from torch's own products.

Each is asked for with `out=`, which autocast leaves alone, and no global setting is ever changed.
"""

import functools
import math
from collections.abc import Callable

import torch

Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

# 1024 products of at most 128 × 128 sum to at most 2^24, which fp32 holds exactly.
INT8_EXACT_K = 1024


def fp32_product(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    (*batch, m, k), n = a.shape, b.shape[-2]
    total = a.new_empty((*batch, m, n), dtype=dtype)
    wider = () if dtype == a.dtype else (dtype,)
    if (count := math.prod(batch)) != 1:
        torch.bmm(a.reshape(count, m, k), b.reshape(count, n, k).mT, *wider, out=total.view(count, m, n))
    else:
        torch.mm(a.reshape(m, k), b.reshape(n, k).mT, *wider, out=total.view(m, n))
    return total


def widened_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    library = torch.backends.cuda if a.is_cuda else torch.backends.mkldnn
    fp32_is_rounded = a.device.type != "mps" and library.matmul.fp32_precision not in ("none", "ieee")
    dtype = torch.float64 if fp32_is_rounded else torch.float32
    return fp32_product(a.to(dtype), b.to(dtype), dtype)


def int8_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`torch._int_mm` refuses many sizes and devices; exact slices in floating point refuse none."""
    return in_slices(lambda *pair: widened_product(*pair).int(), INT8_EXACT_K, a, b)


def in_slices(product: Product, length: int, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The products of slices of K, added in order."""
    return functools.reduce(torch.Tensor.add_, map(product, a.split(length, -1), b.split(length, -1)))
