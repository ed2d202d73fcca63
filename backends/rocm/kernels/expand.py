"""Decoding an operand for the vendor's library: csrc_hip/kernels/expand.hip."""

import math
from collections.abc import Callable
from typing import Any

import torch

from gemmcore import Operand, Target
from gemmcore.backends.rocm import formats
from gemmcore.backends.rocm.archs import architecture
from gemmcore.backends.rocm.formats import FORMATS, Kind, Side
from gemmcore.backends.rocm.kernels import common, operands
from gemmcore.backends.rocm.runtime.launch import launcher
from gemmcore.backends.rocm.runtime.program import Program
from gemmcore.formats import named, stored
from gemmcore.jit import I32, PLAIN, POINTER, Struct

ARGUMENTS = Struct(**{"from": operands.STORED}, to=POINTER, first_row=I32, rows=I32, k=I32)

Rows = Callable[[Any, int, int], torch.Tensor]
"""Takes an operand, a first row and an end, and gives those rows in the library's type."""


def dtype_of(kind: Kind, target: Target) -> torch.dtype:
    dialect = architecture(target).fp8 if kind == formats.FP8 else None
    return next(
        named(name).dtype for name, each in FORMATS.items() if (each.kind, each.fp8) == (kind, dialect)
    )


def is_needed(operand: Operand, kind: Kind, target: Target) -> bool:
    return operand.is_repacked or named(operand.format).dtype != dtype_of(kind, target)


def headroom(operand: Operand) -> int:
    """What the values are divided by, so that bf16 holds the largest."""
    return named(operand.format).headroom


def program(operand: Operand, kind: Kind) -> Program:
    config: dict[str, common.Member] = {
        "From": Side.of(operand),
        "Operand": kind,
        "kHeadroom": headroom(operand),
    }
    return common.program("expand", common.THREADS, ARGUMENTS, PLAIN, kThreads=common.THREADS, **config)


def rows_of(operand: Operand, kind: Kind, most_rows: int, k: int, target: Target) -> Rows:
    """A view where the library takes the operand as it is, and otherwise one launch."""
    if not is_needed(operand, kind, target):
        return lambda matrix, first, end: stored(matrix)[..., first:end, :]
    vectors = most_rows * k * named(operand.format).bits // (8 * common.VECTOR_BYTES)
    start = launcher(program(operand, kind), target, [math.ceil(vectors / common.THREADS)])
    pack, pack_operand, dtype = ARGUMENTS.packer(k=k), operands.packer(operand), dtype_of(kind, target)

    def expanded(matrix: Any, first: int, end: int) -> torch.Tensor:
        rows = stored(matrix).new_empty((end - first, k), dtype=dtype)
        start(
            pack(from_=pack_operand(matrix), to=rows.data_ptr(), first_row=first, rows=end - first),
            matrix,
            rows,
        )
        return rows

    return expanded
