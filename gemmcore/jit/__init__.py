"""What a backend needs to compile kernels at run time (JIT), on any vendor's GPU.

- `Struct` declares a kernel's arguments by name, checks them against the C++ struct, and packs them.
- `config_source` writes a kernel's compile-time config as a C++ struct.
- `read_source` and `inline_headers` make one translation unit; `Functions` adds a problem's fused functions.
- `cache` keeps machine code on disk, and `ahead` lets `gemmcore precompile` fill it with no GPU.
"""

from gemmcore import _released
from gemmcore.jit import ahead, cache
from gemmcore.jit.cpp import ConfigValue, config_source, type_name
from gemmcore.jit.functions import PLAIN, Functions
from gemmcore.jit.sources import inline_headers, read_source
from gemmcore.jit.structs import BOOL, F32, F64, I32, I64, POINTER, U32, U64, Array, Bytes, Struct

__all__ = [
    "BOOL",
    "F32",
    "F64",
    "I32",
    "I64",
    "PLAIN",
    "POINTER",
    "U32",
    "U64",
    "Array",
    "Bytes",
    "ConfigValue",
    "Functions",
    "Struct",
    "ahead",
    "cache",
    "config_source",
    "inline_headers",
    "read_source",
    "type_name",
]

_released.publish(__name__)
