"""The host's side of csrc_hip/schedule/tokens.h: how a problem's tokens are cut into slots for tiles."""

import math
from collections.abc import Callable

from gemmcore import GemmSpec, Problem
from gemmcore.jit import I32, POINTER, U32, Struct
from gemmcore.plugin import first_tile_row

BATCHED = Struct(slots=U32, slots_per_member=U32, rotation=U32, m=I32)
GROUPED = Struct(ends=POINTER, slots=U32, groups=I32, m=I32, slot_per_row=I32)


def struct(grouped: bool) -> Struct:
    return GROUPED if grouped else BATCHED


def slots(problem: Problem, tokens: int) -> int:
    """For tiles of so many tokens. Some of a grouped GEMM's are empty."""
    if problem.groups:
        return min(problem.m, problem.m // tokens + problem.groups + 1)
    return math.prod(problem.batch) * math.ceil(problem.m / tokens)


def packer(problem: Problem, tokens: int) -> Callable[[GemmSpec], bytes]:
    count, m = slots(problem, tokens), problem.m
    if problem.groups:
        pack = GROUPED.packer(slots=count, groups=problem.groups, m=m, slot_per_row=count == m)
        return lambda spec: pack(ends=spec.offsets.data_ptr())
    down = math.ceil(m / tokens)
    pack = BATCHED.packer(slots=count, slots_per_member=down, m=m)
    return lambda spec: pack(rotation=first_tile_row(spec.ready, tokens) % down if spec.ready else 0)
