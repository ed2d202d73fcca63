"""Loads and launches code objects through the HIP runtime."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import POINTER, addressof, byref, c_char_p, c_size_t, c_uint, c_void_p

import torch

from gemmcore import BackendUnavailableError, CompileError, LaunchError
from gemmcore.backends.rocm.runtime.program import Argument, Grid, Program

# HIP_LAUNCH_PARAM_*, from hip_runtime_api.h. Unlike CUDA's, the end is not 0.
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 3
_Extra = c_void_p * 5


def launcher(program: Program, code_object: bytes, grid: Grid) -> Callable[..., None]:
    device = torch.cuda.current_device()
    function = _function(code_object, program.entry, device)
    launch_kernel, current_stream = _hip().hipModuleLaunchKernel, torch._C._cuda_getCurrentRawStream
    sizes = (*grid, program.threads, 1, 1, 0)

    def launch(*arguments: Argument) -> None:
        # Everything that the runtime reads is made afresh: ctypes lets other threads run during a call.
        packed = program.pack(arguments)
        buffer, size = ctypes.create_string_buffer(packed), c_size_t(len(packed))
        extra = _Extra(_BUFFER_POINTER, addressof(buffer), _BUFFER_SIZE, addressof(size), _END)
        if status := launch_kernel(function, *sizes, current_stream(device), None, extra):
            raise LaunchError(f"launching {program.entry} failed: {_take_error(status)}")

    return launch


@functools.cache
def _function(code_object: bytes, entry: str, device: int) -> c_void_p:
    """A module belongs to the current device. The cache keeps its image alive, which HIP may read late."""
    module, function = c_void_p(), c_void_p()
    status = _hip().hipModuleLoadData(byref(module), code_object)
    if status := status or _hip().hipModuleGetFunction(byref(function), module, entry.encode()):
        raise CompileError(f"HIP cannot load {entry}: {_take_error(status)}")
    return function


@functools.cache
def _hip() -> ctypes.CDLL:
    """The very runtime that torch uses: a symbol is looked up in a library's dependencies too."""
    try:
        library = ctypes.CDLL(torch._C.__file__)
        library.hipModuleLoadData.argtypes = POINTER(c_void_p), c_char_p
        library.hipModuleGetFunction.argtypes = POINTER(c_void_p), c_void_p, c_char_p
        # The function, grid, workgroup, dynamic LDS and stream; then a list of arguments, or `extra`.
        library.hipModuleLaunchKernel.argtypes = (
            c_void_p,
            *[c_uint] * 7,
            c_void_p,
            c_void_p,
            POINTER(c_void_p),
        )
        library.hipGetErrorString.restype = c_char_p
    except (OSError, AttributeError) as error:
        raise BackendUnavailableError(
            f"The ROCm kernels need Linux and a ROCm build of torch ({error})."
        ) from error
    return library


def _take_error(status: int) -> str:
    """HIP keeps an error until it is asked for it, and torch would take ours for that of its next launch."""
    _hip().hipGetLastError()
    return f"{_hip().hipGetErrorString(status).decode()} (HIP error {status})"
