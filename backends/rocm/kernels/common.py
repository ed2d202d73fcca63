"""What the ROCm kernels have in common: how a program is put together, and most of their `Support`."""

from collections.abc import Callable, Hashable

from gemmcore import Access, Dim, Kernel, Launch, Problem, Support, Target, Verified
from gemmcore.backends.rocm.archs import CDNA
from gemmcore.backends.rocm.formats import SIXTEEN_BIT, DeviceFormat
from gemmcore.backends.rocm.runtime.launch import check_available
from gemmcore.backends.rocm.runtime.program import Program
from gemmcore.formats import FLOATS
from gemmcore.jit import ConfigValue, Functions, Struct, config_source
from gemmcore.plugin import own_or_fp32

WAVE_SIZE = 64  # of CDNA, for which all but the tiled kernel are written
TILE = 16  # the side of a matrix instruction's tile
VECTOR_BYTES = 16  # the widest load of a lane
MAX_SIZE = 2**29  # indices within a dimension are 32-bit; offsets are 64-bit
MAX_GRID_ROWS = 2**27  # of b, where each few have a workgroup: a grid has fewer than 2^32 threads

_ROWS = Access(layouts=("packed", "row"))
_USUAL = Support(
    archs=CDNA,
    formats=own_or_fp32(*SIXTEEN_BIT),
    n=Dim(max=MAX_GRID_ROWS),
    k=Dim(max=MAX_SIZE, multiple_of=VECTOR_BYTES // 2),
    a=_ROWS,
    b=_ROWS,
    out=Access.any(),
    bias=Access.any(),
    bias_formats=FLOATS,
    fp16_sums=True,
    epilogues=True,
)


def program(
    entry: str, threads: int, arguments: Struct, functions: Functions, **config: ConfigValue | DeviceFormat
) -> Program:
    """The kernel in csrc_hip/kernels/<entry>.hip, after its functions, policies and Config."""
    formats = {name: each for name, each in config.items() if isinstance(each, DeviceFormat)}
    members = {name: each.policy if isinstance(each, DeviceFormat) else each for name, each in config.items()}
    headers = "".join(f"#include <gemmcore/formats/{each.header}>\n" for each in formats.values())
    source = f"{functions.source()}{headers}{config_source(members)}#include <gemmcore/kernels/{entry}.hip>"
    return Program(source, entry, threads, arguments)


def packer(program: Program, **constants: object) -> Callable[..., bytes]:
    """`Struct.packer` for the arguments of one of our programs."""
    assert isinstance(program.parameters, Struct)
    return program.parameters.packer(**constants)


def kernel(
    name: str,
    summary: str,
    *,
    priority: int,
    config: Callable[[Problem, Target], Hashable],
    build: Callable[[Problem, Target], Launch],
    estimate: Callable[[Problem, Target], float],
    **clauses: object,
) -> Kernel:
    """A kernel whose `Support` differs from the usual by these clauses."""
    support = _USUAL.replace(**clauses)
    note = "its machine code is compiled and inspected"
    return Kernel(
        name,
        support,
        build,
        priority,
        summary=summary,
        config=config,
        estimate=estimate,
        check_available=check_available,
        verified=tuple(Verified(arch, "simulated", note) for arch in support.archs),
        precompiles=True,
    )
