"""What the simulator has in place of hipBLASLt: torch's calls, with the checks that they make on ROCm.

It shows that the calls are allowed, and what they mean. It says nothing of the library's own arithmetic: sums
are in float64, and are rounded to fp32 and then to the result's type.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from gemmcore.backends.rocm.archs import ARCHITECTURES
from gemmcore.testing import SimulatedLaunch, Traffic, current_simulation

_FP8 = {"ocp": torch.float8_e4m3fn, "fnuz": torch.float8_e4m3fnuz, None: None}
_SIXTEEN_BIT = torch.float16, torch.bfloat16


class StandIn(TorchDispatchMode):
    """Takes one call with `out=`, and logs it as a launch with the operator's name."""

    def __init__(self, arch: str) -> None:
        super().__init__()
        self._fp8 = _FP8[ARCHITECTURES[arch].fp8]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> torch.Tensor:
        name, options = func.overloadpacket.__name__, dict(kwargs)
        out: torch.Tensor = options.pop("out")
        with _disable_current_modes():
            result = getattr(self, f"_{name.lstrip('_')}")(out, *args, **options)
            _require(result.shape == out.shape, "out has another shape, and would be resized")
            _require(out.stride(-1) == 1 or out.shape[-1] == 1, "out is not row-major, and would be copied")
            out.copy_(result.float() if out.is_floating_point() else result.long())
        reads = [
            Traffic(each.data_ptr(), each.nbytes, 0, 0) for each in args if isinstance(each, torch.Tensor)
        ]
        traffic = (*reads, Traffic(out.data_ptr(), 0, 0, out.nbytes))
        current_simulation().launches.append(SimulatedLaunch(f"torch.{name}", traffic))
        return out

    def _mm(self, out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, out_dtype: Any = None) -> torch.Tensor:
        _require(a.dtype == b.dtype and a.dtype in _SIXTEEN_BIT, "the operands are not of one 16-bit type")
        _require(out_dtype in (None, torch.float32), "out_dtype is neither the operands' type nor fp32")
        _require(out.dtype == (out_dtype or a.dtype), "out has another type")
        return a.double() @ b.double()

    def _addmm(
        self, out: torch.Tensor, addend: torch.Tensor, *operands: Any, beta: float = 1, alpha: float = 1
    ) -> torch.Tensor:
        _require(addend.dtype == out.dtype, "the bias has another type")
        product = alpha * self._mm(out, *operands)
        return product + beta * addend.double() if beta else product

    _bmm, _baddbmm = _mm, _addmm

    def _int_mm(self, out: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        _require(
            a.dtype == b.dtype == torch.int8 and out.dtype == torch.int32, "it takes int8, and gives int32"
        )
        _require(a.dim() == 2 and len(a) > 16, "a must be a matrix of more than 16 rows")
        _require(all(size and size % 8 == 0 for size in b.shape), "N and K must be multiples of 8")
        _require(out.is_contiguous(), "out must be contiguous")
        return a.double() @ b.double()

    def _scaled_mm(
        self,
        out: torch.Tensor,
        a: torch.Tensor,
        b: torch.Tensor,
        of_a: torch.Tensor,
        of_b: torch.Tensor,
        bias: torch.Tensor | None = None,
        scale_result: None = None,
        out_dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        _require(a.dtype == b.dtype == self._fp8, "the operands are not in this architecture's FP8")
        _require(
            a.dim() == 2 and a.stride(1) == 1 and b.stride(0) == 1, "a must be row-major, and b column-major"
        )
        _require(all(size % 16 == 0 for size in b.shape), "N and K must be multiples of 16")
        _require(
            out.dtype == out_dtype and of_a.dtype == of_b.dtype == torch.float32, "a type does not match"
        )
        if of_a.numel() != 1 or of_b.numel() != 1:
            fits = (of_a.shape, of_b.shape) == ((len(a), 1), (1, b.shape[1]))
            _require(fits and of_a.is_contiguous() and of_b.is_contiguous(), "the scales are not per row")
            _require(out.dtype == torch.bfloat16, "per-row scales need a bf16 result")
        product = (a.double() @ b.double()) * of_a * of_b
        if bias is None:
            return product
        _require(
            bias.dtype == out.dtype and out.dtype in _SIXTEEN_BIT, "a bias needs the 16-bit result's type"
        )
        _require(bias.shape == b.shape[1:] and bias.is_contiguous(), "the bias is not a contiguous row")
        return product + bias


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise RuntimeError(f"torch on ROCm would not take this call: {otherwise}")
