"""The shapes and types of a grouped GEMM and of a MoE layer, in which nothing is broadcast or folded."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from gemmcore._base.errors import SpecError
from gemmcore._base.validation import check_memory
from gemmcore._functions.elementwise import Bound
from gemmcore._spec.operands import named_tensors
from gemmcore._spec.prepared import unwrap
from gemmcore._spec.result import is_gated, result_shape
from gemmcore._spec.views import role_of
from gemmcore.formats._format import Shape
from gemmcore.formats._plain import FLOATS, PLAIN, check_tensor
from gemmcore.formats._quantized import Quantized

if TYPE_CHECKING:
    from gemmcore._spec.spec import GemmSpec, MoeSpec

ID_TYPES = {torch.int32: "int32", torch.int64: "int64"}
_FLOAT_WORDS = "float16, bfloat16 or float32"


def grouped_shape(spec: GemmSpec) -> Shape:
    """The shape of the result. The operands are known to be well formed, each by itself."""
    a, b, offsets = list(spec.a.shape), list(spec.b.shape), spec.offsets
    if len(a) != 2 or len(b) != 3:
        raise SpecError(f"a has shape {a} and b {b}; with offsets= they must be [M, K] and [E, N, K]")
    if offsets.dtype != torch.int32:
        raise SpecError(
            f"offsets is {offsets.dtype}; it must be torch.int32, as from cumsum(0, dtype=torch.int32)"
        )
    _require_shape("offsets", offsets, "[E], where each group ends:", b[:1])
    _require_shape("bias", spec.bias, "[E, N] =", b[:2])
    others = {
        name: list(each.shape)
        for name, each in named_tensors(spec).items()
        if role_of(name) in ("out", "epilogue")
    }
    return result_shape({"a": a, "b": b[1:]} | others, is_gated(spec))


def check_moe(spec: MoeSpec) -> None:
    """Checks the kind and the shape of each argument, by the names that `moe` gives them."""
    _check_moe_types(spec)
    x, gate_up, ids = list(spec.a.shape), list(spec.b.shape), list(spec.expert_ids.shape)
    if len(x) != 2:
        raise SpecError(f"x has shape {x}; it must be [T, H], so flatten its leading dimensions")
    rows = "2I" if is_gated(spec) else "I"
    if len(gate_up) != 3 or gate_up[2] != x[1] or (is_gated(spec) and gate_up[1] % 2):
        raise SpecError(f"gate_up has shape {gate_up}; it must be [E, {rows}, H], and x has H = {x[1]}")
    experts, n, hidden = gate_up
    _require_shape("down", spec.down, "[E, H, I] =", [experts, hidden, n // 2 if is_gated(spec) else n])
    _require_shape("gate_up_bias", spec.bias, f"[E, {rows}] =", [experts, n])
    _require_shape("down_bias", spec.down_bias, "[E, H] =", [experts, hidden])
    if len(ids) != 2 or ids[0] != x[0]:
        raise SpecError(f"expert_ids has shape {ids}; it must be [T, k], and x has T = {x[0]}")
    _require_shape("expert_weights", spec.expert_weights, "that of expert_ids,", ids)
    _require_shape("out", spec.out, "that of x,", x)


def _check_moe_types(spec: MoeSpec) -> None:
    if not isinstance(spec.epilogue, Bound):
        raise SpecError(f"activation is {spec.epilogue!r:.60}; it must come from gated or from elementwise")
    spec.epilogue._check("activation")
    if spec.offsets is not None:
        raise SpecError("moe takes no offsets=; it has expert_ids")
    optional = {"gate_up_bias": spec.bias, "down_bias": spec.down_bias, "out": spec.out}
    floats = {"x": spec.a, "expert_weights": spec.expert_weights}
    for name, tensor in (floats | {name: t for name, t in optional.items() if t is not None}).items():
        check_memory(name, tensor)
        if PLAIN.get(tensor.dtype) not in FLOATS:
            raise SpecError(f"{name} is {tensor.dtype}; it must be {_FLOAT_WORDS}")
    check_memory("expert_ids", spec.expert_ids)
    if spec.expert_ids.dtype not in ID_TYPES:
        raise SpecError(f"expert_ids is {spec.expert_ids.dtype}; it must be torch.int32 or torch.int64")
    for name, weight in (("gate_up", unwrap(spec.b)), ("down", unwrap(spec.down))):
        if not isinstance(weight, Quantized):
            check_tensor(name, weight)
            if weight.dtype != spec.a.dtype and not spec.quantize_a:
                raise SpecError(f"{name} is {weight.dtype} but x is {spec.a.dtype}; they must agree")


def _require_shape(name: str, operand: Any, words: str, wanted: list[int]) -> None:
    if operand is not None and list(operand.shape) != wanted:
        raise SpecError(f"{name} has shape {list(operand.shape)}; it must be {words} {wanted}")
