"""The formats that the CUDA kernels know, and how a problem's operands reach the tensor cores in them."""

import functools
from typing import NamedTuple

import torch

from gemmcore import Operand, Problem
from gemmcore.formats import mxfp4, mxfp8, named

SCALE_BLOCK = 128  # values of K: kScaleBlock in csrc_cuda/formats/decoder.cuh
HOLDER = "bf16"
"""What activations in a format with scales of its own become before the GEMM."""
HALVES = ("bf16", "fp16")


class DeviceFormat(NamedTuple):
    """A format's policies in csrc_cuda/formats/, and what the host must know to choose among them."""

    bytes: float
    """Of one value."""
    type: str = ""
    """Its C++ type, if tensor cores multiply it as it is stored."""
    accumulator: str = "float"
    decoder: str = ""
    """The policy that widens it to the type `to`."""
    encoder: str = ""
    group: int = 0
    """The values of K that share a scale, where scales are part of the format."""
    scale_bytes: int = 0
    """Of one group, with its zero point."""
    applies_in: tuple[str, ...] = ()
    """The types in which its decoder applies any scale. In others, the kernel scales its accumulators."""
    headroom: tuple[int, int] = (1, 1)
    """What its decoder divides values by, in bf16 and in fp16."""
    rounding_carry: tuple[tuple[str, int], ...] = ()
    """For each rounding rule, if it has any."""

    def contiguous_stride(self, operand: Operand, k: int) -> int:
        """The bytes from row to row if the operand's layout tells them, or else 0."""
        return int(k * self.bytes) if operand.layout == "packed" else 0

    def gain(self, to: str) -> int:
        return self.headroom[to == "fp16"]

    def decoder_to(self, to: str, blocked: bool = False) -> str:
        policy = f"Stored<{self.type}>" if self is FORMATS[to] else self.decoder.format(to=FORMATS[to].type)
        return f"BlockScaled<{policy}>" if blocked else policy


FORMATS = {
    "fp16": DeviceFormat(2, "Fp16"),
    "bf16": DeviceFormat(2, "Bf16"),
    "int8": DeviceFormat(1, "Int8", accumulator="int", decoder="FromInt8<{to}>", encoder="ToInt8"),
    "fp8_e4m3": DeviceFormat(1, "E4m3", decoder="FromE4m3<{to}>", encoder="ToE4m3"),
    "fp8_e4m3fnuz": DeviceFormat(1, encoder="ToE4m3Fnuz"),
    "mxfp4": DeviceFormat(
        0.5,
        decoder="FromMxfp4<{to}>",
        encoder="ToMxfp4",
        group=32,
        scale_bytes=1,
        applies_in=("bf16",),
        headroom=(4, 1),
        rounding_carry=tuple(mxfp4.ROUNDING_CARRY.items()),
    ),
    "mxfp8": DeviceFormat(
        1,
        decoder="FromMxfp8<{to}>",
        encoder="ToMxfp8",
        group=32,
        scale_bytes=1,
        rounding_carry=tuple(mxfp8.ROUNDING_CARRY.items()),
    ),
    "nvfp4": DeviceFormat(
        0.5,
        decoder="FromNvfp4<{to}>",
        encoder="ToNvfp4",
        group=16,
        scale_bytes=1,
        applies_in=HALVES,
        headroom=(256, 128),
    ),
}
INTEGERS = ("int4", "int8")
"""The formats that can be in groups, with a float scale and maybe a zero point for each."""
_SCALE_TYPES = {torch.bfloat16: "Bf16", torch.float16: "Fp16", torch.float32: "Fp32"}


@functools.cache
def device_format(name: str, scaling: str | None = None) -> DeviceFormat | None:
    """None if the kernels do not know it. To them, one scale for a whole row is that of groups of 128."""
    own = named(name)
    if name not in INTEGERS or scaling not in own.inexact_scalings:
        return FORMATS.get(name)
    scale, has_zero = own.parts(scaling)[0], has_part(name, scaling, "zero")
    group, stored = scale.k or SCALE_BLOCK, _SCALE_TYPES[scale.dtype]
    return DeviceFormat(
        own.bits / 8,
        decoder=f"FromIntegerGroups<{{to}}, {own.bits}, {group}, {stored}, {has_zero:d}>",
        encoder=f"ToIntegerGroups<{own.bits}, {stored}, {has_zero:d}>",
        group=group,
        scale_bytes=scale.dtype.itemsize + has_zero,
        applies_in=HALVES,
    )


def has_part(name: str, scaling: str | None, part: str) -> bool:
    return any(each.name == part for each in named(name).parts(scaling))


class Scheme(NamedTuple):
    """The operands' formats as a kernel finds them in memory, and which scales go with them."""

    a: str
    """By then, activations in a format with scales of its own have become the `HOLDER`."""
    b: str
    scaled: bool = False
    """Whether it takes ScaledEpilogue."""
    blocked: bool = False
    """Whether an fp32 scale of either operand changes along K."""
    groups: str | None = None
    """The scaling of integer weights in groups, or the first that compiles to the same."""

    @classmethod
    def of(cls, problem: Problem) -> "Scheme":
        a, b, result = problem.formats
        scaled = problem.is_quantized or (a == "int8" and result != "int32")
        blocked = is_blocked(problem.multiplied_a) or is_blocked(problem.b)
        return cls(HOLDER if is_held(a) else a, b, scaled, blocked, _first_alike(b, problem.b.scale))

    @property
    def activations(self) -> DeviceFormat:
        return FORMATS[self.a]

    @property
    def weights(self) -> DeviceFormat:
        row = device_format(self.b, self.groups)
        assert row
        return row

    @property
    def decodes(self) -> bool:
        """Whether the weights are widened to the activations' type: W4A16 or W8A16."""
        return self.a != self.b

    def block(self, packed: bool = False) -> int:
        """The values of K whose accumulators share a scale, or 0 if no scale is applied to accumulators.

        A packing has a shortcut, so that only weights with unusual scales need any.
        """
        weights = self.weights
        if weights.group:
            return 0 if packed or self.a in weights.applies_in else weights.group
        return SCALE_BLOCK * self.blocked

    def a_decoder(self, to: str) -> str:
        """The C++ decoder of the activations to that format, which also loads any fp32 block scales."""
        return self.activations.decoder_to(to, self.blocked and not self.decodes)

    def b_decoder(self, to: str) -> str:
        return self.weights.decoder_to(to, self.blocked)


@functools.cache
def _first_alike(name: str, scaling: str | None) -> str | None:
    if (row := device_format(name, scaling)) is FORMATS.get(name):
        return None
    return next(each for each in named(name).scalings if device_format(name, each) == row)


def gain(problem: Problem, to: str) -> int:
    """What undoes the headroom that decoders leave, where the weights are decoded to this format."""
    return FORMATS[problem.formats[0]].gain(HOLDER) * Scheme.of(problem).weights.gain(to)


def rounding_carry(name: str | None, rounding: str) -> int:
    """`Destination::rounding_carry` for quantising to that format."""
    return dict(FORMATS[name].rounding_carry).get(rounding, 0) if name in FORMATS else 0


def is_held(name: str) -> bool:
    """Whether activations in that format become the `HOLDER`."""
    return name in FORMATS and FORMATS[name].group > 0


def is_blocked(operand: Operand) -> bool:
    return operand.scale in ("block", "group")
