"""From a problem to tensors."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch

from gemmcore._base.devices import resolve_device
from gemmcore._base.errors import SpecError
from gemmcore._functions.elementwise import Elementwise
from gemmcore._problem.problem import MAX_ALIGNMENT, Operand, Problem
from gemmcore._reference.buffers import GUARD_BYTES, place
from gemmcore._spec.ready import Ready
from gemmcore._spec.spec import GemmSpec
from gemmcore._weights.prepare import prepare_as
from gemmcore.formats._quantized import Quantized, assembled
from gemmcore.formats._registry import named

Data = Literal["normal", "integers"]

LARGEST_EXACT = 512
"""Activations stay below this, or their sums with the smallest products would not be exact."""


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
    tensors: dict[str, Any] = {}
    for role, operand in problem.operands.items():
        shape = (n,) if operand.layout == "vector" else (*problem.batch, *matrices[role])
        operand = operand.replace(layout="packed") if operand.is_repacked else operand
        if operand.is_quantized:
            tensors[role] = _quantized(role, operand, shape, data, generator, guard_bytes)
            continue
        tensors[role] = place(role, operand, shape, device, guard_bytes)
        if role != "out":
            fill(tensors[role], data, problem, generator)
    for role, fusion in problem.fusions.items():
        shape = tuple(tensors["out" if role == "epilogue" else role].shape)
        placed = (
            place(f"{role}.{i}", each, shape[-1:] if each.layout == "vector" else shape, device, guard_bytes)
            for i, each in enumerate(fusion.tensors)
        )
        filled = (fill(each, data, problem, generator).expand(shape) for each in placed)
        tensors[role] = Elementwise(fusion.expression).bind(*filled)
    rows = problem.ready_rows
    flags = torch.ones(math.ceil(m / rows), dtype=torch.int32, device=device) if rows else None
    if problem.quantize_a and data == "integers" and not problem.fused_a:
        _make_scales_exact(tensors["a"], problem.multiplied_a)
    return GemmSpec(
        tensors["a"],
        prepare_as(tensors["b"], problem.b.layout) if problem.prepared else tensors["b"],
        tensors.get("bias"),
        out=tensors["out"],
        acc_dtype=torch.float16 if problem.fp16_sums else None,
        quantize_a=problem.quantize_a,
        rounding=problem.rounding if problem.quantize_a and named(problem.quantize_a).roundings else None,
        a_scale=_a_scale(problem, data, device, guard_bytes),
        split_k=problem.split_k,
        batch_invariant=problem.batch_invariant,
        epilogue=tensors.get("epilogue"),
        ready=Ready(flags, rows, len(flags) // 2) if rows and flags is not None else None,
    )


def _quantized(
    role: str,
    operand: Operand,
    shape: Sequence[int],
    data: Data,
    generator: torch.Generator,
    guard_bytes: int,
) -> Quantized:
    """Where the codes are not contiguous or not fully aligned, neither are the parts."""
    own, device = named(operand.format), generator.device
    codes, parts = place(role, operand, own.data_shape(shape), device, guard_bytes), {}
    for part in own.parts(operand.scale):
        sizes = part.shape(shape)
        layout = "strided" if sizes and operand.layout != "packed" else "packed"
        is_aligned = layout == "packed" and operand.alignment == MAX_ALIGNMENT
        like = Operand().replace(
            layout=layout, alignment=MAX_ALIGNMENT if is_aligned else part.dtype.itemsize
        )
        parts[part.name] = place(f"{role}.{part.name}", like, sizes, device, guard_bytes, part.dtype)
    scale, *others = parts.values()
    matrix = assembled(codes, scale, own.name, operand.scale, *others)
    assert own.sample
    own.sample(matrix, data == "integers", generator)
    return matrix


def _make_scales_exact(a: torch.Tensor, multiplied: Operand) -> None:
    """Gives each row or group a largest magnitude whose scale is a power of two, as MX scales are anyway."""
    own = named(multiplied.format)
    if own.largest:
        largest = own.largest if own.largest < LARGEST_EXACT else own.largest / LARGEST_EXACT
        a.clamp_(-3, 3)[..., -1:] = largest
        if group := own.parts(multiplied.scale)[-1].k:
            a[..., group - 1 :: group] = largest


def _a_scale(problem: Problem, data: Data, device: torch.device, guard_bytes: int) -> Any:
    """A static scale is so small that some values saturate."""
    if problem.a_scale != "static":
        return None if problem.a_scale == "row" else problem.a_scale
    scale = place("a.scale", Operand(format="fp32", alignment=4), (), device, guard_bytes)
    return scale.fill_(0.5 if data == "integers" else 2 / (named(problem.formats[0]).largest or 1))


def fill(tensor: torch.Tensor, data: Data, problem: Problem, generator: torch.Generator) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor.random_(-128, 128, generator=generator)
    if data == "normal":
        return tensor.normal_(generator=generator)
    if problem.fp16_sums:  # -1, 0 and 1, with so few of the products not 0 that fp16 counts them exactly
        kept = torch.empty_like(tensor, dtype=torch.float32).uniform_(generator=generator) ** 2 < 512 / max(
            1, problem.k
        )
        return tensor.random_(-1, 2, generator=generator).mul_(kept)
    # Large enough that 16-bit sums go wrong, and small enough that fp32 sums cannot.
    largest = max(1, min(15, math.isqrt(2**23 // max(1, problem.k))))
    # Scales and functions use up some of fp32's bits.
    largest = min(largest, 3) if problem.is_quantized or problem.fused_a or problem.fused_b else largest
    return tensor.random_(-largest, largest + 1, generator=generator)
