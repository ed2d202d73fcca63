"""AMD's architectures, as rows of data. No other file of this backend, nor of csrc_hip, compares their names.

The rates are AMD's rated peaks, not measurements. They only choose among kernels that are all right.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from gemmcore import Target

KIB = 1024

Fp8Dialect = Literal["ocp", "fnuz"]


class Rates(NamedTuple):
    """What the architecture's first GPU is rated to do in a µs."""

    memory: float
    """Bytes to or from device memory."""
    matrix: float
    """16-bit multiply-adds on the matrix cores of one compute unit (CU)."""


class Registers(NamedTuple):
    """The vector registers of one SIMD, for each lane."""

    total: int
    granule: int
    """A wave is given a multiple of this."""


class Architecture(NamedTuple):
    """What this backend's kernels may use on one architecture. The defaults are CDNA's."""

    gpus: dict[str, int]
    """The CUs of its well-known GPUs, as HIP counts them. The first is the architecture's own preset."""
    rates: Rates
    wave_size: int = 64
    registers: Registers = Registers(512, 8)
    dies: int = 1
    """How many L2 caches the workgroups are dealt to."""
    lds_bytes: int = 64 * KIB
    """The most for one workgroup."""
    lds_banks: int = 32
    lds_load_bytes: int = 4
    """What a lane can load straight from memory to LDS; 0 where it cannot."""
    mfma: bool = True
    """CDNA's matrix instructions. RDNA has WMMA."""
    mfma_k: tuple[int, int] = (16, 16)
    """The K of the 16 × 16 matrix instruction that our kernels use, for 16-bit and for 8-bit values."""
    mfma_flushes: bool = False
    """Whether the 16-bit MFMA flushes subnormals, so that the contract needs the fp32 one."""
    fp8: Fp8Dialect | None = None
    """The dialect of E4M3 that the matrix instructions read."""
    fp4: bool = False
    """The scaled MFMA on FP4, and conversions to FP4."""


ARCHITECTURES = {
    # Each die of an MI250X is a device of its own.
    "gfx90a": Architecture({"mi250x": 110, "mi210": 104}, Rates(1.6e6, 0.87e6), mfma_flushes=True),
    "gfx942": Architecture(
        {"mi300x": 304, "mi325x": 304, "mi300a": 228},
        Rates(5.3e6, 2.15e6),
        dies=8,
        mfma_k=(16, 32),
        fp8="fnuz",
    ),
    "gfx950": Architecture(
        {"mi355x": 256, "mi350x": 256},
        Rates(8e6, 4.9e6),
        dies=8,
        lds_bytes=160 * KIB,
        lds_banks=64,
        lds_load_bytes=16,
        mfma_k=(32, 32),
        fp8="ocp",
        fp4=True,
    ),
    # HIP counts RDNA's CUs in pairs.
    "gfx1100": Architecture(
        {"rx7900xtx": 48},
        Rates(0.96e6, 1.28e6),
        wave_size=32,
        registers=Registers(1536, 24),
        lds_load_bytes=0,
        mfma=False,
    ),
}


def architecture(target: Target) -> Architecture:
    """The row of a target that one of our kernels supports."""
    return ARCHITECTURES[target.arch]


def archs_where(condition: Callable[[Architecture], object]) -> tuple[str, ...]:
    """The names of the architectures that meet a condition, for a kernel's `Support`."""
    return tuple(name for name, row in ARCHITECTURES.items() if condition(row))


CDNA = archs_where(lambda row: row.mfma)


def defines(arch: str) -> list[str]:
    """The compiler options that give a row to csrc_hip/isa/arch.h.

    An architecture without a row has none: a plugin's kernel that does not need them still compiles for it.
    """
    if (row := ARCHITECTURES.get(arch)) is None:
        return []
    numbers = {
        "WAVE_SIZE": row.wave_size,
        "DIES": row.dies,
        "LDS_BANKS": row.lds_banks,
        "LDS_LOAD_BYTES": row.lds_load_bytes,
        "HAS_MFMA": row.mfma,
        "MFMA_K_16": row.mfma_k[0],
        "MFMA_K_8": row.mfma_k[1],
        "MFMA_FLUSHES": row.mfma_flushes,
        "HAS_FP4": row.fp4,
    }
    dialect = f"-DGEMMCORE_FP8=k{str(row.fp8).capitalize()}"
    return [*(f"-DGEMMCORE_{name}={value:d}" for name, value in numbers.items()), dialect]


def presets() -> dict[str, Target]:
    """A target for each architecture's name and each GPU's."""
    return {
        name: Target(vendor="amd", arch=arch, multiprocessors=cus, shared_memory=row.lds_bytes)
        for arch, row in ARCHITECTURES.items()
        for name, cus in ({arch: next(iter(row.gpus.values()))} | row.gpus).items()
    }
