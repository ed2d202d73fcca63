"""The epilogue of a CUDA kernel: scales, bias, the fused function, one rounding, and the store.

csrc_cuda/epilogue/ has the device code. This declares its arguments, and packs them for each launch.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from gemmcore import Bound, GemmSpec, Operand, Problem
from gemmcore.backends.cuda.kernels.scales import SCALES, scales_packer
from gemmcore.formats import named
from gemmcore.jit import I32, I64, PLAIN, POINTER, Array, Functions, Struct

FORMAT_CODES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.int32: 3}
"""`ElementFormat` of csrc_cuda/ptx/types.cuh."""

MATRIX = Struct(data=POINTER, row_stride=I64, column_stride=I64, format=I32)
BOUND_TENSOR = Struct(matrix=MATRIX, outer_stride=I64, inner_stride=I64)

GATING = Struct(columns=I64)

_NO_MATRIX = bytes(MATRIX.size)
_pack_matrix, _pack_bound = MATRIX.packer(), BOUND_TENSOR.packer()

PackEpilogue = Callable[[GemmSpec, torch.Tensor], bytes]


class Epilogue(NamedTuple):
    """The C++ type that takes a kernel's accumulators to the result, and its arguments.

    A kernel includes <gemmcore/epilogue/scaled.cuh>, has a member of this `type` among its arguments, and
    calls `epilogue.store(m, n, sum, epilogue.fetch(m, n))` for each element. Its `Program` takes `functions`.
    For a gated problem, see <gemmcore/epilogue/gated.cuh>.
    """

    scaled: bool = False
    """Whether it first applies the operands' per-tensor, per-token and per-channel scales."""
    functions: Functions = PLAIN

    @classmethod
    def of(cls, problem: Problem) -> "Epilogue":
        """The epilogue of a problem, which is scaled if an operand is quantised."""
        return cls(problem.is_quantized, Functions.of(problem))

    @property
    def type(self) -> str:
        ungated, gated = "ScaledEpilogue" if self.scaled else "BiasEpilogue", self.functions.gated
        return f"GatedEpilogue<{ungated}, {gated == 'interleaved':d}>" if gated else ungated

    @property
    def struct(self) -> Struct:
        return _struct(self.scaled, self.functions.counts()[0], bool(self.functions.gated))

    @property
    def sums(self) -> int:
        """For each element of the result."""
        return 2 if self.functions.gated else 1

    @property
    def sides(self) -> int:
        """Into which a tile is cut along N, to hold all the sums of its results."""
        return 2 if self.functions.gated == "halves" else 1

    def packer(self, problem: Problem, *, gain: float = 1, partial: bool = False) -> PackEpilogue:
        """A function from a launch's spec and result to the bytes of `struct`.

        A scaled epilogue also multiplies by `gain`. With `partial`, the result is a contiguous tensor of
        partial sums in fp32 or int32, which get nothing but the scales that change along K.
        """
        unscaled = _struct(False, self.functions.counts()[0])
        if partial:
            pack_out = unscaled.packer(bias=_NO_MATRIX)
            rest: PackEpilogue = lambda spec, out: pack_out(out=matrix_bytes(out))  # noqa: E731
        else:
            rest = _unscaled_packer(unscaled, problem)
        tail = GATING.pack(columns=problem.n // 2) if self.functions.gated else b""
        if not self.scaled:
            return (lambda spec, out: rest(spec, out) + tail) if tail else rest
        pack_scales = scales_packer(problem, gain, partial)
        return lambda spec, out: rest(spec, out) + pack_scales(spec.a, spec.b) + tail


@functools.cache
def _struct(scaled: bool, tensors: int, gated: bool = False) -> Struct:
    if gated:
        return Struct(_struct(scaled, tensors), GATING)
    if scaled:
        return Struct(rest=_struct(False, tensors), scales=SCALES)
    return Struct(bound_struct(tensors), out=MATRIX, bias=MATRIX)


def _unscaled_packer(struct: Struct, problem: Problem) -> PackEpilogue:
    """Most calls have a contiguous result, no bound tensor, and a vector for a bias or none."""
    bias, has_tensors = problem.bias, bool(struct.fields["all"].type.size)
    if problem.out.layout != "packed" or has_tensors or (bias and bias.layout != "vector"):
        return _strided_packer(struct, problem, has_tensors)
    result = {"row_stride": problem.out_n, "column_stride": 1, "format": _code(problem.out)}
    if bias is None:
        pack = struct.packer(all=[], out=result, bias=_NO_MATRIX)
        return lambda spec, out: pack(out__data=out.data_ptr())
    pack = struct.packer(
        all=[], out=result, bias={"row_stride": 0, "column_stride": 1, "format": _code(bias)}
    )
    return lambda spec, out: pack(out__data=out.data_ptr(), bias__data=spec.bias.data_ptr())  # type: ignore[union-attr]


def _strided_packer(struct: Struct, problem: Problem, has_tensors: bool) -> PackEpilogue:
    bias_code, has_experts = _code(problem.bias) if problem.bias else 0, bool(problem.groups)
    pack = struct.packer(out={"format": _code(problem.out)}, bias={"format": bias_code})

    def pack_strided(spec: GemmSpec, out: torch.Tensor) -> bytes:
        bias, strides = spec.bias, out.stride()
        bias_strides = (0, 0) if bias is None else (0, *bias.stride()[has_experts:])
        return pack(
            all=bound_bytes(spec.epilogue) if has_tensors else (),
            out__data=out.data_ptr(),
            out__row_stride=strides[-2],
            out__column_stride=strides[-1],
            bias__data=0 if bias is None else bias.data_ptr(),
            bias__row_stride=bias_strides[-2],
            bias__column_stride=bias_strides[-1],
        )

    return pack_strided


def _code(operand: Operand) -> int:
    return FORMAT_CODES[named(operand.format).dtype]


def matrix_bytes(tensor: torch.Tensor | None) -> bytes:
    """A `Matrix`, from the last two dimensions. A vector has no row stride: all rows read the same values."""
    if tensor is None:
        return _NO_MATRIX
    rows, columns = (0, *tensor.stride())[-2:]
    code = FORMAT_CODES[tensor.dtype]
    return _pack_matrix(data=tensor.data_ptr(), row_stride=rows, column_stride=columns, format=code)


def bound_struct(count: int) -> Struct:
    """The base class `Tensors<count>`: the tensors that element-wise functions are bound to."""
    return Struct(all=Array(BOUND_TENSOR, count))


def bound_bytes(*functions: object) -> list[bytes]:
    """The field `all` of `bound_struct`, from those of the arguments that are bound functions."""
    return [_bound_tensor(tensor) for each in functions if isinstance(each, Bound) for tensor in each.tensors]


def _bound_tensor(tensor: torch.Tensor) -> bytes:
    outer, inner = batch_strides(tensor, 2) if tensor.dim() > 2 else (0, 0)
    return _pack_bound(matrix=matrix_bytes(tensor), outer_stride=outer, inner_stride=inner)


def batch_strides(tensor: torch.Tensor | None, dims: int) -> tuple[int, ...]:
    """In bytes, with zeros for the dimensions that it lacks."""
    if tensor is None:
        return (0,) * dims
    return ((0,) * dims + tuple(stride * tensor.itemsize for stride in tensor.stride()[:-2]))[-dims:]


def expert_stride(tensor: torch.Tensor | None) -> int:
    """In bytes, of a weight or a bias that has experts."""
    return 0 if tensor is None else tensor.stride(0) * tensor.itemsize
