"""Checks a spec and reduces its tensors, however they are shaped, to a `Problem` over plain matrices."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from gemmcore._base.errors import SpecError
from gemmcore._base.overlap import check_disjoint, check_writable
from gemmcore._base.validation import check_choice, check_tensor, validated
from gemmcore._functions.elementwise import Bound
from gemmcore._problem.problem import Problem
from gemmcore._spec.prepared import Prepared, is_packed, unwrap
from gemmcore._spec.ready import as_ready, check_ready
from gemmcore._spec.views import (
    View,
    alignment_of,
    broadcast,
    contiguous,
    expand,
    fold,
    is_vector,
    layout_of,
    role_of,
    same_elements,
)
from gemmcore.formats._names import DTYPES, FORMATS, QUANTIZED, ROUNDINGS, Format, default_result
from gemmcore.formats._packing import Repacked
from gemmcore.formats._quantized import Quantized, Shape

if TYPE_CHECKING:
    from gemmcore._spec.spec import GemmSpec

MAX_ELEMENTS = 2**40
"""Of any operand or result. No device holds more, and broadcast ones would take hours."""


@dataclass(frozen=True)
class Geometry:
    problem: Problem
    result_shape: Shape
    views: dict[str, View]
    """How to view each operand that does not already have the shape that kernels are promised."""
    packs_a: bool
    """Whether `a` is made contiguous and aligned first, so that its layout has no say in the kernel."""


def _named_operands(spec: GemmSpec) -> dict[str, Any]:
    optional = {"bias": spec.bias, "out": spec.out, "epilogue": spec.epilogue}
    return {"a": spec.a, "b": unwrap(spec.b)} | {name: t for name, t in optional.items() if t is not None}


def named_tensors(spec: GemmSpec) -> dict[str, torch.Tensor]:
    """Quantised operands give "b" and "b.scale", functions "b.0", "b.1" and so on, and `ready` "flags"."""
    tensors: dict[str, torch.Tensor] = {}
    for name, operand in _named_operands(spec).items():
        if isinstance(operand, Bound):
            tensors |= {f"{name}.{index}": each for index, each in enumerate(operand.tensors)}
        elif isinstance(operand, Quantized):
            tensors |= {name: operand.data, f"{name}.scale": operand.scale}
        else:
            tensors[name] = operand
    return tensors if spec.ready is None else tensors | {"flags": spec.ready[0]}


def _described(name: str, operand: Any) -> dict[str, Any]:
    """What is known of an `Operand` before the views are."""
    if isinstance(operand, Repacked):
        return {"format": operand.format, "layout": operand.layout}
    if isinstance(operand, Quantized) and name in ("a", "b"):
        Quantized(operand.data, operand.scale, operand.format)  # they may have been reshaped in place
        return {"format": operand.format, "scale": operand.scaling}
    if isinstance(operand, Bound) and name in ("a", "b"):
        operand._check(name)
    else:
        check_tensor(name, operand)
    return {"format": FORMATS[operand.dtype]}


def measure(spec: GemmSpec) -> Geometry:
    named = _named_operands(spec)
    bound = {name: each for name, each in named.items() if isinstance(each, Bound)}
    if named.pop("epilogue", None) is not None:
        if "epilogue" not in bound:
            raise SpecError(
                f"epilogue is {spec.epilogue!r:.60}; it must be elementwise(function).bind(*tensors)"
            )
        bound["epilogue"]._check("epilogue")
    operands: dict[str, Any] = {name: _described(name, operand) for name, operand in named.items()}
    ready = None if spec.ready is None else as_ready(spec.ready)
    if ready:
        check_ready(ready, math.prod(spec.a.shape[:-1]))
    tensors = named_tensors(spec)
    for name, tensor in tensors.items():
        if tensor.device != spec.a.device:
            raise SpecError(f"{name} is on {tensor.device} but a is on {spec.a.device}")
    operands["out"] = {"format": _result_format(spec)}
    added = {name: each for name, each in tensors.items() if role_of(name) == "epilogue"}
    result_shape = _result_shape({name: list(operand.shape) for name, operand in (named | added).items()})

    for name, shape in (("a", spec.a.shape), ("b", spec.b.shape), ("the result", result_shape)):
        if math.prod(shape) > MAX_ELEMENTS:
            raise SpecError(f"{name} has shape {list(shape)}, which is over the limit of 2^40 elements")

    copied = {"a", "a.scale"} & tensors.keys() if spec.batch_invariant is True else set()
    packs_a = not all(is_packed(tensors[name]) for name in copied)
    tensors |= {name: tensors[name].new_empty(tensors[name].shape, device="meta") for name in copied}
    given = {
        name: View(tuple(each.shape), each.stride()) for name, each in tensors.items() if name != "flags"
    }
    given.setdefault("out", contiguous(result_shape))
    single = [f"{name}.scale" for name in "ab" if operands[name].get("scale") == "tensor"]
    whole = {
        name: expand(view, tuple(bound[role_of(name)].shape))
        if role_of(name) in bound.keys() & {"a", "b"}
        else view
        for name, view in given.items()
        if name not in single
    }
    matrices = broadcast(whole, result_shape, len(spec.a.shape) == 1)
    views = fold(matrices, operands["a"].get("scale") == "block") | dict.fromkeys(single, View((), ()))
    operands |= {name: {"format": FORMATS[tensors[name].dtype]} for name in given if role_of(name) in bound}
    for name, fields in operands.items():
        own = f"{name}.0" if name in bound else name
        layout = layout_of(view := views[own])
        if name == "bias" and is_vector(view):
            layout, views[name] = "vector", View(view.shape[-1:], (1,))
        elif role_of(name) == "epilogue" and is_vector(view):
            layout = "vector"
        fields.setdefault("layout", layout)
        fields["alignment"] = alignment_of(views[own], layout, tensors.get(own))
    for name, each in bound.items():
        own_tensors = [operands.pop(f"{name}.{index}") for index in range(len(each.tensors))]
        fusion = {"expression": each.function.expression, "tensors": own_tensors}
        operands[name if name == "epilogue" else f"fused_{name}"] = fusion

    check_choice("quantize_a", spec.quantize_a, (None, *QUANTIZED))
    if spec.quantize_a == "mxfp4":
        check_choice("rounding", spec.rounding, (None, *ROUNDINGS))
    else:
        check_choice("rounding", spec.rounding, (None,), " unless quantize_a is 'mxfp4'")
    *batch, m, n = views["out"].shape
    options: dict[str, Any] = {
        "prepared": isinstance(spec.b, Prepared),
        "fp16_sums": _fp16_sums(spec),
        "split_k": spec.split_k,
        "quantize_a": spec.quantize_a,
        "rounding": spec.rounding or "even",
        "ready_rows": ready and ready.rows,
        "batch_invariant": spec.batch_invariant,
    }
    problem = validated(
        Problem, {"m": m, "n": n, "k": spec.a.shape[-1], "batch": tuple(batch)} | options | operands
    )
    if spec.out is not None:
        check_writable(spec.out)
        for name, tensor in named_tensors(spec).items():
            if name != "out":
                check_disjoint(spec.out, name, tensor)
    changed = {name: view for name, view in views.items() if not same_elements(view, given[name])}
    return Geometry(problem, result_shape, changed, packs_a)


def result_dtype(spec: GemmSpec) -> torch.dtype:
    """With no checks."""
    if spec.out is not None:
        return spec.out.dtype
    if spec.out_dtype is not None:
        return spec.out_dtype
    if isinstance(spec.a, Quantized):
        return DTYPES[default_result(spec.a.format, quantized=True)]
    return DTYPES[default_result(FORMATS[spec.a.dtype], quantized=False)]


def _result_format(spec: GemmSpec) -> Format:
    dtype = spec.out_dtype
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype in FORMATS):
        raise SpecError(f"out_dtype is {dtype!r}; it must be torch.float16, bfloat16, float32 or int32")
    if spec.out is not None and dtype not in (None, spec.out.dtype):
        raise SpecError(f"out is {spec.out.dtype} but out_dtype is {dtype}")
    return FORMATS[result_dtype(spec)]


def _fp16_sums(spec: GemmSpec) -> bool:
    counts = isinstance(spec.a, torch.Tensor) and not spec.a.is_floating_point()
    usual = torch.int32 if counts else torch.float32
    if not any(spec.acc_dtype is dtype for dtype in (None, usual, torch.float16)):
        raise SpecError(
            f"acc_dtype is {spec.acc_dtype!r}; it must be {usual}, or torch.float16 for fp16 operands"
        )
    return spec.acc_dtype is torch.float16


def _result_shape(shapes: dict[str, list[int]]) -> Shape:
    a, b = shapes["a"], shapes["b"]
    if not a:
        raise SpecError("a has shape []; it must be [..., M, K] or [K]")
    if len(b) < 2:
        raise SpecError(f"b has shape {b}; it must be [N, K] or [..., N, K]")
    if a[-1] != b[-1]:
        hint = ". b is [N, K], as in F.linear; matmul takes [K, N]" if a[-1] == b[-2] else ""
        raise SpecError(f"a has K = {a[-1]} (shape {a}) but b has K = {b[-1]} (shape {b}){hint}")
    batch = _broadcast_shapes(a[:-2], b[:-2])
    if batch is None:
        raise SpecError(f"the batch dimensions of a, {a[:-2]}, and of b, {b[:-2]}, do not broadcast")
    result = [*batch, *a[-2:-1], b[-2]]
    for name, shape in shapes.items():
        if role_of(name) in ("bias", "epilogue") and _broadcast_shapes(shape, result) != result:
            raise SpecError(f"{name} has shape {shape}, which does not broadcast to the result's {result}")
    if shapes.get("out", result) != result:
        raise SpecError(f"out has shape {shapes['out']} but the result has shape {result}")
    return tuple(result)


def _broadcast_shapes(left: list[int], right: list[int]) -> list[int] | None:
    # Not torch.broadcast_shapes: its first call imports sympy, which takes longer than compiling a kernel.
    pairs = list(
        zip([1] * (len(right) - len(left)) + left, [1] * (len(left) - len(right)) + right, strict=True)
    )
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        return None
    return [y if x == 1 else x for x, y in pairs]
