"""Checks a spec and reduces its tensors, however they are shaped, to a `Problem` over plain matrices."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from gemmcore._base.errors import SpecError
from gemmcore._base.overlap import check_disjoint, check_writable
from gemmcore._base.validation import check_choice, check_memory, validated
from gemmcore._functions.elementwise import Bound
from gemmcore._problem.problem import Problem
from gemmcore._spec import experts
from gemmcore._spec import views as shapes
from gemmcore._spec.operands import (
    check_epilogue,
    described,
    named_operands,
    named_tensors,
    routing,
    scale_kind,
)
from gemmcore._spec.prepared import PreparedValue, is_contiguous
from gemmcore._spec.ready import as_ready, check_ready
from gemmcore._spec.result import is_gated, result_format, result_shape
from gemmcore._spec.views import View, role_of
from gemmcore.formats._format import DEFAULT_ROUNDING, Part, Shape
from gemmcore.formats._plain import PLAIN
from gemmcore.formats._quantized import Quantized
from gemmcore.formats._registry import quantized_named

if TYPE_CHECKING:
    from gemmcore._spec.spec import GemmSpec, MoeSpec

MAX_ELEMENTS = 2**40
"""The limit for any operand or result. No device holds more, and broadcast ones would take hours."""

MOE_NAMES = {"a": "x", "b": "gate_up", "bias": "gate_up_bias"}

Tensors = dict[str, torch.Tensor]
Fields = dict[str, Any]


@dataclass(frozen=True)
class Geometry:
    """A spec's problem, and what each call must do to give a kernel the matrices that it is promised."""

    problem: Problem
    result_shape: Shape
    copies: frozenset[str]
    """The tensors that are first replaced by contiguous, aligned copies."""
    views: dict[str, View]
    """How to view each tensor that then does not have the promised shape."""


def measure(spec: Any) -> Geometry:
    """Raises `SpecError` if the spec is malformed."""
    if spec._is_moe:
        experts.check_moe(spec)
    known = _checked_operands(spec)
    tensors, has_groups = named_tensors(spec), bool(routing(spec))
    shape = _checked_shape(spec, tensors)
    copies = _to_copy(spec, tensors)
    placed = tensors | {name: tensors[name].new_empty(tensors[name].shape, device="meta") for name in copies}
    placed.pop("flags", None)
    given = {name: View(tuple(each.shape), each.stride()) for name, each in placed.items()}
    given.setdefault("out", shapes.contiguous(shape))
    views = (_with_groups if has_groups else _as_matrices)(spec, given, shape) | _scalars(spec, given)

    *batch, m, _ = views["out"].shape
    n, groups = spec.b.shape[-2], spec.b.shape[0] if has_groups else None
    sizes = {"m": m, "n": n, "k": spec.a.shape[-1], "batch": tuple(batch), "groups": groups}
    fields = sizes | _options(spec) | _operand_fields(spec, known, placed, views)
    problem = validated(Problem, _with_moe(spec, fields) if spec._is_moe else fields)
    if problem.bias and problem.bias.layout == "vector" and not has_groups:
        views["bias"] = View((n,), (1,))
    _check_out(spec, tensors)
    changed = {name: view for name, view in views.items() if not shapes.same_elements(view, given[name])}
    return Geometry(problem, shape, copies, changed)


def _checked_operands(spec: GemmSpec) -> dict[str, Fields]:
    """What each operand says of itself, once all are known to be well formed and on one device."""
    operands = named_operands(spec)
    if operands.pop("epilogue", None) is not None:
        check_epilogue(spec.epilogue)
    known = {role: described(role, operand) for role, operand in operands.items()}
    scale_kind(spec)
    for name, tensor in routing(spec).items():
        check_memory(name, tensor)
    if spec.ready is not None:
        check_ready(as_ready(spec.ready), math.prod(spec.a.shape[:-1]))
    for name, tensor in named_tensors(spec).items():
        if tensor.device != spec.a.device:
            name, first = (MOE_NAMES.get(each, each) if spec._is_moe else each for each in (name, "a"))
            raise SpecError(f"{name} is on {tensor.device} but {first} is on {spec.a.device}")
    return known | {"out": {"format": result_format(spec)}}


def _checked_shape(spec: GemmSpec, tensors: Tensors) -> Shape:
    if spec._is_moe:
        shape = tuple(spec.a.shape)
    elif spec.offsets is not None:
        shape = experts.grouped_shape(spec)
    else:
        others = {name: t for name, t in tensors.items() if role_of(name) in ("bias", "out", "epilogue")}
        sizes = {name: list(each.shape) for name, each in ({"a": spec.a, "b": spec.b} | others).items()}
        shape = result_shape(sizes, is_gated(spec))
    for name, own in (("a", spec.a.shape), ("b", spec.b.shape), ("the result", shape)):
        if math.prod(own) > MAX_ELEMENTS:
            raise SpecError(f"{name} has shape {list(own)}, which is over the limit of 2^40 elements")
    return shape


def _to_copy(spec: GemmSpec, tensors: Tensors) -> frozenset[str]:
    """No kernel takes a tensor that starts between two elements, as one mapped from a file may.

    For batch invariance, the layout of `a` must have no say in the kernel either; nor that of `out`, which
    kernels with groups need not take in every layout. Routing is always contiguous.
    """
    names = {name for name, each in tensors.items() if each.data_ptr() % each.itemsize and name != "flags"}
    if spec.batch_invariant is True and not isinstance(spec.a, Bound):
        names |= {name for name, each in tensors.items() if role_of(name) == "a" and not is_contiguous(each)}
    if spec.batch_invariant is True and routing(spec) and spec.out is not None:
        names |= set() if is_contiguous(spec.out) else {"out"}
    return frozenset(names | {name for name, each in routing(spec).items() if not each.is_contiguous()})


