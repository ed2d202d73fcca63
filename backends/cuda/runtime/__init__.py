"""Compiles, loads and launches CUDA kernels."""

from gemmcore.backends.cuda.runtime.compiler import RUN_ON_HOPPER, check_available, compile_cubin
from gemmcore.backends.cuda.runtime.launch import launcher
from gemmcore.backends.cuda.runtime.program import Program, include
from gemmcore.backends.cuda.runtime.ready import leaving_room
from gemmcore.backends.cuda.runtime.tma import tensor_map

__all__ = [
    "RUN_ON_HOPPER",
    "Program",
    "check_available",
    "compile_cubin",
    "include",
    "launcher",
    "leaving_room",
    "tensor_map",
]
