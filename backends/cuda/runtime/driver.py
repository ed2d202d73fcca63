"""Loads and launches cubins through the CUDA driver. A launch costs a quarter of `cupy.RawKernel`'s."""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_int, c_void_p

import torch

from gemmcore import BackendUnavailableError, CompileError, GemmError, LaunchError, Target
from gemmcore.backends.cuda.runtime.compiler import ENTRY_POINT, cache_key, compile_cubin
from gemmcore.backends.cuda.runtime.program import Program
from gemmcore.jit import ahead, cache
from gemmcore.plugin import arch_matches

MAX_CLUSTER = 8  # blocks

# From cuda.h.
_SHARED_SIZE_BYTES = 1
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_COOPERATIVE = 2
_CLUSTER_DIMENSION = 4
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_ELEMENT_TYPES = {1: 0, 2: 1, 8: 4}
_L2_PROMOTION_128B = 2
_SWIZZLES = {64: 2, 128: 3}
_TENSOR_MAP_BYTES = 128
_LAUNCH_CONFIG = struct.Struct("3I 3I I P P I 0P")  # grid, block, shared bytes, stream, attributes, count
_ATTRIBUTE = struct.Struct("i 4x 3i 52x")

_thread = threading.local()


def launcher(
    program: Program,
    target: Target,
    grid: tuple[int, int],
    shared_bytes: int = 0,
    *,
    cluster: tuple[int, int] = (1, 1),
    pdl: bool = False,
    overlap: bool = False,
    cooperative: bool = False,
) -> Callable[[bytes], None]:
    """A function that launches the program with packed arguments, on the device that is current now.

    With `overlap` the kernel may start before the previous one has finished, and must wait for it itself.
    With `cooperative` all blocks run at once, so that they may wait for each other.
    """
    if (jobs := ahead.jobs.get()) is not None:
        jobs[program] = lambda: cache.fetch(
            cache_key(program, target.arch), lambda: compile_cubin(program, target.arch)[0]
        )
        return ahead.no_launch
    device = torch.cuda.current_device()
    function, context = _function(program, target, device), _primary_context(device)
    launch_kernel, current_stream = _driver().cuLaunchKernelEx, torch._C._cuda_getCurrentRawStream
    pack_config = functools.partial(_LAUNCH_CONFIG.pack, *grid, 1, program.threads, 1, 1, shared_bytes)
    attributes, count = _attributes(cluster, pdl or overlap, cooperative)
    address = ctypes.addressof(attributes)

    def launch(arguments: bytes) -> None:
        if not _thread.__dict__:
            adopt_thread(device)
        # Everything that the driver reads is made afresh: ctypes lets other threads run during a call.
        config, pointers = pack_config(current_stream(device), address, count), byref(c_char_p(arguments))
        if launch_kernel(config, function, pointers, None):
            with _entered(context):  # it may only be that another library has left its own current
                if status := launch_kernel(config, function, pointers, None):
                    raise LaunchError(f"launching {program.kernel} failed: {_describe(status)}")

    return launch


def can_overlap(target: Target) -> bool:
    return arch_matches("sm_90+", target.arch)


def zeros(words: int, device: torch.device) -> torch.Tensor:
    """With no kernel."""
    tensor = torch.empty(words, dtype=torch.int32, device=device)
    if tensor.is_meta:
        return tensor
    stream = c_void_p(torch._C._cuda_getCurrentRawStream(device.index))
    with _entered(_primary_context(device.index)):
        _call(LaunchError, "cuMemsetD32Async", c_void_p(tensor.data_ptr()), 0, ctypes.c_size_t(words), stream)
    return tensor


def tensor_map(
    address: int, element_bytes: int, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]
) -> bytes:
    """For the copy engine, swizzled if the box's width allows. Innermost first, without that one's stride."""
    memory = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
    start = -ctypes.addressof(memory) % _TENSOR_MAP_BYTES
    rank, element_type = len(sizes), _ELEMENT_TYPES[element_bytes]
    extents = (
        struct.pack(f"{len(each)}{kind}", *each)
        for each, kind in ((sizes, "Q"), (strides, "Q"), (box, "I"), ((1,) * rank, "I"))
    )
    with _entered(_primary_context(torch.cuda.current_device())):
        arguments = byref(memory, start), element_type, rank, c_void_p(address), *extents
        swizzle = _SWIZZLES.get(box[0] * element_bytes, 0)
        _call(LaunchError, "cuTensorMapEncodeTiled", *arguments, 0, swizzle, _L2_PROMOTION_128B, 0)
    return memory.raw[start : start + _TENSOR_MAP_BYTES]


@functools.cache
def _attributes(
    cluster: tuple[int, int], overlap: bool, cooperative: bool
) -> tuple[ctypes.Array[ctypes.c_char], int]:
    packed = [_ATTRIBUTE.pack(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0)] * overlap
    packed += [_ATTRIBUTE.pack(_CLUSTER_DIMENSION, *cluster, 1)] * (cluster != (1, 1))
    packed += [_ATTRIBUTE.pack(_COOPERATIVE, 1, 0, 0)] * cooperative
    return ctypes.create_string_buffer(b"".join(packed)), len(packed)


def adopt_thread(device: int) -> None:
    """A new thread has no context. Give it torch's, as its first call to the CUDA runtime would."""
    current = c_void_p()
    _call(LaunchError, "cuCtxGetCurrent", byref(current))
    if not current:
        _call(LaunchError, "cuCtxSetCurrent", _primary_context(device))
    _thread.has_context = True


@functools.cache
def _function(program: Program, target: Target, device: int) -> c_void_p:
    key = cache_key(program, target.arch)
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
