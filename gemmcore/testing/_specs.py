"""From a problem to tensors."""

import math
from typing import Literal

import torch

from gemmcore._devices import resolve_device
from gemmcore._errors import SpecError
from gemmcore._prepared import prepare
from gemmcore._problem import Problem
from gemmcore._spec import GemmSpec
from gemmcore.testing._buffers import GUARD_BYTES, place

Data = Literal["normal", "integers"]


def make_spec(
    problem: Problem,
    device: torch.device | str = "cpu",
    seed: int = 0,
    *,
    data: Data = "normal",
    guard_bytes: int = GUARD_BYTES,
) -> GemmSpec:
    """Random operands in the problem's layouts, with NaN between and around them and all over `out`.

    With "integers" every partial sum is exact. The spec's own problem is the one given, unless there
    is a plainer way to say it: one row, for instance, is packed whatever its stride.
    """
    if data not in ("normal", "integers"):
        raise SpecError(f"data is {data!r}; it must be 'normal' or 'integers'")
    device = resolve_device(device)
    generator = torch.Generator(device).manual_seed(seed)
    m, n, k = problem.m, problem.n, problem.k
    matrices = {"a": (m, k), "b": (n, k), "bias": (m, n), "out": (m, n)}
    tensors = {}
    for role, operand in problem.operands.items():
        shape = (n,) if operand.layout == "vector" else (*problem.batch, *matrices[role])
        tensors[role] = place(role, operand, shape, device, guard_bytes)
        if role != "out":
            fill(tensors[role], data, problem, generator)
    b = prepare(tensors["b"]) if problem.prepared else tensors["b"]
    acc_dtype = torch.float16 if problem.fp16_sums else None
    return GemmSpec(
        tensors["a"], b, tensors.get("bias"), out=tensors["out"], acc_dtype=acc_dtype, split_k=problem.split_k
    )


def fill(tensor: torch.Tensor, data: Data, problem: Problem, generator: torch.Generator) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor.random_(-128, 128, generator=generator)
    if data == "normal":
        return tensor.normal_(generator=generator)
    if problem.fp16_sums:  # -1, 0 and 1, with so few of the products not 0 that fp16 counts them exactly
        kept = torch.rand(tensor.shape, generator=generator, device=tensor.device) ** 2 < 512 / max(
            1, problem.k
        )
        return tensor.random_(-1, 2, generator=generator).mul_(kept)
    # Large enough that 16-bit sums go wrong, and small enough that fp32 sums cannot.
    largest = max(1, min(15, math.isqrt(2**23 // max(1, problem.k))))
    return tensor.random_(-largest, largest + 1, generator=generator)
