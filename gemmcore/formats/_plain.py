"""The formats of bare tensors."""

from typing import Any

import torch

from gemmcore._base.errors import SpecError
from gemmcore._base.validation import check_memory
from gemmcore.formats._format import Format
from gemmcore.formats.int8 import INT8

FP16 = Format(
    "fp16", 16, torch.float16, plain=True, exact_in=(torch.float16,), summary="IEEE half precision."
)
BF16 = Format("bf16", 16, torch.bfloat16, plain=True, exact_in=(torch.bfloat16,), summary="bfloat16.")
FP32 = Format("fp32", 32, torch.float32, plain=True, summary="IEEE single precision.")
INT32 = Format("int32", 32, torch.int32, plain=True, summary="The exact result of int8 × int8, and its bias.")

FLOATS: tuple[str, ...] = (FP16.name, BF16.name, FP32.name)
"""The names of the floating-point formats of bare tensors."""
DENSE: tuple[str, ...] = (*FLOATS, INT8.name)
"""The names of the formats in which a bare tensor can be an operand."""

PLAIN: dict[torch.dtype, str] = {each.dtype: each.name for each in (FP16, BF16, FP32, INT8, INT32)}
"""The format of a bare tensor, by its type."""


def check_tensor(name: str, tensor: Any) -> None:
    check_memory(name, tensor)
    if tensor.dtype not in PLAIN:
        raise SpecError(
            f"{name} is {tensor.dtype}; a plain tensor must be float16, bfloat16, float32 or int8"
            + (", and quantised data goes in a Quantized, with its scale" if tensor.itemsize == 1 else "")
        )
