"""A spec's tensors by name, and what can be said of each operand alone.

A quantised operand gives "b", "b.scale" and so on for its parts, a function "b.0", "b.1" and so on, and
`ready` gives "flags". Any other tensor has the name of its field.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from gemmcore._base.errors import SpecError
from gemmcore._base.validation import check_choice, check_memory
from gemmcore._functions.elementwise import Bound
from gemmcore._spec.prepared import unwrap
from gemmcore.formats._plain import PLAIN, check_tensor
from gemmcore.formats._quantized import Quantized
from gemmcore.formats._repacked import Repacked

if TYPE_CHECKING:
    from gemmcore._spec.spec import GemmSpec

Change = Callable[[str, torch.Tensor], torch.Tensor]
"""Takes a tensor's name, and the tensor."""


def named_operands(spec: Any) -> dict[str, Any]:
    """The matrices and functions."""
    needed = {"a": spec.a, "b": unwrap(spec.b)}
    optional = {"bias": spec.bias, "out": spec.out, "epilogue": spec.epilogue}
    if spec._is_moe:
        needed["down"], optional["down_bias"] = unwrap(spec.down), spec.down_bias
    return needed | {name: each for name, each in optional.items() if each is not None}


def routing(spec: Any) -> dict[str, torch.Tensor]:
    """The tensors that say which expert takes which rows."""
    if spec._is_moe:
        return {"expert_ids": spec.expert_ids, "expert_weights": spec.expert_weights}
    return {} if spec.offsets is None else {"offsets": spec.offsets}


def tensors_of(role: str, operand: Any) -> dict[str, torch.Tensor]:
    if isinstance(operand, Bound):
        return {f"{role}.{index}": each for index, each in enumerate(operand.tensors)}
    if isinstance(operand, Quantized):
        parts = operand.parts or {"scale": operand.scale}  # which is empty in a repacked bare tensor
        return {role: operand.data} | {f"{role}.{name}": each for name, each in parts.items()}
    return {role: operand}


def named_tensors(spec: GemmSpec) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for role, operand in named_operands(spec).items():
        tensors |= tensors_of(role, operand)
    if isinstance(spec.a_scale, torch.Tensor):
        tensors["a_scale"] = spec.a_scale
    tensors |= routing(spec)
    return tensors if spec.ready is None else tensors | {"flags": spec.ready[0]}


def changed(role: str, operand: Any, change: Change) -> Any:
    """The same kind of operand, with each of its tensors changed."""
    if isinstance(operand, torch.Tensor):
        return change(role, operand)
    tensors = [change(name, each) for name, each in tensors_of(role, operand).items()]
    return operand.function.bind(*tensors) if isinstance(operand, Bound) else operand._rebuilt(*tensors)


def described(role: str, operand: Any) -> dict[str, Any]:
    """Checks an operand, and gives those fields of its `Operand` that do not depend on the others."""
    if isinstance(operand, Repacked):
        for name, tensor in tensors_of(role, operand).items():
            check_memory(name, tensor)
        return {"format": operand.format, "scale": operand.scaling, "layout": operand.layout}
    if isinstance(operand, Quantized) and role in ("a", "b", "down"):
        Quantized(
            operand.data, format=operand.format, **operand.parts
        )  # they may have been reshaped in place
        return {"format": operand.format, "scale": operand.scaling}
    if isinstance(operand, Bound) and role in ("a", "b"):
        operand._check(role)
    else:
        check_tensor(role, operand)
    return {"format": PLAIN[operand.dtype]}


def scale_kind(spec: GemmSpec) -> str:
    """Checks a spec's `a_scale`, and gives its problem's."""
    a_scale = spec.a_scale
    if not isinstance(a_scale, torch.Tensor):
        check_choice(
            "a_scale", a_scale, (None, "row", "group", "tensor"), ", or a tensor with a static scale"
        )
        return str(a_scale or "row")
    check_memory("a_scale", a_scale)
    if a_scale.dtype != torch.float32 or not 1 <= a_scale.numel() <= 1 + spec._is_moe:
        two = ", or two: for x, and for the activation's result" * spec._is_moe
        raise SpecError(
            f"a_scale is {a_scale.dtype} {list(a_scale.shape)}; a static scale is one fp32 value{two}"
        )
    return "static"


def check_epilogue(epilogue: object) -> None:
    if not isinstance(epilogue, Bound):
        raise SpecError(
            f"epilogue is {epilogue!r:.60}; it must be elementwise(function).bind(*tensors), "
            "or gated(function)"
        )
    epilogue._check("epilogue")
