"""NVIDIA's libraries, for the large GEMMs at which they beat our kernels."""

import torch

from gemmcore import (
    Access,
    Dim,
    GemmSpec,
    Kernel,
    Launch,
    Problem,
    Support,
    Target,
    Verified,
)
from gemmcore.backends.cuda.kernels import recipes
from gemmcore.backends.cuda.kernels.family import Family
from gemmcore.backends.cuda.kernels.library import cublaslt, decoded, estimate, microscaled
from gemmcore.backends.cuda.kernels.scheme import HALVES
from gemmcore.backends.cuda.packings import FRAGMENTS
from gemmcore.backends.cuda.runtime import RUN_ON_HOPPER, check_available
from gemmcore.formats import FLOATS

MAX_SIZE = 2**24
PRIORITY = -50
RUN_ON_H100 = Verified("sm_90", "hardware", "H100")


def _build_dense(problem: Problem, target: Target) -> Launch:
    multiply = cublaslt.multiplier(
        cublaslt.Gemm(problem.a.format, problem.m, problem.n, problem.k, problem.n, bool(problem.bias))
    )

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        multiply(spec.a, spec.b.data_ptr(), out.data_ptr(), 0 if spec.bias is None else spec.bias.data_ptr())

    return launch


def _build_fp8(problem: Problem, target: Target) -> Launch:
    """Without `use_fast_accum`, torch's kernels move their partial sums to fp32 as ours do."""
    m, n, k = problem.m, problem.n, problem.k

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        a, b = spec.a, spec.b
        scales = (each.scale.expand(rows, 1).reshape(rows).contiguous() for each, rows in ((a, m), (b, n)))
        of_a, of_b = (each if each.data_ptr() % cublaslt.ALIGNMENT == 0 else each.clone() for each in scales)
        # A single row may have any stride, which the library would refuse.
        rows, result = a.data.as_strided((m, k), (k, 1)), out.as_strided((m, n), (n, 1))
        torch._scaled_mm(
            rows, b.data.T, of_a.view(m, 1), of_b.view(1, n), spec.bias, out_dtype=out.dtype, out=result
        )

    return launch


def _fp8_config(problem: Problem, target: Target) -> bool:
    return bool(problem.bias)


def _both_versions() -> str:
    cublaslt.version()
    return check_available()


_DENSE = Support(
    archs=("sm_80+",),
    formats=tuple((each, each, each) for each in ("fp16", "bf16")),
    m=Dim(max=MAX_SIZE),
    n=Dim(max=MAX_SIZE, multiple_of=8),
    k=Dim(max=MAX_SIZE, multiple_of=8),
    bias=Access(layouts=("vector",)),
)
# Only where 16 bits hold every weight: fp16 lacks the range of MXFP4, and no type has the bits of block FP8.
_DECODED = _DENSE.replace(
    formats=(
        ("bf16", "mxfp4", "bf16"),
        *((a, b, a) for b in ("fp8_e4m3", "int8", "int4", "nvfp4") for a in HALVES),
    ),
    k=Dim(max=decoded.MAX_K, multiple_of=16),
    b=recipes.ROWS_OR_FRAGMENTS,
    b_scales=(*recipes.UNBLOCKED, "int8:*_*", "int4:*", "nvfp4:*"),
    allowances=("rounded_weights",),
)
_MICROSCALED = _DECODED.replace(
    formats=(("bf16", "mxfp8", "bf16"),),
    b=Access(layouts=(FRAGMENTS,)),
    b_scales=_DENSE.b_scales,
    allowances=(),
)
_FP8 = _DENSE.replace(
    archs=("sm_89+",),
    formats=(("fp8_e4m3", "fp8_e4m3", "bf16"),),
    n=Dim(max=MAX_SIZE, multiple_of=16),
    k=Dim(max=MAX_SIZE, multiple_of=16),
    a_scales=recipes.UNBLOCKED,
    b_scales=recipes.UNBLOCKED,
    quantizes=FLOATS,
    a_scale_kinds=("row", "tensor", "static"),
    allowances=("fp8_accumulation",),
)
KERNELS = (
    Kernel(
        "torch.cublaslt",
        _DENSE,
        _build_dense,
        PRIORITY,
        summary="The cuBLASLt that torch ships, with all sums in fp32. Chosen where it beats our kernels.",
        check_available=cublaslt.version,
        verified=(RUN_ON_H100,),
        estimate=estimate.cublaslt_us,
    ),
    Family(decoded.config, estimate.decoded_us, decoded.build, waits=False).kernel(
        "torch.cublaslt_quant",
        _DECODED,
        PRIORITY,
        "torch.cublaslt, after a kernel of ours has decoded a slice of the weight of at most 128 MiB.",
        (RUN_ON_HOPPER,),
        check_available=_both_versions,
        scratch=decoded.scratch_bytes,
    ),
    Family(decoded.config, microscaled.estimate_us, microscaled.build, waits=False).kernel(
        "torch.cublaslt_mxfp8",
        _MICROSCALED,
        PRIORITY,
        "torch.cublaslt_quant for prepared MXFP8, with cuda.tiled_quant behind it for scales beyond bf16.",
        (RUN_ON_HOPPER,),
        check_available=_both_versions,
        scratch=decoded.scratch_bytes,
    ),
    Family(_fp8_config, estimate.fp8_us, _build_fp8, waits=False).kernel(
        "torch.scaled_mm",
        _FP8,
        PRIORITY,
        "torch's FP8 GEMM with per-token and per-channel scales (W8A8), after our quantiser.",
        (RUN_ON_HOPPER,),
        check_available=_both_versions,
    ),
)
