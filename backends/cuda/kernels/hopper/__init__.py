"""The wgmma kernels, for aligned operands on Hopper. csrc_cuda/hopper/hopper.cu says how they work.

A problem becomes a launch in steps, each with a module:

    candidates  the configs that could take it
    config      what each of those compiles to, and its storage: shared memory and registers
    estimate    how long each would take
    choice      the quickest config and number of splits, and maybe others for the last wave
    pipeline    how that one uses its shared memory and L2
    launch      the grid, the TMA descriptors and the other arguments
"""

from collections.abc import Sequence

import torch

from gemmcore import Access, Dim, GemmSpec, Launch, Problem, Support, Target
from gemmcore.backends.cuda.archs import ARCHITECTURES, MAX_CLUSTER
from gemmcore.backends.cuda.kernels import recipes, scheduler
from gemmcore.backends.cuda.kernels.family import Family, fuses_whole_groups
from gemmcore.backends.cuda.kernels.hopper import launch
from gemmcore.backends.cuda.kernels.hopper.choice import Plan, plans
from gemmcore.backends.cuda.kernels.hopper.config import Config
from gemmcore.backends.cuda.kernels.hopper.pipeline import Pipeline
from gemmcore.backends.cuda.runtime import RUN_ON_HOPPER
from gemmcore.formats import FLOATS
from gemmcore.plugin import folding_tokens, own_or_fp32

BATCH_DIMS = 1  # that one launch takes


def config(problem: Problem, target: Target) -> Config:
    return plans(problem, target)[0].config


def estimate_us(problem: Problem, target: Target) -> float:
    return sum(each.time_us for each in plans(problem, target))


def build(problem: Problem, target: Target) -> Launch:
    return build_plans(plans(problem, target), problem, target)


def build_plans(chosen: Sequence[Plan], problem: Problem, target: Target) -> Launch:
    launches = [launch.build(each, Pipeline.of(each, problem, target), problem, target) for each in chosen]

    def in_turn(spec: GemmSpec, out: torch.Tensor) -> None:
        for each in launches:
            each(spec, out)

    return folding_tokens(launches[0] if len(launches) == 1 else in_turn)


def fuses_gate(problem: Problem) -> bool:
    """A column-major b comes in boxes that cannot hold two sides."""
    return fuses_whole_groups(problem) and (problem.gated, problem.b.layout) != ("halves", "column")


FAMILY = Family(config, estimate_us, build, BATCH_DIMS, fuses_gate)
_SIZE = Dim(max=scheduler.MAX_SIZE)
DENSE = Support(
    archs=tuple(arch for arch, row in ARCHITECTURES.items() if row.wgmma),
    formats=own_or_fp32("fp16", "bf16"),
    m=_SIZE,
    n=_SIZE,
    k=_SIZE.replace(multiple_of=8),  # TMA takes rows of whole 16-byte vectors
    batch_dims=None,
    a=recipes.ROWS,
    b=Access(layouts=("packed", "row", "column")),
    out=Access.any(),
    bias=Access.any(),
    bias_formats=FLOATS,
    fp16_sums=True,
    split_k=Dim(max=MAX_CLUSTER),
    epilogues=True,
    gated=recipes.GATED,
    ready=True,
    batch_invariant=True,
    kinds=("gemm", "grouped"),
    groups=Dim(max=scheduler.MAX_GROUPS),
)
QUANTIZED = recipes.quantized(
    DENSE,
    # FP8 tensor cores are not exact enough for an fp32 result.
    tuple(
        row
        for row in recipes.formats(recipes.WEIGHTS, recipes.BOTH)
        if row != ("fp8_e4m3", "fp8_e4m3", "fp32")
    ),
    allowances=("fp8_accumulation", "rounded_weights"),
)
_INT8 = DENSE.replace(
    formats=(("int8", "int8", "int32"),),
    k=_SIZE.replace(multiple_of=16),
    b=recipes.ROWS,
    bias_formats=(),
    fp16_sums=False,
    gated=(),
    kinds=("gemm",),  # with groups, ptxas serialises its wgmma
)
KERNELS = tuple(
    FAMILY.kernel(name, support, 40, summary, (RUN_ON_HOPPER,))
    for name, support, summary in (
        ("cuda.hopper", DENSE, "Any M on Hopper: persistent and warp-specialised, with wgmma fed by TMA."),
        ("cuda.hopper_int8", _INT8, "cuda.hopper for int8, which wgmma cannot transpose."),
        (
            "cuda.hopper_quant",
            QUANTIZED,
            "cuda.hopper, with FP8 and int8 on their own tensor cores, or weights decoded in registers.",
        ),
    )
)
