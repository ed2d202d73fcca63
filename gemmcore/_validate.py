"""Checks that a single operand is a tensor whose memory means what it seems to."""

import torch
from pydantic import ValidationError

from gemmcore._errors import SpecError
from gemmcore._formats import FORMATS


def check_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise SpecError(f"{name} is a {type(tensor).__name__}; it must be a torch.Tensor")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise SpecError(
            f"{name} is {'nested' if tensor.is_nested else tensor.layout}; it must be a dense tensor"
        )
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise SpecError(
            f"{name} is a {type(tensor).__name__}, which redefines its operations; pass a plain tensor"
        )
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise SpecError(f"{name} is inside a torch.func transform, which gemmcore does not support")
    if tensor.is_neg():
        raise SpecError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")
    if tensor.dtype not in FORMATS:
        raise SpecError(f"{name} is {tensor.dtype}; gemmcore multiplies float16, bfloat16, float32 and int8")


def as_spec_error(error: ValidationError, prefix: str = "") -> SpecError:
    """pydantic's findings, one clause each."""
    clauses = []
    for found in error.errors():
        place = ".".join(map(str, found["loc"]))
        message = found["msg"].removeprefix("Value error, ")
        value = "" if found["type"] == "missing" else f" (found {found['input']!r:.60})"
        clauses.append(f"{place}: {message}{value}" if place else message)
    return SpecError(prefix + "; ".join(clauses))
