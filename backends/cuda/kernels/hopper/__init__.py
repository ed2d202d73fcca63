"""The wgmma kernels, for aligned operands on Hopper. csrc_cuda/hopper/hopper.cu says how they work.

A problem becomes a launch in steps, each with a module:

    candidates  the configs that could take it
    config      what each of those compiles to, and its storage: shared memory and registers
    estimate    how long each would take
    choice      the quickest config and number of splits
    pipeline    how that one uses its shared memory and L2
    launch      the grid, the TMA descriptors and the other arguments
"""

import functools

from gemmcore import Access, Dim, Kernel, Launch, Problem, Support, Target
from gemmcore.backends.cuda.archs import ARCHITECTURES, MAX_CLUSTER
from gemmcore.backends.cuda.kernels import costs, scheduler
from gemmcore.backends.cuda.kernels.hopper import launch
from gemmcore.backends.cuda.kernels.hopper.choice import plan
from gemmcore.backends.cuda.kernels.hopper.pipeline import Pipeline
from gemmcore.backends.cuda.runtime import RUN_ON_HOPPER, check_available
from gemmcore.formats import FLOATS
from gemmcore.plugin import FormatRow, by_members, member, own_or_fp32

BATCH_DIMS = 1  # that one launch takes


def estimate_us(problem: Problem, target: Target) -> float:
    return costs.launches_us(problem, BATCH_DIMS, plan(member(problem, BATCH_DIMS), target).time_us)


def build(problem: Problem, target: Target) -> Launch:
    chosen = plan(problem, target)
    return launch.build(chosen, Pipeline.of(chosen, problem, target), problem, target)


def _kernel(name: str, summary: str, formats: tuple[FormatRow, ...], *, floats: bool) -> Kernel:
    rows, size = Access(layouts=("packed", "row")), Dim(max=scheduler.MAX_SIZE)
    support = Support(
        archs=tuple(arch for arch, row in ARCHITECTURES.items() if row.wgmma),
        formats=formats,
        m=size,
        n=size,
        k=size.replace(multiple_of=8 if floats else 16),  # TMA takes rows of whole 16-byte vectors
        batch_dims=None,
        a=rows,
        b=Access(layouts=("packed", "row", "column")) if floats else rows,
        out=Access.any(),
        bias=Access.any(),
        bias_formats=FLOATS if floats else (),
        fp16_sums=floats,
        split_k=Dim(max=MAX_CLUSTER),
        epilogues=True,
        ready=True,
        batch_invariant=True,
    )
    return Kernel(
        name,
        support,
        functools.partial(by_members, build, BATCH_DIMS),
        priority=40,
        summary=summary,
        config=lambda problem, target: plan(member(problem, BATCH_DIMS), target).config,
        check_available=check_available,
        precompiles=True,
        estimate=estimate_us,
        verified=(RUN_ON_HOPPER,),
    )


FLOAT = _kernel(
    "cuda.hopper",
    "Any M on Hopper: persistent and warp-specialised, with wgmma fed by TMA.",
    own_or_fp32("fp16", "bf16"),
    floats=True,
)
INT8 = _kernel(
    "cuda.hopper_int8",
    "cuda.hopper for int8, which wgmma cannot transpose.",
    (("int8", "int8", "int32"),),
    floats=False,
)
