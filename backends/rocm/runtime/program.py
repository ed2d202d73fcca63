"""A HIP kernel's source, and how its arguments are packed."""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from gemmcore import SpecError
from gemmcore.jit.sources import read_source

SOURCES = "gemmcore.csrc_hip"
WAVE_SIZE = 64
MAX_THREADS = 1024

Argument = torch.Tensor | int | float | None
Grid = tuple[int, int, int]


@dataclass(frozen=True)
class Program:
    source: str
    """HIP that includes no headers."""
    entry: str
    """The name of its `extern "C" __global__` function."""
    threads: int
    """In a workgroup."""
    parameters: str
    """A letter for each, as `struct` has them: P for a pointer; i, I, q, Q, f or d for a number.

    A struct that is passed by value has its fields' letters in braces, and is aligned as a pointer is. There
    a bar ends a struct within it.
    """

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z_]\w*", self.entry, re.ASCII):
            raise SpecError(f"entry is {self.entry!r}; it must be the name of a function")
        if self.threads not in range(WAVE_SIZE, MAX_THREADS + 1, WAVE_SIZE):
            raise SpecError(
                f"threads is {self.threads}; it must be a multiple of {WAVE_SIZE} up to {MAX_THREADS}"
            )
        if not re.fullmatch(r"([PiIqQfd ]|\{[PiIqQfd |]+\})*", self.parameters):
            raise SpecError(f"parameters is {self.parameters!r}; use one of P, i, I, q, Q, f and d for each")

    @cached_property
    def layouts(self) -> list[str]:
        """Of each parameter, for `struct`."""
        return [re.sub(r"[{|}]", "0P", each) for each in re.findall(r"\{.*?\}|\S", self.parameters)]

    @cached_property
    def _struct(self) -> struct.Struct:
        return struct.Struct("".join(self.layouts))

    def with_prelude(self) -> str:
        return f'{read_source(SOURCES, "prelude.h")}#line 1 "{self.entry}"\n{self.source}\n'

    def pack(self, arguments: Sequence[Argument]) -> bytes:
        """A tensor stands for its address, and None for a null pointer."""
        return self._struct.pack(
            *[each.data_ptr() if isinstance(each, torch.Tensor) else each or 0 for each in arguments]
        )
