"""Whether torch is recording or intercepting operations, which it cannot do for a kernel's launch."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch._compile import _disable_dynamo
from torch._ops import _len_torch_dispatch_stack_pre_dispatch

Function = TypeVar("Function", bound=Callable[..., Any])

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def is_intercepted() -> bool:
    """Whether this thread is under a dispatch mode (make_fx, fake tensors, a FLOP counter) or jit.trace."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or (
            _len_torch_dispatch_stack_pre_dispatch()
            and torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        )
    )


def is_traced() -> bool:
    """Whether work must go through `torch.ops.gemmcore`, for a compiler, a tracer or a mode to see it."""
    return torch.compiler.is_compiling() or is_intercepted()


def uncompiled(function: Function) -> Function:
    """As `torch.compiler.disable`, but it does not import the compiler, which takes seconds."""
    disabled = _disable_dynamo(function)

    @functools.wraps(function)
    def either(*arguments: Any, **keywords: Any) -> Any:
        # The compiler must not trace sys.modules, which changes under it.
        is_loaded = torch.compiler.is_dynamo_compiling() or "torch._dynamo" in sys.modules
        return (disabled if is_loaded else function)(*arguments, **keywords)

    return cast(Function, either)
