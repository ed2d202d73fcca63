"""Where torch's library multiplies 16-bit operands into fp32 sums, as the contract asks."""

from typing import Any

import torch

from gemmcore import Problem, Target
from gemmcore.backends.pytorch import quantized
from gemmcore.plugin import arch_matches

KEEP_SUBNORMALS = ("sm_80+", "gfx942", "gfx950", "gfx1200", "gfx1201")
FLUSH_SUBNORMALS = ("gfx90a",)
"""RDNA3 is in neither list: its 16-bit sums are not exact, and this backend declares no allowance."""


def narrow_dtype(problem: Problem, target: Target) -> torch.dtype | None:
    """The 16-bit type in which the target's library can take both operands, if there is one.

    FP8 codes are normal numbers there, as are their products and any sum of those.
    """
    is_fp8 = all(name.startswith("fp8") for name in problem.formats[:2])
    archs = (*KEEP_SUBNORMALS, *FLUSH_SUBNORMALS) if is_fp8 else KEEP_SUBNORMALS
    is_exact = problem.k and any(arch_matches(each, target.arch) for each in archs)
    return quantized.narrow_dtype(problem) if is_exact else None


def gives_fp32_sums(out: torch.Tensor) -> bool:
    """By torch's settings of the moment. Its Composable Kernel backend refuses an fp32 result."""
    backend: Any = torch.backends.cuda
    if not out.is_cuda or backend.matmul.allow_fp16_accumulation:
        return False
    return not torch.version.hip or backend.preferred_blas_library().name != "Ck"
