"""The host's side of csrc_hip/epilogue: the arguments with which a kernel finishes its results."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from gemmcore import GemmSpec, Problem, Quantized
from gemmcore.formats import named
from gemmcore.jit import F32, I32, I64, POINTER, Array, Functions, Struct

MATRIX = Struct(data=POINTER, member_stride=I64, row_stride=I64, column_stride=I64, format=I32)
SCALE = Struct(data=POINTER, member_stride=I64, row_stride=I64)

FLOAT_TYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}  # FloatType
RUN_MULTIPLE = 8  # the most columns in a run of csrc_hip/epilogue/runs.h

_MATRIX_TYPES = FLOAT_TYPES | {torch.int32: FLOAT_TYPES[torch.float32]}  # whose zeros are written alike
_NO_MATRIX, _NO_SCALE = bytes(MATRIX.size), bytes(SCALE.size)
_pack_matrix, _pack_scale = MATRIX.packer(), SCALE.packer()


class Epilogue:
    """What a HIP kernel needs to finish its results: scales, bias, fused epilogue, rounding and store.

    Start the kernel's source with `source`, and give its arguments a member of the type `Result<>`, which
    `struct` describes and `packer` fills. `result.finish(member, token, row, sum)` then writes one result.
    For a gated epilogue it takes the result's column, and an array of both sums.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem, self._functions = problem, Functions.of(problem)

    @property
    def source(self) -> str:
        """The HIP that defines the problem's element-wise functions and `Result`."""
        return f"{self._functions.source()}#include <gemmcore/epilogue/result.h>\n"

    @property
    def struct(self) -> Struct:
        """The fields of `Result`."""
        return result_struct(self._functions)

    def packer(self, gain: float = 1) -> Callable[[GemmSpec, torch.Tensor], bytes]:
        """A function that packs a `Result` from a launch's `spec` and `out`.

        Each sum is multiplied by `gain`, and by the operands' per-tensor or per-row scales. Scales that vary
        along K are the kernel's to apply.
        """
        problem = self._problem
        pack = self.struct.packer(gain=gain, m=problem.m, n=problem.out_n)

        def pack_result(spec: GemmSpec, out: torch.Tensor) -> bytes:
            bias = spec.bias
            inputs = [_NO_MATRIX if bias is None else _by_members(bias) if problem.groups else matrix(bias)]
            if spec.epilogue:
                inputs += map(matrix, spec.epilogue.tensors)
            return pack(out=matrix(out), inputs=inputs, a_scale=_scale(spec.a), b_scale=_scale(spec.b))

        return pack_result


@functools.lru_cache(256)
def result_struct(functions: Functions) -> Struct:
    """The fields of `Result`, which depend on how many tensors the epilogue is bound to."""
    inputs = Array(MATRIX, 1 + functions.counts()[0])
    return Struct(out=MATRIX, inputs=inputs, a_scale=SCALE, b_scale=SCALE, gain=F32, m=I32, n=I32)


def matrix(tensor: torch.Tensor) -> bytes:
    """A packed `Matrix`. A dimension that the tensor lacks has a stride of 0."""
    member, row, column = (0, 0, *tensor.stride())[-3:]
    return _pack_matrix(
        data=tensor.data_ptr(),
        member_stride=member,
        row_stride=row,
        column_stride=column,
        format=_MATRIX_TYPES.get(tensor.dtype, 0),
    )


def _by_members(bias: torch.Tensor) -> bytes:
    """A grouped GEMM's bias, which has a row for each group."""
    member, column = (0, *bias.stride())[-2:]
    return _pack_matrix(
        data=bias.data_ptr(),
        member_stride=member,
        row_stride=0,
        column_stride=column,
        format=FLOAT_TYPES.get(bias.dtype, 0),
    )


def row_scales(operand: object) -> Any:
    """The part that scales an operand's whole rows, or all of it; None if it has none."""
    if not isinstance(operand, Quantized):
        return None
    parts = zip(named(operand.format).parts(operand.scaling), operand.tensors[1:], strict=False)
    return next((tensor for part, tensor in parts if part.factor and part.k is None), None)


def _scale(operand: Any) -> bytes:
    if (scales := row_scales(operand)) is None:
        return _NO_SCALE
    member, row = (0, 0) if operand.scaling == "tensor" else (0, *scales.stride()[:-1])[-2:]
    return _pack_scale(data=scales.data_ptr(), member_stride=member, row_stride=row)


def run_format(problem: Problem) -> str | None:
    """The result's policy, if csrc_hip/epilogue/runs.h can finish it."""
    out, bias = problem.out, problem.bias
    tensors = (out, *(problem.epilogue.tensors if problem.epilogue else ()))
    are_rows = all(
        (each.format, each.alignment) == (out.format, 16) and each.layout in ("packed", "row", "vector")
        for each in tensors
    )
    is_shared = bias is None or bias.layout == "vector" or problem.kind == "grouped"
    return out.format.capitalize() if are_rows and is_shared and problem.out_n % RUN_MULTIPLE == 0 else None
