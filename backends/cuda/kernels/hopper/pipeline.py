"""How a chosen config of the Hopper kernel uses its shared memory and L2. None of it needs a compilation."""

import math
from typing import NamedTuple

from gemmcore import Problem, Target
from gemmcore.backends.cuda.kernels.hopper.choice import Plan
from gemmcore.backends.cuda.kernels.hopper.config import MAX_STAGE_LINES, MAX_STAGES, Config

# L2 policies, with the values that CUTLASS gives them. createpolicy's own evict_normal is a fifth slower.
EVICT_NORMAL, EVICT_FIRST = 0x1000 << 48, 0x12F0 << 48

# Up to this M, all tiles that need a part of b are worked on at one time, so L2 need not keep it.
MAX_READ_ONCE_M = 512
# Of b, fetched into L2 while the previous kernel ends: what memory delivers in the gap between two kernels.
PREFETCH_BYTES = 48 * 1024
# In a batch each b has its own a, and prefetching pays only where b has this many times a's rows.
MIN_BATCHED_PREFETCH_RATIO = 4
# Wider pairs of FP8 tiles lose more by waiting for each other than they save in loads.
MAX_PAIRED_PROMOTING_COLUMNS = 128
# Each stage costs a round of the barriers, which a small tile shares among lines. But it must keep this many.
MIN_SHARED_STAGES, MIN_SHARED_DECODING_STAGES = 4, 3


class Pipeline(NamedTuple):
    """How operands travel from memory to the consumer warps."""

    paired: bool
    """Whether two CTAs take tiles one above the other, and load their part of b once, by multicast."""
    stage_lines: int
    stages: int
    prefetch_lines: int
    """Of b."""
    b_policy: int

    @classmethod
    def of(cls, plan: Plan, problem: Problem, target: Target) -> "Pipeline":
        config = plan.config
        room = config.storage(plan.splits).lines_that_fit(target)
        stage_lines = _stage_lines(config, room)
        # The tiles that share an expert's b do not run at one time, so there one must take most groups whole.
        most = problem.groups * config.extents.a * 3 // 4 if problem.groups else MAX_READ_ONCE_M
        reads_b_once = problem.m <= most and not config.streams
        is_mostly_b = not problem.groups and (
            not problem.batch or MIN_BATCHED_PREFETCH_RATIO * problem.m <= problem.n
        )
        b_line_bytes = config.extents.b * config.widths.b * config.teams
        return cls(
            paired=_pairs_up(plan, problem),
            stage_lines=stage_lines,
            stages=min(MAX_STAGES, room // stage_lines),
            prefetch_lines=PREFETCH_BYTES // b_line_bytes if reads_b_once and is_mostly_b else 0,
            b_policy=EVICT_FIRST if reads_b_once else EVICT_NORMAL,
        )


def _stage_lines(config: Config, room: int) -> int:
    least = MIN_SHARED_DECODING_STAGES if config.decodes else MIN_SHARED_STAGES
    if config.stages_per_line > 1 or room < 2 * least:
        return 1
    return MAX_STAGE_LINES if room >= MAX_STAGE_LINES * MIN_SHARED_STAGES else 2


def _pairs_up(plan: Plan, problem: Problem) -> bool:
    """A cluster splits K or holds a pair of tiles along M. Sharing `a` instead gains nothing."""
    config = plan.config
    if config.promotes and config.columns > MAX_PAIRED_PROMOTING_COLUMNS:
        return False
    return (
        plan.splits == 1
        and not (config.swapped or config.grouped)
        and math.ceil(problem.m / config.rows) % 2 == 0
    )
