"""AMD's architectures, as rows of data. No other file of this backend, nor of csrc_hip, compares their names.

The rates are AMD's rated peaks, not measurements. They only choose among kernels that are all right.
"""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from gemmcore import Target

KIB = 1024

Fp8Dialect = Literal["ocp", "fnuz"]
MatrixCores = Literal["cdna", "rdna3", "rdna4"]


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
    matrix: MatrixCores = "cdna"
    """CDNA has MFMA. RDNA has WMMA, in two layouts; RDNA3's needs the allowance "wmma_accumulation"."""
    mfma_k: tuple[int, int] = (16, 16)
    """The K of the longest 16 × 16 MFMA on 16-bit values, and on int8."""
    mfma_flushes: bool = False
    """Whether the 16-bit MFMA flushes subnormals, so that the contract needs the fp32 one."""
    fp8: Fp8Dialect | None = None
    """The dialect of E4M3 that the matrix instructions read."""
    fp4: bool = False
    """The scaled MFMA on FP4 and FP8, and conversions to and from FP4."""
    matrix_speedups: Mapping[int, int] = {}
    """By the operands' bits, the matrix cores' rate over their 16-bit one, if it is more."""
    dot2_flushes: bool = True
    """Whether `v_dot2` flushes subnormals."""
    counter_hz: int = 100_000_000
    """The rate of the steady counter."""


def _radeon(matrix: MatrixCores, gpus: dict[str, int], rates: Rates) -> Architecture:
    """HIP counts RDNA's CUs in pairs."""
    is_rdna4 = matrix == "rdna4"
    return Architecture(
        gpus,
        rates,
        wave_size=32,
        registers=Registers(1536, 24),
        lds_load_bytes=0,
        matrix=matrix,
        fp8="ocp" if is_rdna4 else None,
        matrix_speedups={8: 2} if is_rdna4 else {},
        dot2_flushes=not is_rdna4,
    )


ARCHITECTURES = {
    # Each die of an MI250X is a device of its own.
    "gfx90a": Architecture(
        {"mi250x": 110, "mi210": 104}, Rates(1.6e6, 0.87e6), mfma_flushes=True, counter_hz=25_000_000
    ),
    "gfx942": Architecture(
        {"mi300x": 304, "mi325x": 304, "mi300a": 228},
        Rates(5.3e6, 2.15e6),
        dies=8,
        mfma_k=(16, 32),
        fp8="fnuz",
        matrix_speedups={8: 2},
    ),
    "gfx950": Architecture(
        {"mi355x": 256, "mi350x": 256},
        Rates(8e6, 4.9e6),
        dies=8,
        lds_bytes=160 * KIB,
        lds_banks=64,
        lds_load_bytes=16,
        mfma_k=(32, 64),
        fp8="ocp",
        fp4=True,
        matrix_speedups={8: 2, 4: 4},
        dot2_flushes=False,
    ),
    "gfx1100": _radeon("rdna3", {"rx7900xtx": 48, "rx7900xt": 42, "w7900": 48}, Rates(0.96e6, 1.28e6)),
    "gfx1101": _radeon("rdna3", {"rx7800xt": 30, "rx7700xt": 27}, Rates(0.624e6, 1.24e6)),
    "gfx1151": _radeon("rdna3", {"strixhalo": 20, "radeon8060s": 20}, Rates(0.256e6, 1.48e6)),
    "gfx1200": _radeon("rdna4", {"rx9060xt": 16}, Rates(0.32e6, 3.2e6)),
    "gfx1201": _radeon("rdna4", {"rx9070xt": 32, "rx9070": 28, "r9700": 32}, Rates(0.64e6, 3.04e6)),
}


def architecture(target: Target) -> Architecture:
    """The row of a target that one of our kernels supports."""
    return ARCHITECTURES[target.arch]


def archs_where(condition: Callable[[Architecture], object]) -> tuple[str, ...]:
    """The names of the architectures that meet a condition, for a kernel's `Support`."""
    return tuple(name for name, row in ARCHITECTURES.items() if condition(row))


CDNA = archs_where(lambda row: row.matrix == "cdna")
RDNA3 = archs_where(lambda row: row.matrix == "rdna3")
RDNA4 = archs_where(lambda row: row.matrix == "rdna4")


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
        "MFMA_K_16": row.mfma_k[0],
        "MFMA_K_8": row.mfma_k[1],
        "MFMA_FLUSHES": row.mfma_flushes,
        "HAS_FP4": row.fp4,
        "DOT2_FLUSHES": row.dot2_flushes,
        "COUNTER_HZ": row.counter_hz,
    }
    values = {name: f"{value:d}" for name, value in numbers.items()}
    values |= {"FP8": f"k{str(row.fp8).capitalize()}", "MATRIX": f"k{row.matrix.capitalize()}"}
    return [f"-DGEMMCORE_{name}={value}" for name, value in values.items()]


def presets() -> dict[str, Target]:
    """A target for each architecture's name and each GPU's."""
    return {
        name: Target(vendor="amd", arch=arch, multiprocessors=cus, shared_memory=row.lds_bytes)
        for arch, row in ARCHITECTURES.items()
        for name, cus in ({arch: next(iter(row.gpus.values()))} | row.gpus).items()
    }
