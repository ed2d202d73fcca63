"""A grouped GEMM. A CPU reads the groups' ends; for any other device the host must not wait for them."""

import torch

from gemmcore import GemmSpec
from gemmcore.backends.pytorch.steps import Method, multiply
from gemmcore.formats import Matrix, gathered
from gemmcore.plugin import group_ends, group_tiles


def by_groups(method: Method, a: Matrix, spec: GemmSpec, out: torch.Tensor) -> None:
    """One GEMM for each group that has rows."""
    start = 0
    for group, end in enumerate(group_ends(spec.offsets, len(out)).tolist()):
        if end > start:
            rows, bias = slice(start, end), None if spec.bias is None else spec.bias[group]
            multiply(method, a[rows], spec.b[group], bias, spec.epilogue and spec.epilogue[rows], out[rows])
        start = end
    out[start:] = 0


def by_tiles(method: Method, a: Matrix, spec: GemmSpec, out: torch.Tensor) -> None:
    """A batched GEMM over equal tiles of rows, a few at a time, each with a copy of its group's weight."""
    m, (_, n, k) = len(out), spec.b.shape
    tiles = group_tiles(spec.offsets, m)
    step = max(1, method.step // max(1, n * k + tiles.rows.shape[1] * (n + k)))
    result = out.new_zeros((m + 1, out.shape[1]))  # the padding lands in the last row
    for groups, rows in zip(tiles.groups.split(step), tiles.rows.split(step), strict=True):
        inside, own = rows.clamp(max=m - 1), out.new_empty((*rows.shape, out.shape[1]))
        bias = None if spec.bias is None else spec.bias[groups].unsqueeze(1)
        epilogue = spec.epilogue and spec.epilogue[inside]
        multiply(method, gathered(a, inside), gathered(spec.b, groups), bias, epilogue, own)
        result.index_copy_(0, rows.flatten(), own.flatten(0, 1))
    out.copy_(result[:m])
