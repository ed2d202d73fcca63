"""The formats that the HIP kernels know, as rows of data, and how two of them meet on the matrix cores."""

from collections.abc import Mapping
from typing import NamedTuple

from gemmcore import Operand, Problem, Target
from gemmcore.backends.rocm.archs import Fp8Dialect, architecture
from gemmcore.formats import FLOATS, Part, mxfp4, mxfp8, named

OCP_AS_FNUZ_GAIN = 2
"""Read as fnuz, whose exponent has a bias of one more, an OCP code means half as much."""
MAX_SPAN = 128
"""Kernels scale their sums at least once for so many values of k, if the scales vary along K at all."""


class Kind(NamedTuple):
    """What the matrix instructions take both operands for: a type of `operand` in csrc_hip/isa/types.h."""

    name: str
    bits: int

    @property
    def source(self) -> str:
        return f"operand::{self.name}"


F16, BF16, FP8, I8, FP4 = Kind("F16", 16), Kind("Bf16", 16), Kind("Fp8", 8), Kind("I8", 8), Kind("Fp4", 4)


class DeviceFormat(NamedTuple):
    """A format's policy in csrc_hip/formats, and what the host must know of it."""

    policy: str
    header: str
    kind: Kind | None = None
    """What it is to the matrix instructions, on an architecture that has those."""
    fp8: Fp8Dialect | None = None
    encodes: bool = False
    """Whether the policy has what kernels/quantize.hip needs."""
    roundings: Mapping[str, int] = {}
    """What the policy's `scale_for` takes for each rule."""


FORMATS = {
    "fp16": DeviceFormat("Fp16", "float16.h", F16),
    "bf16": DeviceFormat("Bf16", "float16.h", BF16),
    "fp8_e4m3": DeviceFormat("E4m3", "fp8.h", FP8, "ocp", encodes=True),
    "fp8_e4m3fnuz": DeviceFormat("E4m3fnuz", "fp8.h", FP8, "fnuz", encodes=True),
    "int8": DeviceFormat("Int8", "integers.h", I8, encodes=True),
    "int4": DeviceFormat("Int4Codes", "integers.h"),
    "nvfp4": DeviceFormat("Nvfp4", "nvfp4.h", encodes=True),
    "mxfp4": DeviceFormat("Mxfp4", "microscaled.h", FP4, encodes=True, roundings=mxfp4.ROUNDING_CARRY),
    "mxfp8": DeviceFormat("Mxfp8", "microscaled.h", encodes=True, roundings=mxfp8.ROUNDING_CARRY),
}
SIXTEEN_BIT = tuple(name for name in FORMATS if named(name).bits == 16)
QUANTIZED = tuple(name for name in FORMATS if name not in SIXTEEN_BIT)


def row_factor(operand: Operand) -> Part | None:
    """The part that scales whole rows or the tensor, which the epilogue applies."""
    parts = named(operand.format).parts(operand.scale)
    return next((each for each in parts if each.factor and each.k is None), None)


def group_scale(operand: Operand) -> Part | None:
    """The part that scales groups along K, which the main loop applies. A group may be a whole row."""
    parts = named(operand.format).parts(operand.scale)
    return parts[0] if parts and parts[0] != row_factor(operand) else None


class Side(NamedTuple):
    """What a kernel is compiled for of one operand: `Side` in csrc_hip/operands/stored.h."""

    format: str
    span: int = 0
    shuffled: bool = False

    @classmethod
    def of(cls, operand: Operand, integer_span: int = 32) -> "Side":
        """All groups of integers share one program, unless it is for a longer `integer_span`."""
        part = group_scale(operand)
        span = (part.k or MAX_SPAN) if part else 0
        if operand.scale in named(operand.format).inexact_scalings:
            span = min(span, integer_span)
        return cls(operand.format, span, operand.layout == "shuffled")

    @property
    def bits(self) -> int:
        return named(self.format).bits

    @property
    def source(self) -> str:
        return f"Side<{FORMATS[self.format].policy}, {self.span}, {str(self.shuffled).lower()}>"


def kind_of(problem: Problem, target: Target) -> Kind:
    """The narrowest kind that holds both operands exactly. Codes become fp16 in fewer steps than bf16."""
    row, (a, b, _) = architecture(target), problem.formats
    of_a, of_b = FORMATS[a], FORMATS[b]
    if a in SIXTEEN_BIT:
        return of_a.kind or BF16
    has = {
        I8: True,
        FP8: row.fp8 == "fnuz" or row.fp8 == of_a.fp8 == of_b.fp8,  # OCP can become fnuz, but not the reverse
        FP4: row.fp4,
    }
    return of_a.kind if of_a.kind and of_a.kind == of_b.kind and has[of_a.kind] else F16


def gain(problem: Problem, target: Target) -> int:
    """What decoding the two operands divides the product by, and the epilogue must multiply it by."""
    converted = sum(FORMATS[name].fp8 != architecture(target).fp8 for name in problem.formats[:2])
    return int(OCP_AS_FNUZ_GAIN**converted) if kind_of(problem, target) == FP8 else 1


def is_scaled(problem: Problem) -> bool:
    """`kScaled` of csrc_hip/epilogue/result.h."""
    return problem.b.format not in FLOATS and problem.out.format in FLOATS


def sums_integers(problem: Problem, target: Target) -> bool:
    """Whether the accumulators are int32."""
    return kind_of(problem, target) == I8 and not any(map(group_scale, (problem.multiplied_a, problem.b)))


def scales_results(problem: Problem, target: Target) -> bool:
    """`is_scaled`, unless the main loop applies every scale, and leaves fp32 sums."""
    has_factors = any(map(row_factor, (problem.multiplied_a, problem.b))) or gain(problem, target) != 1
    return is_scaled(problem) and (has_factors or sums_integers(problem, target))
