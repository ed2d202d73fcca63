"""The formats that the CUDA kernels know, and how a problem's operands reach the tensor cores in them."""

from typing import NamedTuple

from gemmcore import Operand, Problem

SCALE_BLOCK = 128  # values of K: kScaleBlock in csrc_cuda/formats/decoder.cuh


class DeviceFormat(NamedTuple):
    """A format's policies in csrc_cuda/formats/, and what the host must know to choose among them."""

    bytes: float
    """Of one value."""
    type: str = ""
    """Its C++ type, if tensor cores multiply it as it is stored."""
    accumulator: str = "float"
    decoder: str = ""
    """The policy that widens it to the type `to`. `fp8` is whether the GPU has FP8 conversions."""
    encoder: str = ""
    group: int = 0
    """The values of K that share a scale, where scales are part of the format."""
    scale_bytes: int = 0
    """Of one such scale."""
    holder: str = ""
    """The 16-bit format whose range holds its values with those scales applied. Activations become that."""
    headroom: int = 1
    """What its values are divided by to fit the holder."""
    holder_encoder: str = ""
    """The policy that quantises floats straight to the holder."""
    fragments: str = ""
    """The policy that reads it in the packing "fragments"."""

    def contiguous_stride(self, operand: Operand, k: int) -> int:
        """The bytes from row to row if the operand's layout tells them, or else 0."""
        return int(k * self.bytes) if operand.layout == "packed" else 0


FORMATS = {
    "fp16": DeviceFormat(2, "Fp16"),
    "bf16": DeviceFormat(2, "Bf16"),
    "int8": DeviceFormat(1, "Int8", accumulator="int", encoder="ToInt8"),
    "fp8_e4m3": DeviceFormat(1, "E4m3", decoder="FromE4m3<{to}, {fp8:d}>", encoder="ToE4m3"),
    "fp8_e4m3fnuz": DeviceFormat(1, encoder="ToE4m3Fnuz"),
    "mxfp4": DeviceFormat(
        0.5,
        decoder="FromMxfp4<{to}>",
        encoder="ToMxfp4",
        group=32,
        scale_bytes=1,
        holder="bf16",
        headroom=4,
        holder_encoder="ToMxfp4AsBf16",
        fragments="Mxfp4Fragments",
    ),
}


class Scheme(NamedTuple):
    """The operands' formats as a kernel finds them in memory, and which scales go with them."""

    a: str
    """By then, activations in a format with scales of its own have become its holder."""
    b: str
    scaled: bool = False
    """Whether it takes ScaledEpilogue."""
    blocked: bool = False
    """Whether an fp32 scale changes along K."""

    @classmethod
    def of(cls, problem: Problem) -> "Scheme":
        a, b, result = problem.formats
        scaled = problem.is_quantized or (a == "int8" and result != "int32")
        blocked = is_blocked(problem.a) or is_blocked(problem.b)
        return cls(FORMATS[a].holder or a if a in FORMATS else a, b, scaled, blocked)

    @property
    def activations(self) -> DeviceFormat:
        return FORMATS[self.a]

    @property
    def weights(self) -> DeviceFormat:
        return FORMATS[self.b]

    @property
    def multiplied(self) -> str:
        """What mma.sync multiplies. FP8 is widened, as it has no fp32 accumulators on some GPUs."""
        return "fp16" if self.scaled and self.a == "fp8_e4m3" else self.a

    @property
    def block(self) -> int:
        """The values of K whose accumulators share a scale, or 0 if no scale is applied to accumulators."""
        weights = FORMATS.get(self.b)
        return (
            weights.group
            if weights and weights.group and weights.holder != self.a
            else SCALE_BLOCK * self.blocked
        )

    def decoder(self, name: str, fp8: bool = False, to: str = "") -> str:
        """The C++ decoder of `a`'s or `b`'s format, to `multiplied` unless another format is given."""
        row, wide = FORMATS[name], FORMATS[to or self.multiplied]
        policy = f"Stored<{row.type}>" if row is wide else row.decoder.format(to=wide.type, fp8=fp8)
        return f"BlockScaled<{policy}>" if self.blocked and not row.group else policy


def gain(problem: Problem, multiplied: str) -> int:
    """What undoes the headroom that decoders leave, where the tensor cores multiply this format."""
    a, b = (FORMATS[name] for name in problem.formats[:2])
    return a.headroom * (b.headroom if b.holder == multiplied else 1)


def is_blocked(operand: Operand) -> bool:
    return operand.scale in ("block", "group")
