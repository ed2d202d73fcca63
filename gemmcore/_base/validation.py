"""Checks of single arguments: that a tensor's memory means what it seems to, and that a name is known."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from pydantic import BaseModel, ValidationError

from gemmcore._base.errors import SpecError
from gemmcore._base.overlap import extent
from gemmcore._base.tracers import is_intercepted

Model = TypeVar("Model", bound=BaseModel)

MAX_FINDINGS = 8


def check_choice(name: str, value: object, choices: Sequence[object], why: str = "") -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise SpecError(f"{name} is {value!r:.80}; it must be {' or '.join(map(repr, choices))}{why}")


def check_memory(name: str, tensor: object) -> None:
    """Raise `SpecError` unless a kernel could read the tensor through its address."""
    if not isinstance(tensor, torch.Tensor):
        if isinstance(tensor, torch.fx.Proxy):
            raise SpecError(
                f"{name} is a torch.fx.Proxy, and symbolic_trace cannot follow a call to the operator "
                "gemmcore::gemm; use torch.export or make_fx, or make the layer a leaf"
            )
        raise SpecError(f"{name} is a {type(tensor).__name__}; it must be a torch.Tensor")
    if torch.compiler.is_dynamo_compiling() or is_intercepted():
        return  # it may be a stand-in, and the operator checks the real one
    if tensor.is_nested or tensor.layout != torch.strided:
        raise SpecError(
            f"{name} is {'nested' if tensor.is_nested else tensor.layout}; it must be a dense tensor"
        )
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if torch.compiler.is_compiling():
            return
        raise SpecError(
            f"{name} is a {type(tensor).__name__}, which redefines its operations; pass a plain tensor"
        )
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise SpecError(f"{name} is inside a torch.func transform, which gemmcore does not support")
    if tensor.is_neg():
        raise SpecError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")
    check_storage(name, tensor)


def check_storage(name: str, tensor: torch.Tensor) -> None:
    """Raise `SpecError` if the storage has been resized under the tensor."""
    size, held = extent(tensor), tensor.untyped_storage().nbytes()
    if size and (needed := int(tensor.storage_offset()) * tensor.itemsize + size) > held:
        raise SpecError(
            f"{name} needs {needed} bytes of storage, but has {held}: it was freed or resized, "
            "as FSDP does to a parameter that is not gathered"
        )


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
