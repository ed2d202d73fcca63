"""What the ROCm kernels share: their first arguments (csrc_hip/gemm.h), and most of their `Support`."""

from collections.abc import Callable, Hashable, Iterable

import torch

from gemmcore import Access, Dim, GemmSpec, Kernel, Launch, Problem, Quantized, Support, Target, Verified
from gemmcore.backends.rocm.runtime.launch import check_available
from gemmcore.backends.rocm.runtime.program import SOURCES, WAVE_SIZE, Argument, Program
from gemmcore.formats._codec import MX_HEADROOM
from gemmcore.formats._names import FLOATS, own_or_fp32
from gemmcore.formats._quantized import Matrix, stored
from gemmcore.jit.functions import PLAIN, Functions
from gemmcore.jit.sources import read_source

ARCHS = ("gfx90a", "gfx942", "gfx950")
MATRIX = "Pqqqi|"
FORMAT_CODES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}
ROWS = "{Pq} {Pq} i"
"""What follows the result in GEMM_PARAMETERS."""

Arguments = Callable[[GemmSpec, torch.Tensor], tuple[Argument, ...]]


def source(entry: str, operand_format: str, functions: Functions = PLAIN, **constants: int) -> str:
    """The kernel in the file of that name, after the config that it expects."""
    config = [f"constexpr int {name} = {value:d};\n" for name, value in constants.items()]
    config.append(f"using Format = struct {operand_format.removeprefix('fp8_').capitalize()};\n")
    return "".join(config) + functions.source() + read_source(SOURCES, f"{entry}.hip")


def program(
    entry: str, waves: int, own_parameters: str, operand_format: str, functions: Functions, **constants: int
) -> Program:
    """Its first parameter is a Result. The waves are of 64."""
    text = source(entry, operand_format, functions, **{"kScaled": operand_format not in FLOATS} | constants)
    result_layout = MATRIX * (2 + functions.counts()[0]) + "Pqq Pqq f ii"
    return Program(text, entry, waves * WAVE_SIZE, f"{{{result_layout}}} {own_parameters}")


def length(problem: Problem) -> int:
    """K as the kernels count it: FP8 goes in pairs."""
    return problem.k // 2 if problem.b.format.startswith("fp8") else problem.k


def result(problem: Problem, target: Target) -> Arguments:
    operands = problem.formats[:2]
    if target.arch == "gfx950" and operands == ("mxfp4", "mxfp4"):
        gain = 1
    else:
        gain = MX_HEADROOM ** operands.count("mxfp4") * 2 ** (
            operands.count("fp8_e4m3") * (target.arch == "gfx942")
        )

    def of(spec: GemmSpec, out: torch.Tensor) -> tuple[Argument, ...]:
        tensors = out, spec.bias, *(spec.epilogue.tensors if spec.epilogue else ())
        return *matrices(tensors), *_scale(spec.a), *_scale(spec.b), gain, problem.m, problem.n

    return of


def arguments(problem: Problem, target: Target) -> Arguments:
    """GEMM_PARAMETERS."""
    first, k = result(problem, target), length(problem)
    return lambda spec, out: (*first(spec, out), *rows(spec.a), *rows(spec.b), k)


def rows(matrix: Matrix) -> tuple[Argument, ...]:
    tensor = stored(matrix)
    return tensor, tensor.stride(0) * tensor.itemsize // 2


def matrices(tensors: Iterable[torch.Tensor | None]) -> list[Argument]:
    """A dimension that a tensor lacks has a stride of 0."""
    fields: list[Argument] = []
    for each in tensors:
        fields += (
            (0,) * 5
            if each is None
            else (each, *(0, 0, *each.stride())[-3:], FORMAT_CODES.get(each.dtype, 0))
        )
    return fields


def _scale(matrix: Matrix) -> tuple[Argument, ...]:
    if not isinstance(matrix, Quantized) or not matrix.scaling:
        return None, 0, 0
    return matrix.scale, *((0, *matrix.scale.stride()[:-1])[-2:] if matrix.scaling == "row" else (0, 0))


def kernel(
    name: str,
    max_m: int,
    priority: int,
    summary: str,
    config: Callable[[Problem, Target], Hashable],
    build: Callable[[Problem, Target], Launch],
    **clauses: object,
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
        epilogues=True,
    ).replace(**clauses)
    verified = tuple(
        Verified(arch, "simulated", "its machine code is compiled and inspected") for arch in support.archs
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
        precompiles=True,
    )
