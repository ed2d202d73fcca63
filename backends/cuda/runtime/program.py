"""A CUDA kernel's source, config and arguments: all that decides its machine code."""

import functools
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field

from gemmcore import SpecError
from gemmcore.jit import PLAIN, ConfigValue, Functions, Struct, config_source, inline_headers, type_name

ENTRY_POINT = "gemmcore_kernel"
MAX_THREADS = 1024


@dataclass(frozen=True)
class Program:
    """One CUDA kernel. gemmcore writes its `Config` and its entry point, and checks its arguments' layout."""

    source: str = field(repr=False)
    """CUDA C++ with no toolkit header. `#include <gemmcore/ptx/types.cuh>` names one of gemmcore's."""
    kernel: str
    """A C++ type with a struct `Arguments` and a static function `run(const Arguments&)`: `Gemv<Config>`."""
    threads: int
    """Threads in a block (CTA)."""
    arguments: Struct = field(repr=False)
    """The fields of `Arguments`."""
    _: KW_ONLY
    config: Mapping[str, ConfigValue] = field(default_factory=dict, compare=False)
    """The members of `struct Config`, which follows the source: numbers, bools, and types as strings."""
    functions: Functions = field(default=PLAIN, repr=False)
    """`EpilogueFunction`, `FunctionA` and `FunctionB`, which precede the source."""
    resident_blocks: int = 1
    """How many blocks must fit the registers of one SM."""
    arch_suffix: str = ""
    """The letter a, for instructions that later architectures lack, such as wgmma."""
    _config_source: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        type_name(self.kernel)
        if not isinstance(self.arguments, Struct):
            raise SpecError(f"arguments is {self.arguments!r}; it must be a gemmcore.jit.Struct")
        if self.threads not in range(1, MAX_THREADS + 1):
            raise SpecError(f"threads is {self.threads!r}; a block has 1 to {MAX_THREADS}")
        if not isinstance(self.resident_blocks, int) or self.resident_blocks < 1:
            raise SpecError(f"resident_blocks is {self.resident_blocks!r}; it must be a positive integer")
        if self.arch_suffix not in ("", "a", "f"):
            raise SpecError(f"arch_suffix is {self.arch_suffix!r}; it must be '', 'a' or 'f'")
        object.__setattr__(self, "_config_source", config_source(self.config))

    @functools.cached_property
    def text(self) -> str:
        """The whole translation unit."""
        return (
            self.functions.source()
            + inline_headers(self.source, "gemmcore", "gemmcore.csrc_cuda")
            + f'#line 1 "entry point"\n{self._config_source}using Kernel = {self.kernel};\n'
            + f'extern "C" __global__ void __launch_bounds__({self.threads}, {self.resident_blocks})\n'
            + f"{ENTRY_POINT}(const __grid_constant__ Kernel::Arguments args) {{ Kernel::run(args); }}\n"
            + self.arguments.assertions("Kernel::Arguments")
        )


def include(file: str) -> str:
    """The source of a program that is one of gemmcore's own files."""
    return f"#include <gemmcore/{file}>"
