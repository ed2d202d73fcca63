"""The wgmma kernels, for aligned operands on Hopper. csrc_cuda/hopper/hopper.cu says how they work."""

import functools
import math

from gemmcore import Access, Dim, Kernel, Launch, Problem, Support, Target
from gemmcore.backends.cuda.kernels import costs, hopper_launch
from gemmcore.backends.cuda.kernels.hopper_launch import MAX_STAGES, Config, Schedule
from gemmcore.backends.cuda.kernels.hopper_tiles import plan
from gemmcore.backends.cuda.runtime.compiler import RUN_ON_HOPPER, check_available
from gemmcore.backends.cuda.runtime.driver import MAX_CLUSTER
from gemmcore.formats._names import FLOATS, Formats, own_or_fp32
from gemmcore.plugin import by_members, member

# Up to this M, all tiles that need a part of b are worked on at one time, so L2 need not keep it.
MAX_STREAMING_M = 512
# Of b, fetched into L2 while the previous kernel ends: what memory delivers in the gap between two kernels.
PREFETCH_BYTES = 48 * 1024
HOST_LAUNCH_US = 15


def schedule(config: Config, splits: int, problem: Problem, target: Target) -> Schedule:
    # An even number of tiles along M pairs up, and each pair loads its part of b once.
    paired = splits == 1 and not config.swapped and math.ceil(problem.m / config.rows) % 2 == 0
    paired &= (
        config.scheme.a != "e4m3" or config.columns <= 128
    )  # wider ones lose more by waiting for each other
    # Each stage costs a round of the barriers, which a small tile must share among several lines.
    room = config.lines_that_fit(splits, target)
    stage_lines = 4 if room >= 16 else 2 if room >= (6 if config.decodes else 8) else 1
    streams_b = problem.m <= MAX_STREAMING_M and not problem.ready_rows
    b_line_bytes = config.in_order(config.rows, config.columns)[1] * config.widths[1] * config.teams
    # In a batch, each b has its own a, and fetching ahead pays only where b is most of the traffic.
    prefetches = streams_b and (not problem.batch or 4 * problem.m <= problem.n)
    return Schedule(
        paired=paired,
        splits=splits,
        stage_lines=stage_lines,
        stages=min(MAX_STAGES, room // stage_lines),
        band=max(1, min(costs.BAND_ROWS, problem.ready_rows or costs.BAND_ROWS) // (config.rows << paired)),
        prefetch_lines=prefetches * PREFETCH_BYTES // b_line_bytes,
        b_policy=hopper_launch.EVICT_FIRST if streams_b else hopper_launch.EVICT_NORMAL,
    )


def estimate_us(problem: Problem, target: Target) -> float:
    launches = math.prod(problem.batch[:-1])
    return launches * plan(member(problem, 1), target)[0] + (launches - 1) * HOST_LAUNCH_US


def build(problem: Problem, target: Target) -> Launch:
    _, config, splits = plan(problem, target)
    return hopper_launch.build(config, schedule(config, splits, problem, target), problem, target)


def _kernel(name: str, formats: tuple[Formats, ...], summary: str) -> Kernel:
    is_float, rows = formats[0][0] != "int8", Access(layouts=("packed", "row"))
    support = Support(
        archs=("sm_90",),
        formats=formats,
        m=Dim(max=2**29),  # indices within a dimension are 32-bit; offsets are 64-bit
        n=Dim(max=2**29),
        k=Dim(max=2**29, multiple_of=8 if is_float else 16),
        batch_dims=None,
        a=rows,
        b=Access(layouts=("packed", "row", "column")) if is_float else rows,
        out=Access.any(),
        bias=Access.any(),
        bias_formats=FLOATS if is_float else (),
        fp16_sums=is_float,
        split_k=Dim(max=MAX_CLUSTER),
        epilogues=True,
        ready=True,
        batch_invariant=True,
    )
    return Kernel(
        name,
        support,
        functools.partial(by_members, build, 1),
        40,
        summary=summary,
        config=lambda problem, target: plan(member(problem, 1), target)[1],
        check_available=check_available,
        precompiles=True,
        verified=(RUN_ON_HOPPER,),
    )


FLOAT = _kernel(
    "cuda.hopper",
    own_or_fp32("fp16", "bf16"),
    "Any M on Hopper: persistent, with wgmma fed by the copy engine.",
)
INT8 = _kernel(
    "cuda.hopper_int8",
    (("int8", "int8", "int32"),),
    "The same kernel for int8, which wgmma cannot transpose.",
)
