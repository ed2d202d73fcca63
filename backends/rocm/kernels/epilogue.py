"""The host's side of csrc_hip/epilogue: the arguments with which a kernel finishes its results."""

import functools
from collections.abc import Callable

import torch

from gemmcore import GemmSpec, Problem, Quantized
from gemmcore.jit import F32, I32, I64, POINTER, Array, Functions, Struct

MATRIX = Struct(data=POINTER, member_stride=I64, row_stride=I64, column_stride=I64, format=I32)
SCALE = Struct(data=POINTER, member_stride=I64, row_stride=I64)

_FORMAT_CODES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}  # Matrix::Format
_NO_MATRIX, _NO_SCALE = bytes(MATRIX.size), bytes(SCALE.size)
_pack_matrix, _pack_scale = MATRIX.packer(), SCALE.packer()


class Epilogue:
    """What a HIP kernel needs to finish its results: scales, bias, fused epilogue, rounding and store.

    Start the kernel's source with `source`, and give its arguments a member of the type `Result<>`, which
    `struct` describes and `packer` fills. `result.finish(member, token, row, sum)` then writes one result.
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
        pack = self.struct.packer(gain=gain, m=self._problem.m, n=self._problem.n)

        def pack_result(spec: GemmSpec, out: torch.Tensor) -> bytes:
            inputs = [_NO_MATRIX if spec.bias is None else matrix(spec.bias)]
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
        format=_FORMAT_CODES.get(tensor.dtype, 0),  # which only floats need
    )


def _scale(operand: object) -> bytes:
    if not isinstance(operand, Quantized) or operand.scaling not in ("tensor", "row"):
        return _NO_SCALE
    member, row = (0, *operand.scale.stride()[:-1])[-2:] if operand.scaling == "row" else (0, 0)
    return _pack_scale(data=operand.scale.data_ptr(), member_stride=member, row_stride=row)
