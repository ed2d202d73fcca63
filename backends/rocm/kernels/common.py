"""What the ROCm kernels have in common: how a program is put together, and the sizes that all know."""

from collections.abc import Callable

from gemmcore.backends.rocm.formats import FORMATS, DeviceFormat, Kind, Side
from gemmcore.backends.rocm.runtime.program import Program
from gemmcore.jit import ConfigValue, Functions, Struct, config_source

TILE = 16  # the side of a matrix instruction's tile
VECTOR_BYTES = 16  # the widest load of a lane
THREADS = 256  # of the kernels that only move data

Member = ConfigValue | DeviceFormat | Side | Kind
_PRELUDE = "epilogue/runs.h", "operands/stored.h", "schedule/tokens.h"  # what a Config may name


def program(entry: str, threads: int, arguments: Struct, functions: Functions, **config: Member) -> Program:
    """The kernel in csrc_hip/kernels/<entry>.hip, after its functions, policies and Config."""
    headers: list[str] = []
    members: dict[str, ConfigValue] = {}
    for name, each in config.items():
        if isinstance(each, DeviceFormat | Side):
            headers.append(f"formats/{(FORMATS[each.format] if isinstance(each, Side) else each).header}")
        if isinstance(each, DeviceFormat):
            members[name] = each.policy
        else:
            members[name] = each.source if isinstance(each, Side | Kind) else each
    includes = "".join(f"#include <gemmcore/{each}>\n" for each in (*_PRELUDE, *headers))
    source = f"{functions.source()}{includes}{config_source(members)}#include <gemmcore/kernels/{entry}.hip>"
    return Program(source, entry, threads, arguments)


def packer(program: Program, **constants: object) -> Callable[..., bytes]:
    """`Struct.packer` for the arguments of one of our programs."""
    assert isinstance(program.parameters, Struct)
    return program.parameters.packer(**constants)
