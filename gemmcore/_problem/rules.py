"""What makes a `Problem` valid. Each check raises `ValueError`, as pydantic expects."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, get_args

from gemmcore.formats._format import DEFAULT_ROUNDING
from gemmcore.formats._packing import STRIDED_LAYOUTS, packings_for
from gemmcore.formats._plain import DENSE, FLOATS, FP16, INT32
from gemmcore.formats._registry import bias_formats, named
from gemmcore.formats.int8 import INT8

if TYPE_CHECKING:
    from gemmcore._problem.problem import Problem

MAX_INVARIANT_M = 2**19  # which a kernel must reach to take such problems at all
MAX_GROUPS, MAX_TOP_K = 1024, 16
MAX_GROUPED_ROWS = 2**31 - 1  # as their ends are int32

ScaleKind = Literal["row", "group", "tensor", "static"]
"""How `quantize_a` scales `a`: per token, per 1 × 128, per tensor, or by a scale that the spec holds."""
SCALE_KINDS: tuple[ScaleKind, ...] = get_args(ScaleKind)
"""The ways in which `quantize_a` can scale the activations."""


def scale_kinds(quantize_a: str | None) -> tuple[ScaleKind, ...]:
    """The choices of `a_scale` with that format."""
    if quantize_a is None:
        return ("row",)
    own = named(quantize_a)
    has = {"row": True, "static": own.encode_scaled is not None and "row" in own.scalings}
    return tuple(kind for kind in SCALE_KINDS if has.get(kind, kind in own.scalings))


def check(problem: Problem) -> None:
    _check_formats(problem)
    _check_options(problem)
    _check_fusions(problem)
    _check_layouts(problem)
    if problem.kind != "gemm":
        _check_groups(problem)
    if problem.moe:
        _check_moe(problem)


def _check_formats(problem: Problem) -> None:
    a, b, out = problem.formats
    if problem.quantize_a:
        _require("a", problem.a.format, FLOATS, " for quantize_a")
    if problem.is_quantized:
        for name, operand in (("a", problem.a), ("b", problem.b)):
            if not operand.is_quantized:
                _require(name, operand.format, FLOATS, ", or a Quantized, as the other operand is one")
        for name in (a, b):
            named(name).check_k(problem.k)
    else:
        _require("a", a, DENSE, ", or a Quantized")
        _require("b", b, (a,), f", as a is {a}")
    counts = a == INT8.name and not problem.is_quantized
    _require("the result", out, (INT32.name, *FLOATS) if counts else FLOATS, f" for {a} operands")
    if problem.bias is not None:
        _require("bias", problem.bias.format, bias_formats(out), f" for a {out} result")


def _check_options(problem: Problem) -> None:
    choices = named(problem.quantize_a).roundings if problem.quantize_a else ()
    if problem.rounding not in (DEFAULT_ROUNDING, *choices):
        why = f"it must be {' or '.join(choices)}" if choices else "only some quantize_a have a choice"
        raise ValueError(f"rounding is {problem.rounding!r:.40}, but {why}")
    if problem.a_scale not in (kinds := scale_kinds(problem.quantize_a)):
        raise ValueError(
            f"a_scale is {problem.a_scale}; quantize_a={problem.quantize_a} takes only {' or '.join(kinds)}"
        )
    if problem.a_scale == "tensor" and (problem.batch_invariant or problem.ready_rows):
        raise ValueError(
            "a_scale is tensor, which depends on every row: it takes no batch_invariant or ready="
        )
    if problem.fp16_sums:
        for name, own in zip("ab", problem.formats, strict=False):
            _require(name, own, (FP16.name,), " to be summed in fp16")
    if problem.batch_invariant and (problem.split_k or problem.ready_rows):
        raise ValueError("batch_invariant takes no split_k and no ready=: the kernel must choose the order")
    if problem.batch_invariant and problem.m > MAX_INVARIANT_M:
        raise ValueError(f"M is {problem.m}; batch_invariant takes at most {MAX_INVARIANT_M} rows in a call")


def _check_layouts(problem: Problem) -> None:
    for name, operand in problem.operands.items():
        if operand.layout == "vector" and name != "bias":
            raise ValueError(f"{name} has the layout 'vector', which only a bias can have")
        if operand.is_repacked and not (
            name == "b" and problem.prepared and operand.layout in packings_for(operand.format, operand.scale)
        ):
            raise ValueError(
                f"{name} is {operand}; only a prepared b has that layout, and not in every format"
            )
        if operand.alignment < named(operand.format).dtype.itemsize:
            raise ValueError(f"{name} is aligned to {operand.alignment} bytes, less than one element")


def _check_fusions(problem: Problem) -> None:
    if problem.epilogue:
        _require("the result", problem.out.format, FLOATS, " for an epilogue; give out_dtype")
    if problem.gated and problem.n % 2:
        raise ValueError(
            f"N is {problem.n}; a gated epilogue needs an even number, as it takes pairs of rows"
        )
    if problem.fused_b and problem.prepared:
        raise ValueError("a fused b cannot be prepared")
    if problem.ready_rows and problem.batch:
        raise ValueError("ready= takes no batch: b must be one matrix, and a's rows evenly spaced")
    if problem.ready_rows and problem.split_k:
        raise ValueError("ready= takes no split_k, whose blocks might leave no room for the producer")
    for name, fusion in problem.fusions.items():
        if fusion.expression.gated and name != "epilogue":
            raise ValueError(f"{name} is a gated function, which can only be an epilogue")
        if len(fusion.tensors) != fusion.expression.inputs - fusion.expression.sums * (name == "epilogue"):
            raise ValueError(f"{name} has {len(fusion.tensors)} tensors, which does not suit its function")
        for each in fusion.tensors:
            _require(f"a tensor of {name}", each.format, FLOATS, "")
            if name != "epilogue":
                _require(
                    f"a tensor of {name}", each.format, (problem.operands[name].format,), f", as {name} is"
                )
            if (
                each.layout not in STRIDED_LAYOUTS
                or (each.layout == "vector" and name != "epilogue")
                or each.alignment < named(each.format).dtype.itemsize
            ):
                raise ValueError(f"a tensor of {name} cannot be {each}")


def _check_groups(problem: Problem) -> None:
    name = "moe" if problem.moe else "offsets="
    if problem.groups is None or not 1 <= problem.groups <= MAX_GROUPS:
        raise ValueError(f"E is {problem.groups}; {name} takes 1 to {MAX_GROUPS} experts")
    if problem.batch or problem.split_k or problem.ready_rows or problem.fused_a or problem.fused_b:
        raise ValueError(f"{name} takes no batch, no split_k, no ready= and no fused operands")
    if (rows := problem.m * (problem.moe.top_k if problem.moe else 1)) > MAX_GROUPED_ROWS:
        raise ValueError(f"the experts would have {rows} rows; {name} takes at most {MAX_GROUPED_ROWS}")


def _check_moe(problem: Problem) -> None:
    assert problem.moe
    if not 1 <= problem.moe.top_k <= MAX_TOP_K:
        raise ValueError(f"each token has {problem.moe.top_k} experts; moe takes 1 to {MAX_TOP_K}")
    _require("x", problem.a.format, FLOATS, "")
    _require("the result", problem.out.format, (problem.a.format,), ", as x is")
    if problem.fp16_sums or problem.rounding != DEFAULT_ROUNDING:
        raise ValueError("moe takes no acc_dtype and no rounding")
    if not problem.epilogue or problem.epilogue.tensors:
        raise ValueError("moe needs an activation that is bound to no tensors; use constants in its function")
    try:
        check(problem.stages[1].model_copy(update={"batch_invariant": False}))  # whose limit is on tokens
    except ValueError as error:
        raise ValueError(f"in the GEMM with down, {error}") from None


def _require(name: str, found: str, allowed: tuple[str, ...], why: str) -> None:
    if found not in allowed:
        raise ValueError(f"{name} is {found} ({named(found).dtype}); it must be {' or '.join(allowed)}{why}")
