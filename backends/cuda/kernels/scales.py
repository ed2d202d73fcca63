"""Where a kernel finds the operands' scales: the arguments of csrc_cuda/epilogue/scaled.cuh."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gemmcore import Operand, Problem
from gemmcore.backends.cuda.kernels.scheme import is_held, rounding_carry
from gemmcore.formats import Part, named
from gemmcore.jit import F32, I32, I64, POINTER, U32, Struct

SCALE = Struct(data=POINTER, row_stride=I64, block_stride=I64, expert_stride=I64, row_shift=I32)
GROUPED_SCALE = Struct(SCALE, zeros=SCALE)
SCALES = Struct(a=SCALE, b=SCALE, inner_a=SCALE, inner_b=GROUPED_SCALE, gain=F32, rounding_carry=U32)

NO_SCALE = bytes(SCALE.size)

PackScale = Callable[[Any], bytes]
"""From a `Quantized` to the bytes of a `Scale`."""


def _no_scale(matrix: object) -> bytes:
    return NO_SCALE


class Slots(NamedTuple):
    """One operand's parts, by what the kernel does with them."""

    outer: PackScale = _no_scale
    """The factor that does not change along K, for the epilogue."""
    inner: PackScale = _no_scale
    """The scales for the main loop. A packed weight has its packing's second tensor there."""
    zeros: PackScale = _no_scale

    @classmethod
    def of(cls, operand: Operand, has_experts: bool = False) -> "Slots":
        found = {}
        for index, part in enumerate(named(operand.format).parts(operand.scale), 1):
            slot = (
                "outer" if part.factor and not part.k else {"scale": "inner", "zero": "zeros"}.get(part.name)
            )
            if slot:
                found[slot] = _part_packer(part, index, has_experts)
        return cls(**found)

    def grouped(self, matrix: object) -> bytes:
        """The bytes of a `GroupedScale`."""
        return self.inner(matrix) + self.zeros(matrix)


def _part_packer(part: Part, index: int, has_experts: bool) -> PackScale:
    if part.is_scalar:
        pack = SCALE.packer(row_stride=0, block_stride=0, expert_stride=0, row_shift=0)
        return lambda matrix: pack(data=matrix.tensors[index].data_ptr())
    pack = SCALE.packer(row_shift=(part.rows or 1).bit_length() - 1)
    has_rows, has_groups = bool(part.rows), bool(part.k)

    def pack_part(matrix: Any) -> bytes:
        tensor = matrix.tensors[index]
        strides, size = tensor.stride(), tensor.itemsize
        return pack(
            data=tensor.data_ptr(),
            row_stride=has_rows and size * strides[-2],
            block_stride=has_groups and size * strides[-1],
            expert_stride=has_experts and size * strides[0],
        )

    return pack_part


def scales_packer(problem: Problem, gain: float, partial: bool) -> Callable[[object, object], bytes]:
    """A function from a and b to the bytes of `Scales`. Partial sums get only those that change along K."""
    a, b = Slots.of(problem.multiplied_a), Slots.of(problem.b, bool(problem.groups))
    if is_held(problem.formats[0]):  # whose values have those in them by now
        a = Slots(a.outer)
    if partial:
        a, b, gain = a._replace(outer=_no_scale), b._replace(outer=_no_scale), 1
    constants = {"gain": gain, "rounding_carry": rounding_carry(problem.quantize_a, problem.rounding)}
    (outer_a, inner_a, _), (outer_b, inner_b, zeros) = a, b
    if a == Slots() and b == Slots(outer_b):  # weight-only calls pack only the slots that they have
        pack = SCALES.packer(a=NO_SCALE, inner_a=NO_SCALE, inner_b=2 * NO_SCALE, **constants)
        return lambda a, b: pack(b=outer_b(b))
    if a == Slots() and outer_b is _no_scale:
        pack = SCALES.packer(a=NO_SCALE, inner_a=NO_SCALE, b=NO_SCALE, **constants)
        return lambda a, b: pack(inner_b=inner_b(b) + zeros(b))
    pack = SCALES.packer(**constants)
    return lambda a, b: pack(a=outer_a(a), b=outer_b(b), inner_a=inner_a(a), inner_b=inner_b(b) + zeros(b))
