"""NVIDIA's library at its full speed: the cuBLASLt that torch has loaded, called directly.

torch's own calls keep the contract only with an fp32 result and a second pass, or with a global setting
changed. Called directly, the library can be told for one product to add its partial sums in fp32.
"""

import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p

import torch

from gemmcore import (
    Access,
    BackendUnavailableError,
    CompileError,
    Dim,
    GemmError,
    GemmSpec,
    Kernel,
    Launch,
    LaunchError,
    Problem,
    Support,
    Target,
    Verified,
)
from gemmcore.backends.cuda.runtime.driver import adopt_thread

MAX_WORKSPACE_BYTES = 32 * 2**20  # what NVIDIA advises for Hopper

# From cublasLt.h and library_types.h.
_TYPES = {"fp32": 0, "fp16": 2, "bf16": 14}
_COMPUTE_32F = 68
_TRANSA, _EPILOGUE, _BIAS_POINTER = 3, 7, 8
_OP_T, _EPILOGUE_BIAS = 1, 4
_MAX_WORKSPACE, _REDUCTION_SCHEME_MASK, _MIN_ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_REDUCE_IN_COMPUTE_TYPE = 2

_Opaque = ctypes.Array[ctypes.c_uint64]


class _Heuristic(ctypes.Structure):
    _fields_ = (("algorithm", ctypes.c_uint64 * 8), ("workspace_bytes", c_size_t), ("rest", c_int * 6))


def build(problem: Problem, target: Target) -> Launch:
    """The library's matrices are column-major, so it computes out.T = b @ a.T."""
    device, m, n, k = torch.cuda.current_device(), problem.m, problem.n, problem.k
    handle, element = _handle(device), _TYPES[problem.a.format]
    b, a, result = (
        _describe("MatrixLayout", element, *map(c_int64, (rows, columns, rows)))
        for rows, columns in ((k, n), (k, m), (n, m))
    )
    preference = _describe("MatmulPreference")
    _set("MatmulPreference", preference, _MAX_WORKSPACE, c_size_t(MAX_WORKSPACE_BYTES))
    _set("MatmulPreference", preference, _REDUCTION_SCHEME_MASK, c_int(_REDUCE_IN_COMPUTE_TYPE))
    for attribute in _MIN_ALIGNMENTS:
        _set("MatmulPreference", preference, attribute, c_int(16))

    best, found = _Heuristic(), c_int()
    unbiased, like = _operation(None), _operation(problem.bias.alignment if problem.bias else None)
    query = handle, like, b, a, result, result, preference, 1, byref(best), byref(found)
    _call(CompileError, "MatmulAlgoGetHeuristic", *query)
    if not found.value:
        raise CompileError(f"cuBLASLt has no algorithm with fp32 sums for {problem}")
    one, zero = byref(c_float(1)), byref(c_float(0))

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        adopt_thread(device)
        operation = unbiased if spec.bias is None else _operation(spec.bias.data_ptr())
        workspace = out.new_empty(best.workspace_bytes, dtype=torch.uint8)
        operands = _pointer(spec.b), b, _pointer(spec.a), a, zero, *(_pointer(out), result) * 2
        scratch = _pointer(workspace), c_size_t(best.workspace_bytes)
        stream = c_void_p(torch._C._cuda_getCurrentRawStream(device))
        _call(LaunchError, "Matmul", handle, operation, one, *operands, best.algorithm, *scratch, stream)

    return launch


def _operation(bias_address: int | None) -> _Opaque:
    operation = _describe("MatmulDesc", _COMPUTE_32F, _TYPES["fp32"])
    _set("MatmulDesc", operation, _TRANSA, c_int(_OP_T))
    if bias_address:
        _set("MatmulDesc", operation, _EPILOGUE, c_int(_EPILOGUE_BIAS))
        _set("MatmulDesc", operation, _BIAS_POINTER, c_void_p(bias_address))
    return operation


def _describe(kind: str, *arguments: object) -> _Opaque:
    """In memory of our own, as the header's inline Init functions do it, so that nothing needs destroying."""
    memory = (ctypes.c_uint64 * 64)()  # more than any release's descriptors take
    _call(CompileError, f"{kind}Init_internal", memory, c_size_t(ctypes.sizeof(memory)), *arguments)
    return memory


def _set(kind: str, descriptor: _Opaque, attribute: int, value: c_int | c_size_t | c_void_p) -> None:
    size = c_size_t(ctypes.sizeof(value))
    _call(CompileError, f"{kind}SetAttribute", descriptor, attribute, byref(value), size)


def _pointer(tensor: torch.Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())


@functools.cache
def _handle(device: int) -> c_void_p:
    handle = c_void_p()
    _call(BackendUnavailableError, "Create", byref(handle))
    return handle


def _call(error: type[GemmError], name: str, *arguments: object) -> None:
    function: Callable[..., int] = getattr(_library(), f"cublasLt{name}")
    if status := function(*arguments):
        raise error(f"cublasLt{name} failed with status {status}")


@functools.cache
def _library() -> ctypes.CDLL:
    if not torch.version.cuda:
        raise BackendUnavailableError("This build of torch has no CUDA, and so no cuBLASLt.")
    try:
        return ctypes.CDLL(f"libcublasLt.so.{torch.version.cuda.partition('.')[0]}")
    except OSError as error:
        raise BackendUnavailableError(f"torch's cuBLASLt does not load ({error}).") from error


CUBLASLT = Kernel(
    "torch.cublaslt",
    Support(
        archs=("sm_80+",),
        formats=(("fp16", "fp16", "fp16"), ("bf16", "bf16", "bf16")),
        m=Dim(max=2**24),
        n=Dim(max=2**24, multiple_of=8),
        k=Dim(max=2**24, multiple_of=8),
        bias=Access(layouts=("vector",)),
    ),
    build,
    priority=-50,
    summary="The cuBLASLt that torch ships, with all sums in fp32. Chosen where it beats our kernels.",
    check_available=lambda: f"cuBLASLt {_library().cublasLtGetVersion()}",
    verified=(Verified("sm_90", "hardware", "H100"),),
)
