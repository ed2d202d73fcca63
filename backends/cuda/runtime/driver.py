"""The CUDA driver's contexts and modules, through cuda-bindings, which CUDA builds of torch bring."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from gemmcore import BackendUnavailableError, CompileError, GemmError, LaunchError, Target
from gemmcore.backends.cuda.runtime import compiler
from gemmcore.backends.cuda.runtime.program import ENTRY_POINT, Program

thread = threading.local()
"""Has no attribute until `adopt_thread` has run on this thread."""


@functools.cache
def binding() -> Any:
    """The module `cuda.bindings.driver`, imported at first use."""
    try:
        from cuda.bindings import driver

        driver.cuDriverGetVersion()
    except ImportError as error:
        advice = compiler.install_advice("cuda-bindings~={}.0")
        raise BackendUnavailableError(f"cuda-bindings does not load ({error}). {advice}") from error
    except (OSError, RuntimeError) as error:
        raise BackendUnavailableError(
            f"The CUDA kernels need Linux and NVIDIA's driver ({error})."
        ) from error
    return driver


def call(error: type[GemmError], name: str, *arguments: object) -> Any:
    """Calls the driver and returns the result, if there is one. A failure is raised as `error`."""
    status, *results = getattr(binding(), name)(*arguments)
    if status:
        raise error(f"{name} failed: {describe(status)}")
    return results[0] if results else None


def describe(status: int) -> str:
    """A status in the driver's words."""
    cuda, text = binding(), None
    with contextlib.suppress(ValueError):  # the driver may be newer than its binding
        text = cuda.cuGetErrorString(cuda.CUresult(status))[1]
    return f"{(text or b'unknown error').decode()} (CUDA error {int(status)})"


@functools.cache
def primary_context(device: int) -> Any:
    """The context that torch uses on this device. Its green contexts share its modules."""
    handle = call(BackendUnavailableError, "cuDeviceGet", device)
    return call(BackendUnavailableError, "cuDevicePrimaryCtxRetain", handle)


@contextlib.contextmanager
def in_primary_context(device: int) -> Iterator[None]:
    call(LaunchError, "cuCtxPushCurrent", primary_context(device))
    try:
        yield
    finally:
        binding().cuCtxPopCurrent()


def adopt_thread(device: int) -> None:
    """Gives a new thread, which has no context, torch's: as its first call to the CUDA runtime would."""
    if not int(call(LaunchError, "cuCtxGetCurrent")):
        call(LaunchError, "cuCtxSetCurrent", primary_context(device))
    thread.has_context = True


def is_green(stream: int) -> bool:
    """Whether the stream belongs to a green context, which has only some of the GPU's SMs."""
    try:
        status, context = binding().cuStreamGetGreenCtx(stream)
    except RuntimeError:  # the driver is older than they are
        return False
    return not status and bool(int(context))


@functools.cache
def load(program: Program, target: Target, device: int) -> int:
    """The handle of the program's function on this device, from the disk cache or else the compiler."""
    cuda, code = binding(), compiler.code(program, target.arch)
    attribute = cuda.CUfunction_attribute
    with in_primary_context(device):
        status, module = cuda.cuModuleLoadData(cubin) if (cubin := code.cached()) else (None, None)
        if not cubin or status:  # an entry that the driver refuses, say from a newer toolkit, is a miss too
            module = call(CompileError, "cuModuleLoadData", code.recompile())
        function = call(CompileError, "cuModuleGetFunction", module, ENTRY_POINT.encode())
        static_bytes = call(
            CompileError, "cuFuncGetAttribute", attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function
        )
        dynamic_limit = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(CompileError, "cuFuncSetAttribute", function, dynamic_limit, target.shared_memory - static_bytes)
    return int(function)
