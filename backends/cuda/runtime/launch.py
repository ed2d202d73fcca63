"""Launches a program.

This is the hot path, and so the one call to the driver that goes through ctypes and not cuda-bindings: see
docs/cuda-plugins.md for what each way costs.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_void_p

import torch

from gemmcore import LaunchError, SpecError, Target
from gemmcore.backends.cuda.runtime import compiler, driver
from gemmcore.backends.cuda.runtime.program import Program
from gemmcore.jit import ahead
from gemmcore.plugin import LaunchRefused

MAX_GRID = (2**31 - 1, 2**16 - 1, 2**16 - 1)

_CONFIG = struct.Struct("3I 3I I P P I 0P")  # CUlaunchConfig: grid, block, shared bytes, stream, attributes
_ATTRIBUTE = struct.Struct("i 4x 3i 52x")  # CUlaunchAttribute: its kind, and a union of 64 bytes

Start = Callable[[bytes], None]


def launcher(
    program: Program,
    target: Target,
    grid: Sequence[int],
    shared_bytes: int = 0,
    *,
    cluster: Sequence[int] = (1,),
    pdl: bool = False,
) -> Start:
    """A function that launches a grid of blocks with packed arguments, on the device that is current now.

    Each launch goes to torch's current stream. `shared_bytes` is dynamic shared memory, and `cluster` the
    blocks in a cluster. With `pdl` (programmatic dependent launch) the kernel may start before the previous
    one has ended, and must wait for it itself. A cluster that the context has no room for raises
    `LaunchRefused`, on which gemmcore runs the next kernel.
    """
    grid, cluster = _three("grid", grid), _three("cluster", cluster)
    if any(blocks % together for blocks, together in zip(grid, cluster, strict=True)):
        raise SpecError(f"grid is {grid}; it must be whole clusters of {cluster}")
    if not 0 <= shared_bytes <= target.shared_memory:
        raise SpecError(
            f"shared_bytes is {shared_bytes}; {target.arch} has {target.shared_memory} for a block"
        )
    if (jobs := ahead.jobs.get()) is not None:
        jobs[program] = compiler.code(program, target.arch)
        return ahead.no_launch
    device, size, thread = torch.cuda.current_device(), program.arguments.size, driver.thread
    function = c_void_p(driver.load(program, target, device))
    launch_kernel, current_stream = _launch_kernel(), torch._C._cuda_getCurrentRawStream
    pack_config = functools.partial(_CONFIG.pack, *grid, program.threads, 1, 1, shared_bytes)
    attributes, count = _attributes(cluster, pdl)
    address = ctypes.addressof(attributes)

    def launch(arguments: bytes) -> None:
        if len(arguments) != size:
            raise SpecError(f"{program.kernel} takes {size} bytes of arguments, not {len(arguments)}")
        if not thread.__dict__:
            driver.adopt_thread(device)
        # Everything that the driver reads is made afresh: ctypes lets other threads run during a call.
        config, pointers = pack_config(current_stream(device), address, count), byref(c_char_p(arguments))
        if status := launch_kernel(config, function, pointers, None):
            if _blames_context(status):  # another library may have left its own current
                with driver.in_primary_context(device):
                    status = launch_kernel(config, function, pointers, None)
            if status:
                raise _failure(program, cluster, status)

    return launch


def _three(name: str, sizes: Sequence[int]) -> tuple[int, ...]:
    whole = (*sizes, 1, 1)[:3]
    fits = (isinstance(size, int) and 1 <= size <= most for size, most in zip(whole, MAX_GRID, strict=True))
    if not (1 <= len(sizes) <= 3 and all(fits)):
        raise SpecError(f"{name} is {sizes}; CUDA takes one to three positive sizes, up to {MAX_GRID}")
    return whole


@functools.cache
def _launch_kernel() -> Callable[..., int]:
    return ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx


@functools.cache
def _attributes(cluster: tuple[int, ...], pdl: bool) -> tuple[ctypes.Array[ctypes.c_char], int]:
    """The attributes and their count. The cache keeps them alive."""
    kind = driver.binding().CUlaunchAttributeID
    packed = [_ATTRIBUTE.pack(kind.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0)] * pdl
    packed += [_ATTRIBUTE.pack(kind.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, *cluster)] * (max(cluster) > 1)
    return ctypes.create_string_buffer(b"".join(packed)), len(packed)


def _blames_context(status: int) -> bool:
    result = driver.binding().CUresult
    return status in (
        result.CUDA_ERROR_INVALID_CONTEXT,
        result.CUDA_ERROR_INVALID_HANDLE,
        result.CUDA_ERROR_CONTEXT_IS_DESTROYED,
    )


def _failure(program: Program, cluster: tuple[int, ...], status: int) -> LaunchError:
    result, message = (
        driver.binding().CUresult,
        f"launching {program.kernel} failed: {driver.describe(status)}",
    )
    if status == result.CUDA_ERROR_INVALID_CLUSTER_SIZE:
        return LaunchRefused(
            f"{message}. This context has no room for a cluster of {cluster} blocks, as when a green context "
            "is made without co-scheduling."
        )
    return LaunchError(message)
