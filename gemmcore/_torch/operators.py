"""`torch.ops.gemmcore`: what compilers, tracers and dispatch modes see of a call. Others use none."""

from collections.abc import Sequence
from typing import Any

import torch

from gemmcore._base.errors import SpecError
from gemmcore._dispatch.routes import execute
from gemmcore._spec.result import result_dtype
from gemmcore._spec.spec import GemmSpec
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
LATER_OPTIONS = {"a_scale": "str?", "static_scale": "Tensor?"}
"""These default to None, as programs that release 0.1.0 exported do not pass them."""


def gemm(spec: GemmSpec) -> torch.Tensor:
    """The spec's result in a new tensor, through the operator."""
    operands = *flattened(spec.a), *flattened(spec.b), spec.bias, *flattened(spec.epilogue)
    options = *[getattr(spec, name) for name in OPTIONS], *split_scale(spec.a_scale)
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
    shape = *torch.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *b[-2:-1]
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
    lambda matrix, kind, dtype: decode(restored(matrix, kind), dtype),
    lambda matrix, kind, dtype: matrix[0].new_empty(restored(matrix, kind).shape, dtype=dtype),
)
