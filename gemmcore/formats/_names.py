"""Element formats, and which of them make a valid multiplication."""

from typing import Literal, get_args

import torch

QuantizedFormat = Literal["mxfp4", "fp8_e4m3", "fp8_e4m3fnuz", "int8"]
Format = Literal["fp16", "bf16", "fp32", "int8", "int32", "mxfp4", "fp8_e4m3", "fp8_e4m3fnuz"]
Formats = tuple[Format, Format, Format]

Scaling = Literal["tensor", "row", "block", "group"]
"""What shares one fp32 scale: everything, a row, 128 rows by 128 values of k, or 128 values of one row."""
Rounding = Literal["even", "floor", "rceil"]
"""How MXFP4 chooses a block's scale."""

DTYPES: dict[Format, torch.dtype] = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "int8": torch.int8,
    "int32": torch.int32,
    "mxfp4": torch.uint8,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e4m3fnuz": torch.float8_e4m3fnuz,
}

FLOATS: tuple[Format, ...] = ("fp16", "bf16", "fp32")
DENSE: tuple[Format, ...] = (*FLOATS, "int8")
QUANTIZED: tuple[QuantizedFormat, ...] = get_args(QuantizedFormat)
OPERAND_FORMATS: tuple[Format, ...] = tuple(dict.fromkeys([*DENSE, *QUANTIZED]))

FORMATS: dict[torch.dtype, Format] = {DTYPES[name]: name for name in DENSE} | {torch.int32: "int32"}
"""Of plain tensors."""

ROUNDINGS: tuple[Rounding, ...] = get_args(Rounding)
ALL_SCALINGS: tuple[Scaling, ...] = get_args(Scaling)
SCALINGS: dict[Format, tuple[Scaling, ...]] = {
    "fp8_e4m3": ALL_SCALINGS,
    "fp8_e4m3fnuz": ALL_SCALINGS,
    "int8": ("tensor", "row"),
}
"""MXFP4 has no choice: its scales are part of the format."""

MX_BLOCK = 32
SCALE_BLOCK = 128

SCALE_EXTENTS: dict[Scaling | None, tuple[int | None, int | None]] = {
    None: (1, MX_BLOCK),
    "tensor": (None, None),
    "row": (1, None),
    "group": (1, SCALE_BLOCK),
    "block": (SCALE_BLOCK, SCALE_BLOCK),
}
"""The rows and the values of k that share a scale, None for all. MXFP4's are the first."""


def values_per_element(name: Format) -> int:
    return 2 if name == "mxfp4" else 1


def default_result(a: Format, *, quantized: bool) -> Format:
    return "bf16" if quantized else "int32" if a == "int8" else a


def own_or_fp32(*operands: Format) -> tuple[Formats, ...]:
    """The rows in which these operands give a result in their own format, or in fp32."""
    return tuple((name, name, result) for name in operands for result in (name, "fp32"))


def bias_formats(result: Format) -> tuple[Format, ...]:
    return ("int32",) if result == "int32" else FLOATS


VALID_FORMATS: tuple[Formats, ...] = (
    *(
        (a, b, result)
        for a in OPERAND_FORMATS
        for b in OPERAND_FORMATS
        for result in FLOATS
        if a == b or a in QUANTIZED or b in QUANTIZED
    ),
    ("int8", "int8", "int32"),
)


def can_be_dense(row: Formats) -> bool:
    return row[0] == row[1] and row[0] in DENSE
