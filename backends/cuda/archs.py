"""NVIDIA's architectures, as rows of data. No other file of this backend compares their names.

The rates of sm_90 are fitted to measurements on an H100, and the others are guesses from rated peaks. They
only choose among kernels that are all right.
"""

import functools
from typing import NamedTuple

from gemmcore import Target

KIB = 1024
MAX_CLUSTER = 8
"""The most blocks (CTAs) in a cluster that CUDA promises on every GPU that has clusters."""


class Rates(NamedTuple):
    """What a GPU does in a µs."""

    memory: float
    """Bytes to or from device memory."""
    mma: float
    """16-bit multiply-adds with fp32 accumulators on one SM, by mma.sync in our best tile."""
    library: float
    """The same by cuBLASLt."""


class Architecture(NamedTuple):
    """What this backend's kernels may use on one architecture."""

    gpus: dict[str, int]
    """The SMs of its well-known GPUs, by name. The first is the architecture's own preset."""
    shared_memory: int
    """The most bytes for one block."""
    rates: Rates
    cp_async: bool = True
    """Asynchronous copies to shared memory, and with them bf16 and the larger mma shapes: from Ampere on."""
    fp8: bool = False
    """Conversions and tensor cores for e4m3."""
    pdl: bool = False
    """Programmatic dependent launch: a kernel may start before the previous one has ended."""
    tma: bool = False
    """The Tensor Memory Accelerator, which copies tiles between global and shared memory."""
    wgmma: bool = False
    """Hopper's warpgroup mma."""
    max_cluster: int = 1
    """Blocks in a cluster; 1 where there are no clusters, or where our kernels have not run with them."""

    @property
    def fp8_mma(self) -> bool:
        """Whether mma.sync reaches the FP8 tensor cores. Where there is wgmma, it widens to fp16 instead."""
        return self.fp8 and not self.wgmma


ARCHITECTURES = {
    "sm_75": Architecture({"t4": 40}, 64 * KIB, Rates(0.28e6, 0.45e6, 0.55e6), cp_async=False),
    "sm_80": Architecture({"a100": 108}, 163 * KIB, Rates(1.7e6, 1.15e6, 1.25e6)),
    "sm_86": Architecture({"a40": 84, "rtx3090": 82}, 99 * KIB, Rates(0.62e6, 0.72e6, 0.75e6)),
    "sm_87": Architecture({"orin": 16}, 163 * KIB, Rates(0.18e6, 1.1e6, 1.15e6)),
    "sm_89": Architecture(
        {"l40s": 142, "l4": 58, "rtx4090": 128}, 99 * KIB, Rates(0.78e6, 0.9e6, 0.95e6), fp8=True
    ),
    "sm_90": Architecture(
        {"h100": 132, "h200": 132},
        227 * KIB,
        Rates(3.05e6, 1.75e6, 2.85e6),
        fp8=True,
        pdl=True,
        tma=True,
        wgmma=True,
        max_cluster=MAX_CLUSTER,
    ),
    # Only the library has the best instructions of sm_100.
    "sm_100": Architecture({"b200": 148}, 227 * KIB, Rates(7e6, 1.8e6, 5e6), fp8=True, pdl=True, tma=True),
    "sm_103": Architecture(
        {"b300": 148}, 227 * KIB, Rates(7.2e6, 1.8e6, 5.3e6), fp8=True, pdl=True, tma=True
    ),
    "sm_120": Architecture(
        {"rtx5090": 170}, 99 * KIB, Rates(1.6e6, 0.6e6, 0.63e6), fp8=True, pdl=True, tma=True
    ),
    "sm_121": Architecture({"gb10": 48}, 99 * KIB, Rates(0.24e6, 1e6, 1.05e6), fp8=True, pdl=True, tma=True),
}
UNKNOWN = Architecture({}, 48 * KIB, ARCHITECTURES["sm_100"].rates)
"""For a later generation: nothing beyond Ampere's instructions, and a library that knows better ones."""


def architecture(target: Target) -> Architecture:
    """The target's row of data. A GPU without one, such as sm_101, gets its generation's, or a safe one."""
    return _row(target.arch)


@functools.cache
def _row(arch: str) -> Architecture:
    # The last digit is the minor version. Machine code runs on later minor versions of its own generation.
    earlier = [name for name in ARCHITECTURES if name[:-1] == arch[:-1] and name <= arch]
    return ARCHITECTURES[max(earlier)] if earlier else UNKNOWN


def presets() -> dict[str, Target]:
    """A target for each architecture's name and each GPU's."""
    return {
        name: Target(vendor="nvidia", arch=arch, multiprocessors=sms, shared_memory=row.shared_memory)
        for arch, row in ARCHITECTURES.items()
        for name, sms in ({arch: next(iter(row.gpus.values()))} | row.gpus).items()
    }
