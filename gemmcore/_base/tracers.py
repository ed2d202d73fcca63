"""Whether torch is recording or intercepting operations, which it cannot do for a kernel's launch."""

import torch
from torch._ops import _len_torch_dispatch_stack_pre_dispatch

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
