"""`torch.ops.gemmcore`: what compilers, tracers and dispatch modes see of a call. Others use none."""

from collections.abc import Sequence
from typing import Any

import torch

from gemmcore._base.errors import SpecError
from gemmcore._dispatch.routes import execute
from gemmcore._spec.prepared import unwrap
from gemmcore._spec.result import is_gated, result_dtype
from gemmcore._spec.spec import GemmSpec, MoeSpec
from gemmcore._torch import autograd
from gemmcore._weights.flat import flattened, restored
from gemmcore._weights.quantize import decode, encode
from gemmcore.formats._codec import room_for
from gemmcore.formats._registry import named

Tensors = Sequence[torch.Tensor]

OPTIONS = {
    "out_dtype": "ScalarType?",
    "acc_dtype": "ScalarType?",
    "quantize_a": "str?",
    "rounding": "str?",
    "split_k": "SymInt?",
    "kernel": "str?",
    "batch_invariant": "bool",
}
LATER_OPTIONS = {"a_scale": "str?", "static_scale": "Tensor?", "offsets": "Tensor?"}
"""These default to None, as programs that release 0.1.0 exported do not pass them."""


def gemm(spec: GemmSpec) -> torch.Tensor:
    """The spec's result in a new tensor, through the operator."""
    if isinstance(spec, MoeSpec):
        return _moe(spec)
    operands = *flattened(spec.a), *flattened(spec.b), spec.bias, *flattened(spec.epilogue)
    options = *[getattr(spec, name) for name in OPTIONS], *split_scale(spec.a_scale), spec.offsets
    return torch.ops.gemmcore.gemm(*operands, *options)  # type: ignore[no-any-return]


def split_scale(a_scale: Any) -> tuple[str | None, torch.Tensor | None]:
    """An operator's argument has one type."""
    return (None, a_scale) if isinstance(a_scale, torch.Tensor) else (a_scale, None)


def _spec(
    a: Tensors,
    a_kind: str,
    b: Tensors,
    b_kind: str,
    bias: torch.Tensor | None,
    epilogue: Tensors,
    epilogue_kind: str,
    *options: Any,
) -> GemmSpec:
    given = dict(zip(OPTIONS | LATER_OPTIONS, options, strict=False))  # torch leaves trailing defaults out
    if (static := given.pop("static_scale", None)) is not None:
        given["a_scale"] = static
    return GemmSpec(
        restored(a, a_kind), restored(b, b_kind), bias, epilogue=restored(epilogue, epilogue_kind), **given
    )


def _fake_gemm(*arguments: Any) -> torch.Tensor:
    """It checks nothing: the real call then names the cause, in an error that torch does not wrap."""
    spec = _spec(*arguments)
    a, b = spec.a.shape, spec.b.shape
    batch = torch.broadcast_shapes(a[:-2], b[:-2]) if spec.offsets is None else ()
    shape = *batch, *a[-2:-1], *(n // 2 if is_gated(spec) else n for n in b[-2:-1])
    return torch.empty(shape, dtype=result_dtype(spec), device=spec.a.device)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    spec = _spec(*inputs)
    if spec._has_functions:
        raise SpecError("the operator has no gradient through a function; gemmcore.run has")
    autograd.remember(ctx, spec)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
    a, _, b, _, bias, _, *rest = ctx.needs_input_grad
    grad_a, grad_b, grad_bias = autograd.gradients(ctx, grad, (a[0], b[0], bias))
    operands = [grad_a, *[None] * (len(a) - 1)], None, [grad_b, *[None] * (len(b) - 1)], None
    return *operands, grad_bias, [], *[None] * len(rest)


def _moe(spec: MoeSpec) -> torch.Tensor:
    weights = *flattened(spec.b), *flattened(spec.down), spec.bias, spec.down_bias
    routing = spec.expert_ids, spec.expert_weights, *flattened(spec.epilogue)
    options = spec.quantize_a, *split_scale(spec.a_scale), spec.batch_invariant, spec.kernel
    return torch.ops.gemmcore.moe(spec.a, *weights, *routing, *options)  # type: ignore[no-any-return]


def _run_moe(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    gate_up, down, (gate_up_bias, down_bias, ids, weights) = arguments[:2], arguments[2:4], arguments[4:8]
    activation, (quantize_a, a_scale, static_scale, batch_invariant, kernel) = arguments[8:10], arguments[10:]
    spec = MoeSpec(
        x,
        restored(*gate_up),
        restored(*down),
        ids,
        weights,
        activation=restored(*activation),
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        quantize_a=quantize_a,
        a_scale=a_scale if static_scale is None else static_scale,
        batch_invariant=batch_invariant,
        kernel=kernel,
    )
    return execute(spec)


def _quantize(x: torch.Tensor, format: str, scaling: str | None, rounding: str) -> list[torch.Tensor]:
    return list(encode(x, format, scaling, rounding).tensors)


def _fake_quantize(x: torch.Tensor, format: str, scaling: str | None, rounding: str) -> list[torch.Tensor]:
    return room_for(x, named(format), scaling)


_library = torch.library.Library("gemmcore", "FRAGMENT")


def _define(name: str, schema: str, real: Any, fake: Any) -> None:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemmcore::{name}", fake, lib=_library)


_define(
    "gemm",
    "(Tensor[] a, str a_kind, Tensor[] b, str b_kind, Tensor? bias, Tensor[] epilogue, str epilogue_kind, "
    f"{', '.join(f'{kind} {name}' for name, kind in OPTIONS.items())}, "
    f"{', '.join(f'{kind} {name}=None' for name, kind in LATER_OPTIONS.items())}) -> Tensor",
    lambda *arguments: execute(_spec(*arguments)),
    _fake_gemm,
)
torch.library.register_autograd("gemmcore::gemm", _backward, setup_context=_remember, lib=_library)
_define(
    "moe",
    "(Tensor x, Tensor[] gate_up, str gate_up_kind, Tensor[] down, str down_kind, Tensor? gate_up_bias, "
    "Tensor? down_bias, Tensor expert_ids, Tensor expert_weights, Tensor[] activation, str activation_kind, "
    "str? quantize_a, str? a_scale, Tensor? static_scale, bool batch_invariant, str? kernel) -> Tensor",
    _run_moe,
    lambda x, *others: x.new_empty(x.shape),
)
_define(
    "grouped_outer_sums",
    "(Tensor left, Tensor right, Tensor offsets) -> Tensor",
    autograd.grouped_outer_sums,
    lambda left, right, offsets: left.new_empty((offsets.shape[0], left.shape[1], right.shape[1])),
)
_QUANTIZE = "(Tensor x, str format, str? scaling, str rounding)"
_define("quantize_parts", f"{_QUANTIZE} -> Tensor[]", _quantize, _fake_quantize)
# Programs that release 0.1.0 exported call this one, which has room for only one part.
_define(
    "quantize",
    f"{_QUANTIZE} -> (Tensor, Tensor)",
    lambda *arguments: tuple(_quantize(*arguments)),
    lambda *arguments: tuple(_fake_quantize(*arguments)),
)
_define(
    "dequantize",
    "(Tensor[] matrix, str kind, ScalarType dtype) -> Tensor",
    lambda matrix, kind, dtype: decode(unwrap(restored(matrix, kind)), dtype),
    lambda matrix, kind, dtype: matrix[0].new_empty(restored(matrix, kind).shape, dtype=dtype),
)
