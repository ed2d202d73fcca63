"""The mma.sync kernels: any sizes and layouts. csrc_cuda/tiled/tiled.cu says how they work.

A problem becomes a launch in steps, each with a module:

    candidates  the tiles that could take it
    config      what one of those compiles to
    choice      how long each would take, and the quickest tile and number of splits
    launch      the grid, the arguments, and split-K's second pass
"""

import functools

import torch

from gemmcore import Access, Dim, GemmSpec, Kernel, Launch, Problem, Support, Target, Verified
from gemmcore.backends.cuda.archs import ARCHITECTURES
from gemmcore.backends.cuda.kernels import costs, scheduler
from gemmcore.backends.cuda.kernels.tiled import launch
from gemmcore.backends.cuda.kernels.tiled.choice import flipped, plan
from gemmcore.backends.cuda.kernels.tiled.config import BATCH_DIMS
from gemmcore.backends.cuda.runtime import RUN_ON_HOPPER, check_available
from gemmcore.formats import FLOATS
from gemmcore.plugin import by_members, member, own_or_fp32


def estimate_us(turing: bool, problem: Problem, target: Target) -> float:
    return costs.launches_us(problem, BATCH_DIMS, plan(turing, member(problem, BATCH_DIMS), target).time_us)


def build(turing: bool, problem: Problem, target: Target) -> Launch:
    chosen, as_run = plan(turing, problem, target), flipped(problem)
    start = launch.build(chosen.config, chosen.splits, as_run, target)

    def start_flipped(spec: GemmSpec, out: torch.Tensor) -> None:
        bias = None if spec.bias is None else spec.bias.expand(out.shape).mT
        start(spec.replace(a=spec.b, b=spec.a, bias=bias), out.mT)

    return start if as_run is problem else start_flipped


def _kernel(name: str, summary: str, *, turing: bool, priority: int, note: str) -> Kernel:
    floats = own_or_fp32("fp16") if turing else own_or_fp32("fp16", "bf16")
    anything, size = Access.any(), Dim(max=scheduler.MAX_SIZE)
    support = Support(
        archs=("sm_75+" if turing else "sm_80+",),
        formats=(*floats, ("int8", "int8", "int32")),
        m=size,
        n=size,
        k=size,
        a=anything,
        b=anything,
        out=anything,
        bias=anything,
        batch_dims=None,
        bias_formats=FLOATS,
        fp16_sums=True,
        split_k=Dim(),
        epilogues=True,
        fused_operands=not turing,
        batch_invariant=True,
    )
    meant_for = (arch for arch, row in ARCHITECTURES.items() if row.cp_async != turing)
    compiled = (Verified(arch, "compiled", note) for arch in meant_for if arch != RUN_ON_HOPPER.arch)
    return Kernel(
        name,
        support,
        functools.partial(by_members, functools.partial(build, turing), BATCH_DIMS),
        priority,
        summary=summary,
        config=lambda problem, target: plan(turing, member(problem, BATCH_DIMS), target).config,
        check_available=check_available,
        precompiles=True,
        estimate=functools.partial(estimate_us, turing),
        verified=(RUN_ON_HOPPER, *compiled),
    )


AMPERE = _kernel(
    "cuda.tiled",
    "Any sizes and layouts on Ampere and later: cp.async, ldmatrix and mma.sync.",
    turing=False,
    priority=30,
    note="its configs are among those run on sm_90",
)
TURING = _kernel(
    "cuda.tiled_sm75",
    "cuda.tiled with only Turing's instructions, which have no bf16.",
    turing=True,
    priority=20,
    note="its configs are those run on sm_90",
)
