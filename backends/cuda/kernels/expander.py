"""Launches csrc_cuda/quantize/expand.cu, which decodes a quantised matrix to 16-bit floats."""

import math
from collections.abc import Callable

from gemmcore import Operand, Quantized, Target
from gemmcore.backends.cuda import packings
from gemmcore.backends.cuda.kernels.scales import GROUPED_SCALE, SCALE, Slots
from gemmcore.backends.cuda.kernels.scheme import device_format
from gemmcore.backends.cuda.runtime import Program, include, launcher
from gemmcore.jit import F32, I32, I64, POINTER, ConfigValue, Struct

THREADS, WARP_SIZE, VECTOR_BYTES = 256, 32, 16

ARGUMENTS = Struct(
    data=POINTER,
    stride=I64,
    inner=GROUPED_SCALE,
    outer=SCALE,
    out=POINTER,
    factors=POINTER,
    gain=F32,
    first_row=I32,
    rows=I32,
    k=I32,
)

Expand = Callable[[Quantized, int, int, int], None]
"""Takes the matrix, the first row, and the addresses for the values and for the rows' factors (or 0)."""


def program(operand: Operand, to: str) -> Program:
    row = device_format(operand.format, operand.scale)
    assert row
    config: dict[str, ConfigValue] = {
        "Decoder": row.decoder_to(to),
        "kThreads": THREADS,
        "kPacked": operand.is_repacked,
    }
    return Program(include("quantize/expand.cu"), "Expand<Config>", THREADS, ARGUMENTS, config=config)


def expander(
    operand: Operand, to: str, rows: int, k: int, target: Target, *, gain: float = 1, pdl: bool = False
) -> Expand:
    """For so many rows at a time. In a packing, the first must start a group."""
    row = device_format(operand.format, operand.scale)
    assert row
    if operand.is_repacked:
        threads = WARP_SIZE * math.ceil(rows / packings.GROUP_ROWS) * math.ceil(k / packings.LINE_K)
    else:
        threads = rows * int(k * row.bytes) // VECTOR_BYTES
    start = launcher(program(operand, to), target, (math.ceil(threads / THREADS), 1), pdl=pdl)
    pack, slots = ARGUMENTS.packer(gain=gain, rows=rows, k=k), Slots.of(operand)

    def expand(matrix: Quantized, first_row: int, out: int, factors: int) -> None:
        codes = matrix.data
        start(
            pack(
                data=codes.data_ptr(),
                stride=codes.stride(0),
                inner=slots.grouped(matrix),
                outer=slots.outer(matrix),
                out=out,
                factors=factors,
                first_row=first_row,
            )
        )

    return expand
