"""From a source file and a config to a cubin, through the NVRTC that CuPy binds.

CuPy's own compile-and-cache call is not used. It forces flush-to-zero, needs a GPU, and importing CuPy takes
longer than loading a cached kernel should.
"""

import importlib.util
import struct
from dataclasses import dataclass, field
from typing import Any

import torch

from gemmcore import BackendUnavailableError, CompileError, Verified
from gemmcore.jit.functions import PLAIN, Functions
from gemmcore.jit.sources import read_source

ENTRY_POINT = "gemmcore_kernel"
# Another compiler makes other machine code, which must face the first-use check.
RUN_ON_HOPPER = Verified("sm_90", "hardware", "H100", toolchain="CUDA 13.0")
# Without -default-device, NVRTC 12 takes a generic lambda for host code.
OPTIONS = ("-std=c++17", "-default-device", "--ptxas-options=-v")


@dataclass(frozen=True)
class Program:
    """One kernel: a C++ type with a struct `Arguments` and a function `run`."""

    file: str
    type: str
    threads: int
    arguments: struct.Struct = field(compare=False)
    """They follow from the type. A Struct equals only itself, and equal programs must share one module."""
    resident_blocks: int = 1
    """How many blocks must fit the registers of a multiprocessor."""
    arch_suffix: str = ""
    """The letter a, for instructions that later architectures lack."""
    functions: Functions = PLAIN

    @property
    def kernel(self) -> str:
        return self.type

    @property
    def text(self) -> str:
        return self.source()

    def source(self) -> str:
        return (
            self.functions.source()
            + read_source("gemmcore.csrc_cuda", self.file)
            + (
                f"using Kernel = {self.type};\n"
                f'static_assert(sizeof(Kernel::Arguments) == {self.arguments.size}, "argument size");\n'
                f'extern "C" __global__ void __launch_bounds__({self.threads}, {self.resident_blocks})\n'
                f"{ENTRY_POINT}(const __grid_constant__ Kernel::Arguments args) {{ Kernel::run(args); }}\n"
            )
        )

    def cache_key(self, arch: str) -> str:
        return cache_key(self, arch)


def cache_key(program: Any, arch: str) -> str:
    return "\n".join([arch + program.arch_suffix, *OPTIONS, program.text])


def check_available() -> str | None:
    """Returns the version of the toolkit. A CUDA build of torch brings the NVRTC that CuPy then finds."""
    try:
        found = importlib.util.find_spec("cupy") is not None
    except ImportError:
        found = False
    if not found:
        raise BackendUnavailableError(f"CuPy is not installed. {_install_advice()}")
    return torch.version.cuda and f"CUDA {torch.version.cuda}"


def nvrtc() -> Any:
    try:
        from cupy.cuda import nvrtc

        nvrtc.getVersion()
    except PermissionError as error:
        advice = "Set CUPY_CACHE_DIR to a writable folder."
        raise BackendUnavailableError(f"CuPy cannot make its cache folder ({error}). {advice}") from error
    except Exception as error:
        raise BackendUnavailableError(
            f"CuPy or NVRTC does not load ({error}). {_install_advice()}"
        ) from error
    return nvrtc


def compile_cubin(program: Any, arch: str) -> tuple[bytes, str]:
    """The cubin, and the assembler's report of registers and spills. Needs no GPU."""
    library = nvrtc()
    handle = library.createProgram(program.text, "kernel.cu", [], [])
    try:
        library.compileProgram(handle, [f"-arch={arch}{program.arch_suffix}", *OPTIONS])
        # CuPy takes the cubin for a C string, and drops its last byte, a zero.
        return library.getCUBIN(handle) + b"\0", library.getProgramLog(handle)
    except library.NVRTCError as error:
        log = library.getProgramLog(handle)
        raise CompileError(f"NVRTC could not compile {program.kernel} for {arch}: {error}\n{log}") from None
    finally:
        library.destroyProgram(handle)


def _install_advice() -> str:
    major = (torch.version.cuda or "13").partition(".")[0]
    return f"Run `pip install cupy-cuda{major}x`, or install gemmcore with its cuda{major} extra."
