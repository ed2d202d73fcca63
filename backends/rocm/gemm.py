"""What the ROCm kernels share: their first arguments (csrc_hip/gemm.h), and all of their `Support` but M."""

from collections.abc import Callable, Hashable

import torch

from gemmcore import Access, Dim, GemmSpec, Kernel, Launch, Problem, Support, Target, Verified
from gemmcore._formats import FLOATS, own_or_fp32
from gemmcore.backends.rocm.launch import check_available
from gemmcore.backends.rocm.program import SOURCES, WAVE_SIZE, Argument, Program
from gemmcore.jit.sources import read_source

ARCHS = ("gfx90a", "gfx942", "gfx950")
PARAMETERS = "Pq Pq Pqqi Pqqi iii"
FORMAT_CODES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}


def program(
    entry: str, waves: int, own_parameters: str, operand_format: str = "", **constants: int
) -> Program:
    """The kernel in the file of that name, after the config that it expects."""
    config = [f"constexpr int {name} = {value};\n" for name, value in constants.items()]
    if operand_format:
        config.append(f"using Format = struct {operand_format.capitalize()};\n")
    source = "".join(config) + read_source(SOURCES, f"{entry}.hip")
    return Program(source, entry, waves * WAVE_SIZE, f"{PARAMETERS} {own_parameters}")


def arguments(spec: GemmSpec, out: torch.Tensor) -> tuple[Argument, ...]:
    a, b, bias = spec.a, spec.b, spec.bias
    # A vector has no row stride: every row reads the same values.
    bias_matrix: tuple[Argument, ...] = (
        (None, 0, 0, 0) if bias is None else (bias, *(0, *bias.stride())[-2:], FORMAT_CODES[bias.dtype])
    )
    result: tuple[Argument, ...] = out, *out.stride(), FORMAT_CODES[out.dtype]
    return a, a.stride(0), b, b.stride(0), *result, *bias_matrix, a.shape[0], *b.shape


def kernel(
    name: str,
    max_m: int,
    priority: int,
    summary: str,
    config: Callable[[Problem, Target], Hashable],
    build: Callable[[Problem, Target], Launch],
) -> Kernel:
    rows = Access(layouts=("packed", "row"))
    support = Support(
        archs=ARCHS,
        formats=own_or_fp32("fp16", "bf16"),
        m=Dim(max=max_m),
        n=Dim(max=2**27),  # a grid has fewer than 2^32 threads
        k=Dim(max=2**29, multiple_of=8),  # indices within a dimension are 32-bit; offsets are 64-bit
        a=rows,
        b=rows,
        out=Access.any(),
        bias=Access.any(),
        bias_formats=FLOATS,
        fp16_sums=True,
    )
    verified = tuple(
        Verified(arch, "simulated", "its machine code is compiled and inspected") for arch in ARCHS
    )
    return Kernel(
        name,
        support,
        build,
        priority,
        summary=summary,
        config=config,
        check_available=check_available,
        verified=verified,
    )
