"""The formats that the HIP kernels know, as rows of data. Their sizes are those of `gemmcore.formats`."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from gemmcore import Problem, Target
from gemmcore.backends.rocm.archs import Fp8Dialect, architecture
from gemmcore.formats import mxfp4, named

OCP_AS_FNUZ_GAIN = 2
"""Read as fnuz, whose exponent has a bias of one more, an OCP code means half as much."""


class DeviceFormat(NamedTuple):
    """A format's policy in csrc_hip/formats, and what the host must know of it."""

    policy: str
    header: str
    integer: bool = False
    """Whether its accumulators are int32."""
    fp8: Fp8Dialect | None = None
    fp4: bool = False
    """Whether two such operands meet undecoded where the architecture has FP4."""
    decoded: bool = False
    """Whether it is bf16, to which the group-scaled kernels decode every other format."""
    encodes_rows: bool = False
    """Whether the policy has what kernels/quantize_rows.hip needs."""
    roundings: Mapping[str, int] = {}
    """For a group-scaled format: what the policy's `encode` takes for each rule."""


FORMATS = {
    "fp16": DeviceFormat("Fp16", "float16.h"),
    "bf16": DeviceFormat("Bf16", "float16.h", decoded=True),
    "int8": DeviceFormat("Int8", "int8.h", integer=True),
    "fp8_e4m3": DeviceFormat("E4m3", "fp8.h", fp8="ocp", encodes_rows=True),
    "fp8_e4m3fnuz": DeviceFormat("E4m3fnuz", "fp8.h", fp8="fnuz", encodes_rows=True),
    "mxfp4": DeviceFormat("Mxfp4", "mxfp4.h", fp4=True, roundings=mxfp4.ROUNDING_CARRY),
}
SIXTEEN_BIT = tuple(name for name in FORMATS if named(name).bits == 16)


def uses_scaled_mfma(problem: Problem, target: Target) -> bool:
    """Whether the operands are multiplied as they are stored, scales and all."""
    a, b, _ = problem.formats
    return a == b and FORMATS[b].fp4 and architecture(target).fp4


def gain(problem: Problem, target: Target) -> float:
    """What decoding the two operands divides the product by, and the epilogue must multiply it by."""

    def of(name: str) -> int:
        converted = FORMATS[name].fp8 not in (None, architecture(target).fp8)
        return named(name).headroom * (OCP_AS_FNUZ_GAIN if converted else 1)

    return 1 if uses_scaled_mfma(problem, target) else math.prod(map(of, problem.formats[:2]))
