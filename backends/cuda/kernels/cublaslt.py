"""NVIDIA's library at its full speed: the cuBLASLt that torch has loaded, called directly.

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
    Access,
    BackendUnavailableError,
    CompileError,
    Dim,
    GemmError,
    GemmSpec,
    Kernel,
    Launch,
    Problem,
    Support,
    Target,
    Verified,
)
from gemmcore.backends.cuda.kernels import library_costs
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


class _Layouts(NamedTuple):
    """The library's matrices are column-major, so it computes out.T = b @ a.T."""

    b: _Opaque
    a: _Opaque
    out: _Opaque

    @classmethod
    def of(cls, problem: Problem) -> "_Layouts":
        def layout(rows: int, columns: int) -> _Opaque:
            return _describe("MatrixLayout", _TYPES[problem.a.format], *map(c_int64, (rows, columns, rows)))

        m, n, k = problem.m, problem.n, problem.k
        return cls(b=layout(k, n), a=layout(k, m), out=layout(n, m))


def build(problem: Problem, target: Target) -> Launch:
    device = torch.cuda.current_device()
    handle, layouts, unbiased = _handle(device), _Layouts.of(problem), _operation(None)
    best = _best_algorithm(handle, problem, layouts)
    one, zero = byref(c_float(1)), byref(c_float(0))

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        if not driver.thread.__dict__:
            driver.adopt_thread(device)
        operation = unbiased if spec.bias is None else _operation(spec.bias.data_ptr())
        workspace = out.new_empty(best.workspace_bytes, dtype=torch.uint8)
        factors = one, _pointer(spec.b), layouts.b, _pointer(spec.a), layouts.a
        results = zero, *(_pointer(out), layouts.out) * 2
        scratch = _pointer(workspace), c_size_t(best.workspace_bytes)
        stream = c_void_p(torch._C._cuda_getCurrentRawStream(device))
        # The algorithm may not fit this call's context. Nothing reads `out`, so another kernel can take over.
        _call(
            LaunchRefused, "Matmul", handle, operation, *factors, *results, best.algorithm, *scratch, stream
        )

    return launch


def _best_algorithm(handle: c_void_p, problem: Problem, layouts: _Layouts) -> _Heuristic:
    best, found = _Heuristic(), c_int()
    operation = _operation(problem.bias.alignment if problem.bias else None)  # only its alignment counts
    query = handle, operation, *layouts, layouts.out, _preference(), 1, byref(best), byref(found)
    _call(CompileError, "MatmulAlgoGetHeuristic", *query)
    if not found.value:
        raise CompileError(f"cuBLASLt has no algorithm with fp32 sums for {problem}")
    return best


def _preference() -> _Opaque:
    """Admits the algorithms that add the parts of a split K in fp32."""
    preference = _describe("MatmulPreference")
    _set("MatmulPreference", preference, _PREF_MAX_WORKSPACE_BYTES, c_size_t(MAX_WORKSPACE_BYTES))
    _set("MatmulPreference", preference, _PREF_REDUCTION_SCHEME_MASK, c_int(_REDUCTION_SCHEME_COMPUTE_TYPE))
    for attribute in _PREF_MIN_ALIGNMENT_BYTES.values():
        _set("MatmulPreference", preference, attribute, c_int(ALIGNMENT))
    return preference


def _operation(bias_address: int | None) -> _Opaque:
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


def _pointer(tensor: torch.Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())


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
    estimate=library_costs.cublaslt_us,
)
