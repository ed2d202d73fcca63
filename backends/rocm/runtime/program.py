"""A HIP kernel's source, and how its arguments are packed."""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from gemmcore import GemmSpec, SpecError
from gemmcore.jit import Struct, inline_headers, read_source

SOURCES = "gemmcore.csrc_hip"
THREADS_MULTIPLE = 64  # the widest wave
MAX_THREADS = 1024

Argument = torch.Tensor | int | float | bytes | GemmSpec | None
Grid = tuple[int, int, int]

# Names the type of an entry point's one parameter.
_PARAMETER_OF = """
template <class Function> struct GemmcoreEntry;
template <class Parameter> struct GemmcoreEntry<void(Parameter)> {{ using Type = Parameter; }};
using EntryArguments = GemmcoreEntry<decltype({entry})>::Type;
"""


@dataclass(frozen=True)
class Program:
    """One HIP kernel: its source, its entry point, and the layout of its arguments."""

    source: str
    """HIP with none of ROCm's headers. `#include <gemmcore/isa/wave.h>` names one of gemmcore's."""
    entry: str
    """The name of its `extern "C" __global__` function."""
    threads: int
    """Threads in a workgroup."""
    parameters: Struct | str
    """The named fields of the one struct that the function takes by value.

    Or a letter for each parameter, as `struct` has them: P for a pointer; i, I, q, Q, f or d for a number.
    A struct that is passed by value then has its fields' letters in braces, and is aligned as a pointer is.
    There a bar ends a struct within it.
    """

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z_]\w*", self.entry, re.ASCII):
            raise SpecError(f"entry is {self.entry!r}; it must be the name of a function")
        if self.threads not in range(THREADS_MULTIPLE, MAX_THREADS + 1, THREADS_MULTIPLE):
            raise SpecError(
                f"threads is {self.threads}; it must be a multiple of {THREADS_MULTIPLE} up to {MAX_THREADS}"
            )
        given = self.parameters
        if not (
            isinstance(given, Struct)
            or (isinstance(given, str) and re.fullmatch(r"([PiIqQfd ]|\{[PiIqQfd |]+\})*", given))
        ):
            raise SpecError(
                f"parameters is {given!r}; use a gemmcore.jit.Struct, "
                "or one of P, i, I, q, Q, f and d for each"
            )

    @cached_property
    def layouts(self) -> list[str]:
        """The `struct` format of each parameter."""
        if isinstance(self.parameters, Struct):
            return [f"{self.parameters.size}s"]
        return [re.sub(r"[{|}]", "0P", each) for each in re.findall(r"\{.*?\}|\S", self.parameters)]

    @cached_property
    def _struct(self) -> struct.Struct:
        return struct.Struct("".join(self.layouts))

    def with_prelude(self) -> str:
        """The whole translation unit. It compiles only if named fields lie where the C++ struct's do."""
        own = inline_headers(f'#line 1 "{self.entry}"\n{self.source}', "gemmcore", SOURCES)
        if isinstance(self.parameters, Struct):
            own += _PARAMETER_OF.format(entry=self.entry) + self.parameters.assertions("EntryArguments")
        return read_source(SOURCES, "isa/prelude.h") + own

    def pack(self, arguments: Sequence[Argument]) -> bytes:
        """The bytes that the kernel is launched with, from what its launcher was given."""
        if isinstance(self.parameters, str):
            return self._struct.pack(
                *[each.data_ptr() if isinstance(each, torch.Tensor) else each or 0 for each in arguments]
            )
        packed = arguments[0] if arguments else None
        if not isinstance(packed, bytes) or len(packed) != self.parameters.size:
            raise SpecError(
                f"{self.entry} is launched with the {self.parameters.size} bytes that its Struct packs, "
                "and then "
                f"their tensors; it was given {packed!r:.60}"
            )
        return packed
