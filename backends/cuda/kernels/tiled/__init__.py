"""The mma.sync kernels: any sizes and layouts. csrc_cuda/tiled/tiled.cu says how they work.

A problem becomes a launch in steps, each with a module:

    candidates  the tiles that could take it
    config      what one of those compiles to
    choice      how long each would take, and the quickest tile and number of splits
    launch      the grid, the arguments, and split-K's second pass
"""

import functools

import torch

from gemmcore import (
    Access,
    Dim,
    GemmSpec,
    Launch,
    Problem,
    Support,
    Target,
)
from gemmcore.backends.cuda.kernels import recipes, scheduler
from gemmcore.backends.cuda.kernels.family import Family, verified_from_ampere
from gemmcore.backends.cuda.kernels.second_pass import BATCH_DIMS
from gemmcore.backends.cuda.kernels.tiled import launch
from gemmcore.backends.cuda.kernels.tiled.choice import flipped, plan
from gemmcore.backends.cuda.kernels.tiled.config import Config
from gemmcore.formats import FLOATS
from gemmcore.plugin import own_or_fp32


def estimate_us(turing: bool, problem: Problem, target: Target) -> float:
    return plan(turing, problem, target).time_us


def config(turing: bool, problem: Problem, target: Target) -> Config:
    return plan(turing, problem, target).config


def build(turing: bool, problem: Problem, target: Target) -> Launch:
    chosen, as_run = plan(turing, problem, target), flipped(problem)
    start = launch.build(chosen.config, chosen.splits, as_run, target)

    def start_flipped(spec: GemmSpec, out: torch.Tensor) -> None:
        bias = None if spec.bias is None else spec.bias.expand(out.shape).mT
        start(spec.replace(a=spec.b, b=spec.a, bias=bias), out.mT)

    return start if as_run is problem else start_flipped


def fuses_gate(problem: Problem) -> bool:
    """Two halves make one tile only if their rows are its lines."""
    return problem.gated != "halves" or not (problem.fused_b or problem.b.layout == "column")


def family(turing: bool) -> Family:
    return Family(
        functools.partial(config, turing),
        functools.partial(estimate_us, turing),
        functools.partial(build, turing),
        BATCH_DIMS,
        fuses_gate,
    )


_SIZE = Dim(max=scheduler.MAX_SIZE)
_INT8 = ("int8", "int8", "int32")
SUPPORT = Support(
    archs=("sm_80+",),
    formats=(*own_or_fp32("fp16", "bf16"), _INT8),
    m=_SIZE,
    n=_SIZE,
    k=_SIZE,
    a=Access.any(),
    b=Access.any(),
    out=Access.any(),
    bias=Access.any(),
    batch_dims=None,
    bias_formats=FLOATS,
    fp16_sums=True,
    split_k=Dim(),
    epilogues=True,
    gated=recipes.GATED,
    fused_operands=True,
    batch_invariant=True,
    kinds=("gemm", "grouped"),
    groups=Dim(max=scheduler.MAX_GROUPS),
)
FAMILY = family(turing=False)
KERNELS = (
    FAMILY.kernel(
        "cuda.tiled",
        SUPPORT,
        30,
        "Any sizes and layouts on Ampere and later: cp.async, ldmatrix and mma.sync.",
        verified_from_ampere(),
    ),
    FAMILY.kernel(
        "cuda.tiled_int8",
        recipes.quantized(
            SUPPORT,
            recipes.formats((), ["int8"]),
            b=recipes.ROWS,
            a_scales=recipes.UNBLOCKED,
            b_scales=recipes.UNBLOCKED,
            a_scale_kinds=("row", "tensor", "static"),
            weight_only=(),
        ),
        29,
        "cuda.tiled for int8 with per-token and per-channel scales (W8A8).",
        verified_from_ampere(),
    ),
    family(turing=True).kernel(
        "cuda.tiled_sm75",
        SUPPORT.replace(archs=("sm_75+",), formats=(*own_or_fp32("fp16"), _INT8), fused_operands=False),
        20,
        "cuda.tiled with only Turing's instructions, which have no bf16.",
        verified_from_ampere(cp_async=False),
    ),
)
