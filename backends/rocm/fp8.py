"""FP8 on the kernels for few tokens, and the launch that `quantize_a` needs before them."""

from typing import NamedTuple

import torch

from gemmcore import Dim, GemmSpec, Kernel, Launch, Problem, Target
from gemmcore._formats import DTYPES, Format
from gemmcore._quantized import assembled
from gemmcore.backends.rocm import gemm, skinny, split_k
from gemmcore.backends.rocm.launch import launcher
from gemmcore.backends.rocm.program import WAVE_SIZE, Program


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


def build(problem: Problem, target: Target) -> Launch:
    multiply, name = _sibling(problem).build(problem, target), problem.quantize_a
    if name is None:
        return multiply
    quantize = launcher(quantizer_program(problem.a.format, name), target, [problem.m])

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        a = spec.a
        data, scale = a.new_empty(a.shape, dtype=DTYPES[name]), a.new_empty(problem.m, 1, dtype=torch.float32)
        quantize(a, a.stride(0), data, scale, problem.k)
        multiply(GemmSpec(assembled(data, scale, name, "row"), spec.b, spec.bias), out)

    return launch


def _kernel(name: str, operands: Format, archs: tuple[str, ...], summary: str) -> Kernel:
    return gemm.kernel(
        name,
        16,
        60,
        summary,
        choose_config,
        build,
        archs=archs,
        formats=tuple((operands, operands, result) for result in ("bf16", "fp16")),
        k=Dim(max=2**29, multiple_of=16),
        fp16_sums=False,
        a_scales=("tensor", "row"),
        b_scales=("tensor", "row"),
        quantizes=("fp16", "bf16"),
    )


E4M3 = _kernel(
    "rocm.skinny_fp8",
    "fp8_e4m3",
    ("gfx942", "gfx950"),
    "rocm.skinny and rocm.split_k on FP8 matrix instructions. On gfx942 the codes become fnuz in registers.",
)
FNUZ = _kernel("rocm.skinny_fnuz", "fp8_e4m3fnuz", ("gfx942",), "The same for gfx942's own FP8.")
