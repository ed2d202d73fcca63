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
from gemmcore._reference.routing import fill_offsets, fill_routing
from gemmcore._reference.values import real
from gemmcore._spec.prepared import unwrap
from gemmcore._spec.ready import Ready
from gemmcore._spec.spec import GemmSpec, MoeSpec
from gemmcore._weights.prepare import prepare_as
from gemmcore.formats._pieces import PIECE_VALUES
from gemmcore.formats._quantized import Quantized, assembled, plain
from gemmcore.formats._registry import named

Data = Literal["normal", "integers"]

LARGEST_EXACT = 512
"""Activations stay below this, or their sums with the smallest products would not be exact."""

SUM_SIZE = 2
"""The typical size of the first sums of a MoE layer, as judged by so many rows of x and of one expert."""
SAMPLE_ROWS = 8
MOST_HALVINGS = 14  # so that fp16 holds x with no subnormals


def make_spec(
    problem: Problem,
    device: torch.device | str = "cpu",
    seed: int = 0,
    *,
    data: Data = "normal",
    guard_bytes: int = GUARD_BYTES,
) -> GemmSpec:
    """Random operands in the problem's layouts, with NaN between and around them and all over `out`.

    With "integers" every partial sum is exact (in a MoE layer, those of its first GEMM), and routing is
    ragged, with rows or ids that belong to no expert. The spec's own problem is the one given, unless there
    is a plainer way to say it: one row, for instance, is packed whatever its stride.
    """
    if data not in ("normal", "integers"):
        raise SpecError(f"data is {data!r}; it must be 'normal' or 'integers'")
    device = resolve_device(device)
    generator = torch.Generator(device).manual_seed(seed)
    m = problem.m

    def made(role: str, operand: Operand, shape: tuple[int, ...]) -> Any:
        operand = operand.replace(layout="packed") if operand.is_repacked else operand
        if operand.is_quantized:
            return _quantized(role, operand, shape, data, generator, guard_bytes)
        tensor = place(role, operand, shape, device, guard_bytes)
        return tensor if role == "out" else fill(tensor, data, problem, generator)

    def indices(role: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return place(role, Operand(), shape, device, guard_bytes, dtype)

    tensors = {role: made(role, each, _shape(problem, role)) for role, each in problem.operands.items()}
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
        _make_scales_exact(tensors["a"], problem)
    spec = GemmSpec(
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
    if moe := problem.moe:
        second = problem.stages[1]
        down = made("down", moe.down, _shape(second, "b"))
        ids = indices("expert_ids", (m, moe.top_k), getattr(torch, moe.ids))
        weights = indices("expert_weights", (m, moe.top_k), named(moe.weights).dtype)
        fill_routing(ids, weights, problem, data == "integers", generator)
        layer = MoeSpec(
            spec.a, spec.b, prepare_as(down, moe.down.layout) if moe.prepared else down, ids, weights
        )
        bias = moe.down_bias and made("down_bias", moe.down_bias, _shape(second, "bias"))
        shared = ("bias", "out", "epilogue", "quantize_a", "a_scale", "batch_invariant")
        layer = layer.replace(down_bias=bias, **{name: getattr(spec, name) for name in shared})
        return _with_small_sums(layer, problem, guard_bytes)
    if problem.groups:
        offsets = indices("offsets", (problem.groups,), torch.int32)
        spec.offsets = fill_offsets(offsets, m, data == "integers", generator)
    return spec


def _shape(problem: Problem, role: str) -> tuple[int, ...]:
    m, n, k = problem.m, problem.n, problem.k
    if problem.groups and role in ("b", "bias"):
        return (problem.groups, n, k) if role == "b" else (problem.groups, n)
    matrix = {"a": (m, k), "b": (n, k), "bias": (m, n), "out": (m, problem.out_n)}[role]
    return (n,) if problem.operands[role].layout == "vector" else (*problem.batch, *matrix)


def _with_small_sums(spec: MoeSpec, problem: Problem, guard_bytes: int) -> MoeSpec:
    """Scales x by a power of two, so that sums lie where an activation bends, and fp16 holds its results."""
    sample = real(spec.a[:SAMPLE_ROWS]) @ real(plain(unwrap(spec.b)[0][:SAMPLE_ROWS])).mT
    size = float(sample.square().mean().sqrt().nan_to_num(0))
    factor = 2.0 ** -min(MOST_HALVINGS, round(math.log2(max(1, size / SUM_SIZE))))
    spec.a.mul_(factor)
    if problem.a_scale == "static":
        scales = place("a.scale", Operand(format="fp32", alignment=4), (2,), spec.a.device, guard_bytes)
        scales[0], scales[1] = (
            spec.a_scale * factor,
            2 * SUM_SIZE**2 / (named(problem.formats[0]).largest or 1),
        )
        spec.a_scale = scales
    return spec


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
    is_large = len(shape) > 2 and math.prod(shape) > PIECE_VALUES  # a sampler's temporaries are its size
    for member in range(shape[0]) if is_large else [()]:
        own.sample(matrix[member], data == "integers", generator)
    return matrix


def _make_scales_exact(a: torch.Tensor, problem: Problem) -> None:
    """Gives each row or group a largest magnitude whose scale is a power of two, as MX scales are anyway."""
    multiplied = problem.multiplied_a
    own = named(multiplied.format)
    if own.largest:
        largest = own.largest if own.largest < LARGEST_EXACT else own.largest / LARGEST_EXACT
        if problem.moe:  # whose activations are rounded, so that one large term would hide all the others
            largest /= 2 ** math.floor(math.log2(largest / 3))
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
