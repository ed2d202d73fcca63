"""From a program to a cubin, through the NVRTC that CuPy binds.

CuPy's own compile-and-cache call is not used. It forces flush-to-zero, needs a GPU, and importing CuPy takes
longer than loading a cached kernel should.
"""

import ctypes
import functools
import importlib.util
from typing import Any

import torch

from gemmcore import BackendUnavailableError, CompileError, Verified
from gemmcore.backends.cuda.runtime.program import Program
from gemmcore.jit import cache

# Another compiler makes other machine code, which must face the first-use check.
RUN_ON_HOPPER = Verified("sm_90", "hardware", "H100", toolchain="NVRTC 13.0")
# Without -default-device, NVRTC 12 takes a generic lambda for host code.
OPTIONS = ("-std=c++17", "-default-device", "--ptxas-options=-v")
NO_COMPILER = "no NVRTC"


def check_available() -> str:
    """For a `Kernel` whose programs are CUDA. Returns the compiler's version, such as "NVRTC 13.0".

    Without NVRTC the kernels are still available, as the disk cache may hold their code.
    """
    try:
        found = importlib.util.find_spec("cupy") is not None
    except ImportError:
        found = False
    if not found:
        raise BackendUnavailableError(f"CuPy is not installed. {install_advice('cupy-cuda{}x')}")
    return _version()


@functools.cache
def _version() -> str:
    """Of the library that CuPy would load, found the way that CuPy finds it. torch's toolkit may differ."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    try:
        from cuda import pathfinder

        # CuPy's binding is slow to import, and a machine that only precompiles may have no other.
        library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
        library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    except (ImportError, AttributeError, OSError, RuntimeError):
        return NO_COMPILER
    return f"NVRTC {major.value}.{minor.value}"


@functools.lru_cache(1024)
def code(program: Program, arch: str) -> cache.Code:
    """The program's machine code, as the disk cache knows it."""
    key = "\n".join([arch + program.arch_suffix, *OPTIONS, program.text])
    return cache.Code(key, _version(), lambda: compile_cubin(program, arch)[0])


def nvrtc() -> Any:
    """CuPy's binding of NVRTC."""
    try:
        from cupy.cuda import nvrtc

        nvrtc.getVersion()
    except PermissionError as error:
        advice = "Set CUPY_CACHE_DIR to a writable folder."
        raise BackendUnavailableError(f"CuPy cannot make its cache folder ({error}). {advice}") from error
    except Exception as error:
        advice = install_advice("cupy-cuda{}x")
        raise BackendUnavailableError(f"CuPy or NVRTC does not load ({error}). {advice}") from error
    return nvrtc


def compile_cubin(program: Program, arch: str) -> tuple[bytes, str]:
    """The cubin, and the assembler's report of registers and spills. Needs no GPU."""
    library = nvrtc()
    options = [f"-arch={_known_arch(arch, program.arch_suffix)}", *OPTIONS]
    handle = library.createProgram(program.text, "kernel.cu", [], [])
    try:
        library.compileProgram(handle, options)
        # CuPy takes the cubin for a C string, and drops its last byte, a zero.
        return library.getCUBIN(handle) + b"\0", library.getProgramLog(handle)
    except library.NVRTCError as error:
        log = library.getProgramLog(handle)
        raise CompileError(f"NVRTC could not compile {program.kernel} for {arch}: {error}\n{log}") from None
    finally:
        library.destroyProgram(handle)


def _known_arch(arch: str, suffix: str) -> str:
    """What to compile for. A GPU runs the code of its generation's earlier members, if that has no suffix."""
    for number in sorted(nvrtc().getSupportedArchs(), reverse=True):
        known = f"sm_{number}"
        if known == arch or (not suffix and known[:-1] == arch[:-1] and known < arch):
            return known + suffix
    raise BackendUnavailableError(f"{_version()} cannot compile for {arch}{suffix}. Install one that can.")


def install_advice(requirement: str) -> str:
    """How to get a package, with `{}` in its requirement for torch's major version of CUDA."""
    major = (torch.version.cuda or "13").partition(".")[0]
    return f"Run `pip install {requirement.format(major)}`, or install gemmcore with its cuda{major} extra."
