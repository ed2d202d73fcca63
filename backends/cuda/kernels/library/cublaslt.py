"""The cuBLASLt that torch has loaded, called directly.

torch's own calls keep the contract only with an fp32 result and a second pass, or with a global setting
changed. Called directly, the library can be told for one product to add its partial sums in fp32.

The calls go through ctypes because neither cuda-bindings nor CuPy binds cuBLASLt. nvmath-python does, but
would be a large dependency for six calls.
"""

import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import NamedTuple

import torch

from gemmcore import (
    BackendUnavailableError,
    CompileError,
    GemmError,
)
from gemmcore.backends.cuda.runtime import driver
from gemmcore.plugin import LaunchRefused

MAX_WORKSPACE_BYTES = 32 * 2**20  # what NVIDIA advises for Hopper
ALIGNMENT = 16  # bytes, of each operand: what the kernel's Support asks for

# From cublasLt.h and library_types.h, under their names there less the prefix.
_TYPES = {"fp32": 0, "fp16": 2, "bf16": 14}  # CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF
_COMPUTE_32F = 68
_OP_T = 1
_DESC_TRANSA, _DESC_EPILOGUE, _DESC_BIAS_POINTER = 3, 7, 8
_EPILOGUE_BIAS = 4
_PREF_MAX_WORKSPACE_BYTES, _PREF_REDUCTION_SCHEME_MASK = 1, 3
_PREF_MIN_ALIGNMENT_BYTES = {"A": 5, "B": 6, "C": 7, "D": 8}
_REDUCTION_SCHEME_COMPUTE_TYPE = 2

_Opaque = ctypes.Array[ctypes.c_uint64]


class _Heuristic(ctypes.Structure):
    _fields_ = (("algorithm", ctypes.c_uint64 * 8), ("workspace_bytes", c_size_t), ("rest", c_int * 6))


class Gemm(NamedTuple):
    """out = gain * (a @ b.T) + bias, for contiguous a and b in one format."""

    format: str
    m: int
    n: int
    k: int
    out_stride: int
    """In elements, from row to row."""
    has_bias: bool
    gain: float = 1
    keeps_sums: bool = False
    """Whether the result is fp32, and not in that format."""


Multiply = Callable[[torch.Tensor, int, int, int], None]
"""Takes a, and the addresses of b, the result and the bias."""


def multiplier(gemm: Gemm) -> Multiply:
    """The library's matrices are column-major, so it computes out.T = b @ a.T."""

    def layout(format: str, rows: int, columns: int, stride: int) -> _Opaque:
        return _describe("MatrixLayout", _TYPES[format], *map(c_int64, (rows, columns, stride)))

    device, (own, m, n, k, out_stride, has_bias, gain, keeps_sums) = torch.cuda.current_device(), gemm
    of_b, of_a = layout(own, k, n, k), layout(own, k, m, k)
    of_out = layout("fp32" if keeps_sums else own, n, m, out_stride)
    handle, best, found = _handle(device), _Heuristic(), c_int()
    like = _operation(ALIGNMENT * has_bias)  # of the bias's address, only the alignment counts
    layouts, answer = (of_b, of_a, of_out, of_out), (1, byref(best), byref(found))
    _call(CompileError, "MatmulAlgoGetHeuristic", handle, like, *layouts, _preference(), *answer)
    if not found.value:
        raise CompileError(f"cuBLASLt has no algorithm with fp32 sums for {gemm}")
    alpha, zero = byref(c_float(gain)), byref(c_float(0))

    def multiply(a: torch.Tensor, b: int, out: int, bias: int) -> None:
        if not driver.thread.__dict__:
            driver.adopt_thread(device)
        operation = _operation(bias) if has_bias else like
        workspace = a.new_empty(best.workspace_bytes, dtype=torch.uint8)
        operands = alpha, c_void_p(b), of_b, c_void_p(a.data_ptr()), of_a
        results = zero, *(c_void_p(out), of_out) * 2
        scratch = c_void_p(workspace.data_ptr()), c_size_t(best.workspace_bytes)
        stream = c_void_p(torch._C._cuda_getCurrentRawStream(device))
        # The algorithm may not fit this call's context. Nothing reads `out`, so another kernel can take over.
        _call(
            LaunchRefused, "Matmul", handle, operation, *operands, *results, best.algorithm, *scratch, stream
        )

    return multiply


def version() -> str:
    return f"cuBLASLt {_library().cublasLtGetVersion()}"


def _preference() -> _Opaque:
    """Admits the algorithms that add the parts of a split K in fp32."""
    preference = _describe("MatmulPreference")
    _set("MatmulPreference", preference, _PREF_MAX_WORKSPACE_BYTES, c_size_t(MAX_WORKSPACE_BYTES))
    _set("MatmulPreference", preference, _PREF_REDUCTION_SCHEME_MASK, c_int(_REDUCTION_SCHEME_COMPUTE_TYPE))
    for attribute in _PREF_MIN_ALIGNMENT_BYTES.values():
        _set("MatmulPreference", preference, attribute, c_int(ALIGNMENT))
    return preference


def _operation(bias_address: int) -> _Opaque:
    operation = _describe("MatmulDesc", _COMPUTE_32F, _TYPES["fp32"])
    _set("MatmulDesc", operation, _DESC_TRANSA, c_int(_OP_T))
    if bias_address:
        _set("MatmulDesc", operation, _DESC_EPILOGUE, c_int(_EPILOGUE_BIAS))
        _set("MatmulDesc", operation, _DESC_BIAS_POINTER, c_void_p(bias_address))
    return operation


def _describe(kind: str, *arguments: object) -> _Opaque:
    """In memory of our own, as the header's inline Init functions do it, so that nothing needs destroying."""
    memory = (ctypes.c_uint64 * 64)()  # more than any release's descriptors take
    _call(CompileError, f"{kind}Init_internal", memory, c_size_t(ctypes.sizeof(memory)), *arguments)
    return memory


def _set(kind: str, descriptor: _Opaque, attribute: int, value: c_int | c_size_t | c_void_p) -> None:
    size = c_size_t(ctypes.sizeof(value))
    _call(CompileError, f"{kind}SetAttribute", descriptor, attribute, byref(value), size)


@functools.cache
def _handle(device: int) -> c_void_p:
    handle = c_void_p()
    with driver.in_primary_context(device):  # which outlives any green context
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
