"""The arguments of gemv and skinny, which take contiguous, aligned rows: csrc_hip/kernels/rows.h."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from gemmcore import GemmSpec, Problem, Target
from gemmcore.backends.rocm import formats
from gemmcore.backends.rocm.kernels import common
from gemmcore.backends.rocm.kernels.epilogue import Epilogue, result_struct
from gemmcore.backends.rocm.runtime.program import Program
from gemmcore.formats import FLOATS, named, stored
from gemmcore.jit import I32, I64, POINTER, ConfigValue, Functions, Struct

WAVE_SIZE = 64  # of CDNA, for which both are written
WORD_BYTES = 2  # the unit of strides and of K
ROWS = Struct(data=POINTER, stride=I64)

_pack_rows = ROWS.packer()


def program(
    entry: str, waves: int, own: Mapping[str, Any], format: str, functions: Functions, **config: ConfigValue
) -> Program:
    """A kernel whose arguments are `RowArguments` and then its own."""
    arguments = Struct(Struct(result=result_struct(functions), a=ROWS, b=ROWS, k=I32), **own)
    return common.program(
        entry,
        waves * WAVE_SIZE,
        arguments,
        functions,
        Format=formats.FORMATS[format],
        kScaled=format not in FLOATS,
        kWaves=waves,
        **config,
    )


def words(problem: Problem) -> int:
    """K as these kernels count it."""
    return problem.k * named(problem.b.format).bits // (8 * WORD_BYTES)


def rows(operand: Any) -> bytes:
    """A packed `Rows`, of a tensor or of a `Quantized`'s codes."""
    tensor = stored(operand)
    return _pack_rows(data=tensor.data_ptr(), stride=tensor.stride(0) * tensor.itemsize // WORD_BYTES)


def packer(program: Program, problem: Problem, target: Target, **constants: int) -> Callable[..., bytes]:
    """Packs a program's arguments from `spec`, `out`, and by keyword whichever are not constants."""
    pack = common.packer(program, k=words(problem), **constants)
    result = Epilogue(problem).packer(formats.gain(problem, target))

    def pack_arguments(spec: GemmSpec, out: torch.Tensor, **own: int) -> bytes:
        return pack(result=result(spec, out), a=rows(spec.a), b=rows(spec.b), **own)

    return pack_arguments
