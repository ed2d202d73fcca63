"""FP8 on the kernels for few tokens, and the launch that `quantize_a` needs before them."""

from typing import Any, NamedTuple

import torch

from gemmcore import Dim, GemmSpec, Kernel, Launch, Problem, Quantized, Target
from gemmcore.backends.rocm.kernels import gemm, skinny, split_k
from gemmcore.backends.rocm.runtime.launch import launcher
from gemmcore.backends.rocm.runtime.program import WAVE_SIZE, Program
from gemmcore.formats._codec import encoded
from gemmcore.formats._names import Format


def _sibling(problem: Problem) -> Kernel:
    return skinny.KERNEL if skinny.KERNEL.support.m.admits(problem.m) else split_k.KERNEL


class Config(NamedTuple):
    product: skinny.Config | split_k.Config
    a_format: str
    """Floats have a launch of their own first."""

    def program(self) -> Program:
        return self.product.program()


def choose_config(problem: Problem, target: Target) -> Config:
    choose = skinny.choose_config if _sibling(problem) is skinny.KERNEL else split_k.choose_config
    return Config(choose(problem, target), problem.a.format)


def quantizer_program(source_format: str, fp8_format: str) -> Program:
    text = gemm.source("quantize_rows", source_format, kFnuz=fp8_format.endswith("fnuz"))
    return Program(text, "quantize_rows", WAVE_SIZE, "PqPPi")


def quantizing(multiply: Launch, problem: Problem, target: Target) -> Launch:
    """With `quantize_a` done first. The quantiser is ours where `a` has the aligned rows that it needs."""
    name, a = problem.quantize_a, problem.a
    if name is None:
        return multiply
    rows = a.layout in ("packed", "row") and a.alignment == 16 and problem.k % 8 == 0
    fits = rows and name != "int8" and a.format != "fp32" and not problem.batch and problem.m < 2**26
    start = launcher(quantizer_program(a.format, name), target, [problem.m]) if fits else None

    def quantizer(x: torch.Tensor, into: Quantized, _: object) -> None:
        assert start
        start(x, x.stride(0), into.data, into.scale, problem.k)

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        multiply(spec.replace(a=encoded(spec.a, name, "row", "even", quantizer if fits else None)), out)

    return launch


def build(problem: Problem, target: Target) -> Launch:
    return quantizing(_sibling(problem).build(problem, target), problem, target)


def clauses(operands: Format) -> dict[str, Any]:
    """Of the `Support` of every FP8 kernel."""
    return {
        "formats": tuple((operands, operands, result) for result in ("bf16", "fp16")),
        "fp16_sums": False,
        "a_scales": ("tensor", "row"),
        "b_scales": ("tensor", "row"),
        "quantizes": ("fp16", "bf16"),
    }


def _kernel(name: str, operands: Format, archs: tuple[str, ...], summary: str) -> Kernel:
    k = Dim(max=2**29, multiple_of=16)
    return gemm.kernel(name, 16, 60, summary, choose_config, build, archs=archs, k=k, **clauses(operands))


E4M3 = _kernel(
    "rocm.skinny_fp8",
    "fp8_e4m3",
    ("gfx942", "gfx950"),
    "rocm.skinny and rocm.split_k on FP8 matrix instructions. On gfx942 the codes become fnuz in registers.",
)
FNUZ = _kernel("rocm.skinny_fnuz", "fp8_e4m3fnuz", ("gfx942",), "The same for gfx942's own FP8.")
