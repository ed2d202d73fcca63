"""Loads and launches cubins through the CUDA driver. A launch costs a quarter of `cupy.RawKernel`'s."""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_int, c_void_p

import torch

from gemmcore import BackendUnavailableError, CompileError, GemmError, LaunchError, Target
from gemmcore.backends.cuda.compiler import ENTRY_POINT, Program, compile_cubin
from gemmcore.jit import cache

# From cuda.h.
_SHARED_SIZE_BYTES = 1
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_LAUNCH_CONFIG = struct.Struct(
    "3I 3I I P P I 0P"
)  # grid, block, shared bytes, stream, attributes, their count
_OVERLAP_ATTRIBUTE = ctypes.create_string_buffer(
    struct.pack("i4x i60x", _PROGRAMMATIC_STREAM_SERIALIZATION, 1)
)


def launcher(
    program: Program, target: Target, blocks: int, shared_bytes: int = 0, *, overlap: bool = False
) -> Callable[[bytes], None]:
    """A function that launches the program with packed arguments, on the device that is current now.

    With `overlap` the kernel may start before the previous one has finished, and must wait for it itself.
    """
    device = torch.cuda.current_device()
    function, context = _function(program, target, device), _primary_context(device)
    get_context, launch_kernel = _driver().cuCtxGetCurrent, _driver().cuLaunchKernelEx
    current_stream = torch._C._cuda_getCurrentRawStream
    pack_config = functools.partial(_LAUNCH_CONFIG.pack, blocks, 1, 1, program.threads, 1, 1, shared_bytes)
    attributes = ctypes.addressof(_OVERLAP_ATTRIBUTE)

    def launch(arguments: bytes) -> None:
        # Everything that the driver reads is made afresh: ctypes lets other threads run during a call.
        current = c_void_p()
        get_context(byref(current))
        if current.value != context.value:  # a new thread has none
            with _entered(context):
                return launch(arguments)
        config = pack_config(current_stream(device), attributes, overlap)
        if status := launch_kernel(config, function, byref(c_char_p(arguments)), None):
            raise LaunchError(f"launching {program.type} failed: {_describe(status)}")

    return launch


@functools.cache
def _function(program: Program, target: Target, device: int) -> c_void_p:
    key = program.cache_key(target.arch)
    module, function, static_bytes = c_void_p(), c_void_p(), c_int()
    with _entered(_primary_context(device)):
        # An entry that the driver refuses, say one from a newer toolkit, is a miss too.
        cubin = cache.load(key)
        if cubin is None or _driver().cuModuleLoadData(byref(module), cubin):
            cubin, _ = compile_cubin(program, target.arch)
            _call(CompileError, "cuModuleLoadData", byref(module), cubin)
            cache.store(key, cubin)
        _call(CompileError, "cuModuleGetFunction", byref(function), module, ENTRY_POINT.encode())
        _call(CompileError, "cuFuncGetAttribute", byref(static_bytes), _SHARED_SIZE_BYTES, function)
        dynamic_bytes = target.shared_memory - static_bytes.value
        _call(CompileError, "cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic_bytes)
    return function


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise BackendUnavailableError(
            f"The CUDA kernels need Linux and NVIDIA's driver ({error})."
        ) from error


@functools.cache
def _primary_context(device: int) -> c_void_p:
    """The context that torch uses on this device."""
    handle, context = c_int(), c_void_p()
    _call(BackendUnavailableError, "cuDeviceGet", byref(handle), device)
    _call(BackendUnavailableError, "cuDevicePrimaryCtxRetain", byref(context), handle)
    return context


@contextlib.contextmanager
def _entered(context: c_void_p) -> Iterator[None]:
    _call(LaunchError, "cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _driver().cuCtxPopCurrent_v2(byref(c_void_p()))


def _call(error: type[GemmError], name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise error(f"{name} failed: {_describe(status)}")


def _describe(status: int) -> str:
    text = c_char_p()
    _driver().cuGetErrorString(status, byref(text))
    return f"{(text.value or b'unknown error').decode()} (CUDA error {status})"
