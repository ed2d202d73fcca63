"""The type and the shape of a spec's result."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from gemmcore._base.errors import SpecError
from gemmcore._spec.views import role_of
from gemmcore.formats._format import Shape
from gemmcore.formats._plain import PLAIN
from gemmcore.formats._quantized import Quantized
from gemmcore.formats._registry import default_result, named

if TYPE_CHECKING:
    from gemmcore._spec.spec import GemmSpec


def result_dtype(spec: GemmSpec) -> torch.dtype:
    """The result's type. It checks nothing, so that a tracer can follow it."""
    if spec.out is not None:
        return spec.out.dtype
    if spec.out_dtype is not None:
        return spec.out_dtype
    if isinstance(spec.a, Quantized):
        return named(default_result(spec.a.format, quantized=True)).dtype
    return named(default_result(PLAIN[spec.a.dtype], quantized=False)).dtype


def result_format(spec: GemmSpec) -> str:
    dtype = spec.out_dtype
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype in PLAIN):
        raise SpecError(f"out_dtype is {dtype!r}; it must be torch.float16, bfloat16, float32 or int32")
    if spec.out is not None and dtype not in (None, spec.out.dtype):
        raise SpecError(f"out is {spec.out.dtype} but out_dtype is {dtype}")
    return PLAIN[result_dtype(spec)]


def is_gated(spec: GemmSpec) -> bool:
    return spec.epilogue is not None and spec.epilogue.function.expression.gated is not None


def result_shape(shapes: dict[str, list[int]], gated: bool) -> Shape:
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
    if gated and b[-2] % 2:
        raise SpecError(f"b has N = {b[-2]} rows; a gated epilogue needs an even number, for gate and up")
    sums = [*batch, *a[-2:-1], b[-2]]
    result = [*sums[:-1], b[-2] // 2] if gated else sums
    for name, shape in shapes.items():
        whose, wanted = ("the sums'", sums) if gated and name == "bias" else ("the result's", result)
        if role_of(name) in ("bias", "epilogue") and _broadcast_shapes(shape, wanted) != wanted:
            raise SpecError(f"{name} has shape {shape}, which does not broadcast to {whose} {wanted}")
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
