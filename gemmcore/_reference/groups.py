"""A grouped GEMM as the plain ones that it stands for."""

import itertools
from collections.abc import Callable, Iterator

import torch

from gemmcore._reference.values import widen
from gemmcore._spec.prepared import unwrap
from gemmcore._spec.spec import GemmSpec
from gemmcore.formats import _codec
from gemmcore.formats._quantized import plain
from gemmcore.formats._registry import named


def runs(ends: list[int], m: int) -> Iterator[tuple[int, slice]]:
    """Each group that has rows, with those. An end that falls, or passes M, counts as the nearest valid."""
    safe = [min(end, m) for end in itertools.accumulate(ends, max, initial=0)]
    return ((group, slice(*pair)) for group, pair in enumerate(itertools.pairwise(safe)) if pair[0] < pair[1])


def members(spec: GemmSpec) -> Iterator[tuple[slice, GemmSpec]]:
    """Each group's rows, if it has any, and their spec. `a` is quantised first, as it may share a scale."""
    problem, a, b = spec.problem, spec.a, unwrap(spec.b)
    if problem.quantize_a:
        a = _codec.multiplied_a(a.detach(), problem, spec.a_scale)
    epilogue = spec.epilogue and spec.epilogue.map(lambda each: each.expand(problem.m, problem.out_n))
    types = {"out_dtype": named(problem.out.format).dtype, "acc_dtype": spec.acc_dtype}
    for group, rows in runs(spec.offsets.tolist(), problem.m):
        bias = None if spec.bias is None else spec.bias[group]
        yield (
            rows,
            GemmSpec(a[rows], plain(b[group]), bias, epilogue=epilogue and epilogue[rows]).replace(**types),
        )


def by_groups(compute: Callable[[GemmSpec], torch.Tensor], spec: GemmSpec) -> torch.Tensor:
    """What `compute` gives for each group, in its rows, and zeros past the last."""
    problem = spec.problem
    whole = widen(spec.offsets).new_zeros((problem.m, problem.out_n))
    for rows, member in members(spec):
        whole[rows] = compute(member)
    return whole
