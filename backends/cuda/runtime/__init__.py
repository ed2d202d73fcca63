"""Compiles, loads and launches CUDA kernels."""

from gemmcore.backends.cuda.runtime.compiler import RUN_ON_HOPPER, check_available, compile_cubin
from gemmcore.backends.cuda.runtime.driver import launcher, tensor_map
from gemmcore.backends.cuda.runtime.program import Program, include

__all__ = [
    "RUN_ON_HOPPER",
    "Program",
    "check_available",
    "compile_cubin",
    "include",
    "launcher",
    "tensor_map",
]