def _parts(role: str, operand: object) -> dict[str, Part]:
    described_parts = operand._described_parts() if isinstance(operand, Quantized) else []
    return {f"{role}.{part.name}": part for part, _ in described_parts}


def _scalars(spec: GemmSpec, given: dict[str, View]) -> dict[str, View]:
    """The scales that serve a whole tensor. A MoE layer has a static one for each of its GEMMs."""
    parts = (pair for role, operand in named_operands(spec).items() for pair in _parts(role, operand).items())
    views = {name: View((), ()) for name, part in parts if part.is_scalar}
    if static := given.get("a_scale"):
        step = max(shapes.expand(static, static.shape).strides, default=0)
        views["a_scale"] = View((2,), (step,)) if spec._is_moe else View((), ())
    return views


def _with_groups(spec: GemmSpec, given: dict[str, View], shape: Shape) -> dict[str, View]:
    """Only an epilogue's tensors are broadcast."""
    return given | {name: shapes.expand(v, shape) for name, v in given.items() if role_of(name) == "epilogue"}


def _as_matrices(spec: GemmSpec, given: dict[str, View], shape: Shape) -> dict[str, View]:
    """Every tensor as [*batch, rows, columns], with as few batch dimensions as the strides allow."""
    operands, scalars = named_operands(spec), _scalars(spec, given)
    fused = {role: tuple(operands[role].shape) for role in "ab" if isinstance(operands[role], Bound)}
    whole = {
        name: shapes.expand(view, fused[role_of(name)]) if role_of(name) in fused else view
        for name, view in given.items()
        if name not in scalars
    }
    of_a = _parts("a", operands["a"])
    shared_by_rows = [name for name, part in of_a.items() if name in whole and part.rows != 1]
    matrices = shapes.broadcast(whole, shape, spec.b.shape[-2], len(spec.a.shape) == 1)
    return shapes.fold(matrices, shared_by_rows)


def _operand_fields(
    spec: GemmSpec, known: dict[str, Fields], tensors: Tensors, views: dict[str, View]
) -> Fields:
    """The problem's operands and functions."""

    def placement(name: str) -> Fields:
        if name in ("bias", "down_bias") and routing(spec):
            is_vector = shapes.layout_of(views[name]) == "packed"
            alignment = shapes.alignment_of(views[name], "row" if is_vector else "strided", tensors[name])
            return {"layout": "vector" if is_vector else "strided", "alignment": alignment}
        is_vector = role_of(name) in ("bias", "epilogue") and shapes.is_vector(views[name])
        layout = "vector" if is_vector else shapes.layout_of(views[name])
        return {"layout": layout, "alignment": shapes.alignment_of(views[name], layout, tensors.get(name))}

    bound = {role: each for role, each in named_operands(spec).items() if isinstance(each, Bound)}
    fields = {role: placement(f"{role}.0" if role in bound else role) | own for role, own in known.items()}
    for role, each in bound.items():
        own = [{"format": PLAIN[t.dtype]} | placement(f"{role}.{i}") for i, t in enumerate(each.tensors)]
        fusion = {"expression": each.function.expression, "tensors": own}
        fields[role if role == "epilogue" else f"fused_{role}"] = fusion
    return fields


def _with_moe(spec: MoeSpec, fields: Fields) -> Fields:
    moe = {
        "top_k": spec.expert_ids.shape[1],
        "prepared": isinstance(spec.down, PreparedValue),
        "ids": experts.ID_TYPES[spec.expert_ids.dtype],
        "weights": PLAIN[spec.expert_weights.dtype],
    }
    own = {name: fields.pop(name, None) for name in ("down", "down_bias")}
    return fields | {"moe": moe | own}


def _options(spec: GemmSpec) -> Fields:
    if spec.quantize_a is None:
        check_choice("rounding", spec.rounding, (None,), " with no quantize_a")
    else:
        quantized_named(spec.quantize_a, "quantize_a").rounding_for(spec.rounding)
    return {
        "prepared": isinstance(spec.b, PreparedValue),
        "fp16_sums": _fp16_sums(spec),
        "split_k": spec.split_k,
        "quantize_a": spec.quantize_a,
        "a_scale": scale_kind(spec),
        "rounding": spec.rounding or DEFAULT_ROUNDING,
        "ready_rows": None if spec.ready is None else spec.ready[1],
        "batch_invariant": spec.batch_invariant,
    }


def _fp16_sums(spec: GemmSpec) -> bool:
    counts = isinstance(spec.a, torch.Tensor) and not spec.a.is_floating_point()
    usual = torch.int32 if counts else torch.float32
    if not any(spec.acc_dtype is dtype for dtype in (None, usual, torch.float16)):
        raise SpecError(
            f"acc_dtype is {spec.acc_dtype!r}; it must be {usual}, or torch.float16 for fp16 operands"
        )
    return spec.acc_dtype is torch.float16


def _check_out(spec: GemmSpec, tensors: Tensors) -> None:
    if spec.out is not None:
        check_writable(spec.out)
        for name, tensor in tensors.items():
            if name != "out":
                check_disjoint(spec.out, name, tensor)
