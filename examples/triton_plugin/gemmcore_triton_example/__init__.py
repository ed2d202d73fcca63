"""A gemmcore plugin with one Triton kernel. With TRITON_INTERPRET=1 it runs on the CPU instead."""

import contextlib
import importlib.util
import os
import threading

import torch

from gemmcore import (
    Access,
    BackendUnavailableError,
    Dim,
    GemmSpec,
    Kernel,
    Launch,
    Problem,
    Support,
    Target,
    Verified,
    hookimpl,
)

ROWS = Access(layouts=("packed", "row"), alignment=2)

SUPPORT = Support(
    archs=("sm_80+",),
    formats=(("fp16", "fp16", "fp16"), ("bf16", "bf16", "bf16")),
    m=Dim(max=256),
    a=ROWS,
    b=ROWS,
    out=ROWS,
    bias=Access(layouts=("vector",), alignment=2),
)

# The interpreter has no bf16 arithmetic, and is not safe for threads.
INTERPRETED = SUPPORT.replace(archs=("cpu",), formats=SUPPORT.formats[:1])
INTERPRETER_LOCK = threading.Lock()


def choose_tile(problem: Problem, target: Target) -> tuple[int, int, int]:
    return 16 if problem.m <= 16 else 64, 64, 128


def build(problem: Problem, target: Target) -> Launch:
    from gemmcore_triton_example.kernel import matmul

    m, n, k = problem.m, problem.n, problem.k
    tile_m, tile_n, tile_k = choose_tile(problem, target)
    grid = (-(-n // tile_n), -(-m // tile_m))

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        strides = spec.a.stride(0), spec.b.stride(0), out.stride(0)
        with INTERPRETER_LOCK if target.arch == "cpu" else contextlib.nullcontext():
            matmul[grid](spec.a, spec.b, spec.bias, out, m, n, k, *strides, tile_m, tile_n, tile_k)

    return launch


def check_available() -> None:
    if importlib.util.find_spec("triton") is None:
        raise BackendUnavailableError("Triton is not installed. Run `pip install triton`.")


@hookimpl
def gemmcore_kernels() -> list[Kernel]:
    kernel = Kernel(
        "example.triton",
        INTERPRETED if os.environ.get("TRITON_INTERPRET") == "1" else SUPPORT,
        build,
        priority=100,  # above every built-in kernel
        summary="A plain tiled GEMM in Triton.",
        config=choose_tile,
        check_available=check_available,
        verified=(Verified("sm_90", "hardware", "H100"),),
    )
    return [kernel]
