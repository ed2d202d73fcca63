"""Element formats, and which of them make a valid multiplication."""

from typing import Literal

import torch

Format = Literal["fp16", "bf16", "fp32", "int8", "int32"]
Formats = tuple[Format, Format, Format]

DTYPES: dict[Format, torch.dtype] = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "int8": torch.int8,
    "int32": torch.int32,
}
FORMATS: dict[torch.dtype, Format] = {dtype: name for name, dtype in DTYPES.items()}

FLOATS: tuple[Format, ...] = ("fp16", "bf16", "fp32")
OPERAND_FORMATS: tuple[Format, ...] = (*FLOATS, "int8")


def result_formats(operand: Format) -> tuple[Format, ...]:
    """The formats that a product of such operands can take, the default first."""
    default: Format = "int32" if operand == "int8" else operand
    return (default, *(name for name in FLOATS if name != default))


def own_or_fp32(*operands: Format) -> tuple[Formats, ...]:
    """The rows in which these operands give a result in their own format, or in fp32."""
    return tuple((name, name, result) for name in operands for result in (name, "fp32"))


def bias_formats(result: Format) -> tuple[Format, ...]:
    return ("int32",) if result == "int32" else FLOATS


VALID_FORMATS: tuple[Formats, ...] = tuple(
    (operand, operand, result) for operand in OPERAND_FORMATS for result in result_formats(operand)
)
