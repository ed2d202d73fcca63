"""FP8 W8A8 for few tokens, on the skinny and the split-K kernel."""

from typing import Any, NamedTuple

from gemmcore import Dim, Kernel, Launch, Problem, Target
from gemmcore.backends.rocm.archs import archs_where
from gemmcore.backends.rocm.formats import FORMATS, SIXTEEN_BIT
from gemmcore.backends.rocm.kernels import common, skinny, split_k
from gemmcore.backends.rocm.kernels.quantizer import quantizing
from gemmcore.backends.rocm.runtime.program import Program


class Config(NamedTuple):
    product: skinny.Config | split_k.Config
    a_format: str
    """Floats have a launch of their own first."""

    def program(self) -> Program:
        return self.product.program()


def _is_skinny(problem: Problem) -> bool:
    return problem.m <= skinny.MAX_TOKENS


def choose_config(problem: Problem, target: Target) -> Config:
    choose = skinny.choose_config if _is_skinny(problem) else split_k.choose_config
    return Config(choose(problem, target), problem.a.format)


def build(problem: Problem, target: Target) -> Launch:
    multiply = (skinny.build if _is_skinny(problem) else split_k.build)(problem, target)
    return quantizing(multiply, problem, target)


def estimate(problem: Problem, target: Target) -> float:
    return (skinny.estimate if _is_skinny(problem) else split_k.estimate)(problem, target)


def clauses(format: str) -> dict[str, Any]:
    """What the `Support` of every FP8 kernel says. OCP's codes can become fnuz, but not the reverse."""
    return {
        "archs": archs_where(lambda row: row.fp8 in (FORMATS[format].fp8, "fnuz")),
        "formats": tuple((format, format, result) for result in ("bf16", "fp16")),
        "fp16_sums": False,
        "a_scales": ("tensor", "row"),
        "b_scales": ("tensor", "row"),
        "quantizes": SIXTEEN_BIT,
    }


def _kernel(name: str, format: str, summary: str) -> Kernel:
    return common.kernel(
        name,
        summary,
        priority=60,
        config=choose_config,
        build=build,
        estimate=estimate,
        m=Dim(max=common.TILE),
        k=Dim(max=common.MAX_SIZE, multiple_of=common.VECTOR_BYTES),
        **clauses(format),
    )


E4M3 = _kernel(
    "rocm.skinny_fp8",
    "fp8_e4m3",
    "rocm.skinny and rocm.split_k on FP8 matrix instructions. On gfx942 the codes become fnuz in registers.",
)
FNUZ = _kernel("rocm.skinny_fnuz", "fp8_e4m3fnuz", "rocm.skinny_fp8 for gfx942's own FP8 (fnuz).")
