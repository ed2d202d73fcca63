"""torch's three calls to hipBLASLt, each of which sums in fp32 or int32 and rounds once.

They follow what torch's source demands on ROCm, in aten/src/ATen/native/cuda/Blas.cpp and ScaledBlas.cpp, and
aten/src/ATen/cuda/CUDABlas.cpp. There, no setting makes the sums narrower. Each is given `out=`, which
autocast leaves alone. In the simulator, hipblaslt_stand_in.py answers them.
"""

import contextlib
import functools
from collections.abc import Callable

import torch

from gemmcore import Target
from gemmcore.jit import ahead

MIN_TOKENS = 17  # for `_int_mm`
MULTIPLE = 16  # of N and K, for `_scaled_mm`

Scales = float | tuple[torch.Tensor, torch.Tensor]
"""One factor for 16-bit operands. For FP8, 1, or each operand's fp32 scales as a contiguous column."""
Multiply = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None, Scales], None]
"""Takes a, b, out, a bias and the scales, and writes `a @ b.T * scales + bias`."""


def multiplier(target: Target) -> Multiply:
    if ahead.jobs.get() is not None:
        return ahead.no_launch
    if not target.simulated:
        return functools.partial(_multiply, contextlib.nullcontext)
    from gemmcore.backends.rocm.runtime.hipblaslt_stand_in import StandIn

    return functools.partial(_multiply, functools.partial(StandIn, target.arch))


@torch.no_grad()
def _multiply(
    library: Callable[[], contextlib.AbstractContextManager[object]],
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor,
    bias: torch.Tensor | None,
    scales: Scales,
) -> None:
    b = b.mT
    if a.dtype.is_floating_point and a.itemsize == 1:
        of_a, of_b = (scales[0], scales[1].mT) if isinstance(scales, tuple) else (out.new_ones(()),) * 2
        call = functools.partial(torch._scaled_mm, a, b, of_a, of_b, bias, out_dtype=out.dtype)
    elif a.dtype == torch.int8:
        call = functools.partial(torch._int_mm, a, b)
    elif bias is None and scales == 1:
        wider = () if out.dtype == a.dtype else (out.dtype,)
        call = functools.partial(torch.mm if a.dim() == 2 else torch.bmm, a, b, *wider)
    else:  # with a beta of 0, the addend is not read
        addend, beta = (out, 0) if bias is None else (bias, 1)
        call = functools.partial(
            torch.addmm if a.dim() == 2 else torch.baddbmm, addend, a, b, beta=beta, alpha=scales
        )
    with library():
        call(out=out)
