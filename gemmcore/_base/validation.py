"""Checks of single arguments: that a tensor's memory means what it seems to, and that a name is known."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from pydantic import BaseModel, ValidationError

from gemmcore._base.errors import SpecError
from gemmcore.formats._names import FORMATS

Model = TypeVar("Model", bound=BaseModel)

MAX_FINDINGS = 8


def check_choice(name: str, value: object, choices: Sequence[object], why: str = "") -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise SpecError(f"{name} is {value!r:.80}; it must be {' or '.join(map(repr, choices))}{why}")


def check_tensor(name: str, tensor: Any) -> None:
    check_memory(name, tensor)
    if tensor.dtype not in FORMATS:
        raise SpecError(
            f"{name} is {tensor.dtype}; a plain tensor must be float16, bfloat16, float32 or int8"
            + (", and quantised data goes in a Quantized, with its scale" if tensor.itemsize == 1 else "")
        )


def check_memory(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise SpecError(f"{name} is a {type(tensor).__name__}; it must be a torch.Tensor")
    if torch.compiler.is_compiling():
        return  # it is a stand-in, and the real one is checked when the graph runs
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


def validated(model: type[Model], fields: object, prefix: str = "", **options: Any) -> Model:
    try:
        return model.model_validate(fields, **options)
    except ValidationError as error:
        raise SpecError(prefix + _findings(error)) from None


def _findings(error: ValidationError) -> str:
    """pydantic's findings, one clause each."""
    clauses = []
    for found in error.errors()[:MAX_FINDINGS]:
        place = ".".join(map(str, found["loc"]))
        message = found["msg"].removeprefix("Value error, ")
        value = "" if found["type"] == "missing" else f" (found {found['input']!r:.60})"
        clauses.append(f"{place}: {message}{value}" if place else message)
    return "; ".join(clauses)
