"""Whole layers of experts (MoE): by GEMV blocks for a token or two, and else by sorted, grouped GEMMs."""

import functools

from gemmcore import Dim, Kernel, Problem, Support, Verified
from gemmcore.backends.cuda.kernels import hopper, quantizer, recipes, tiled, tiled_quant
from gemmcore.backends.cuda.kernels.family import Family, verified_from_ampere
from gemmcore.backends.cuda.kernels.moe import few_tokens, grouped
from gemmcore.backends.cuda.kernels.scheme import HALVES
from gemmcore.backends.cuda.runtime import RUN_ON_HOPPER, check_available
from gemmcore.plugin import FormatRow

MAX_TOP_K = 16
_DENSE: tuple[FormatRow, ...] = tuple((each, each, each) for each in HALVES)


def _support(like: Support, weights: tuple[str, ...], both: tuple[str, ...], **limits: object) -> Support:
    """A per-tensor scale would need the largest magnitude of only some rows."""
    rows = tuple(
        row for row in recipes.formats(weights, both) if row[2] in HALVES and row[0] in (row[1], row[2])
    )
    clauses = {
        "kinds": ("moe",),
        "top_k": Dim(max=MAX_TOP_K),
        "k": Dim(max=quantizer.MAX_HELD_K, multiple_of=16),
        "out": recipes.ROWS,
        "batch_dims": 0,
        "split_k": None,
        "quantizes": HALVES,
        "a_scale_kinds": ("row", "group", "static"),
    }
    return recipes.quantized(like, (*_DENSE, *rows), **clauses | limits)


def _on_hopper(stage: Problem) -> Family:
    return hopper.FAMILY


def _tiled(stage: Problem) -> Family:
    return tiled_quant.FAMILY if stage.is_quantized else tiled.FAMILY


def _sorted(
    name: str,
    family_of: grouped.FamilyOf,
    like: Support,
    priority: int,
    summary: str,
    verified: tuple[Verified, ...],
) -> Kernel:
    return Kernel(
        name,
        _support(like, recipes.WEIGHTS, recipes.BOTH, allowances=like.allowances),
        functools.partial(grouped.build, family_of),
        priority,
        summary=summary,
        config=functools.partial(grouped.config, family_of),
        check_available=check_available,
        verified=verified,
        precompiles=True,
        estimate=functools.partial(grouped.estimate_us, family_of),
        scratch=functools.partial(grouped.scratch_bytes, family_of),
    )


# Its sums are floats, its rows whole vectors, and each half of a gated weight whole groups of a packing.
_FEW_TOKENS = _support(
    tiled_quant.SUPPORT,
    recipes.WEIGHTS,
    tuple(each for each in recipes.BOTH if each != "int8"),
    m=Dim(max=few_tokens.MAX_TOKENS),
    n=Dim(max=2**29, multiple_of=32),
    k=Dim(max=quantizer.MAX_HELD_K, multiple_of=32),
    b_scales=(
        "fp8_e4m3:*",
        "nvfp4:*",
        "int8:row",
        "int8:tensor",
        "int8:group",
        "int8:block",
        *(f"{name}:*{end}" for name in ("int4", "int8") for end in ("16", "32", "zero")),
    ),
    batch_invariant=False,
)
KERNELS = (
    Kernel(
        "cuda.gemv_moe",
        _FEW_TOKENS,
        few_tokens.build,
        70,
        summary="A layer of experts for a few tokens: two launches of cuda.gemv's blocks, with no sort.",
        config=few_tokens.config,
        check_available=check_available,
        verified=verified_from_ampere(),
        precompiles=True,
        estimate=few_tokens.estimate_us,
        scratch=few_tokens.scratch_bytes,
    ),
    _sorted(
        "cuda.hopper_moe",
        _on_hopper,
        hopper.QUANTIZED,
        40,
        "A layer of experts: a sort, cuda.hopper's grouped GEMMs, and a sum.",
        (RUN_ON_HOPPER,),
    ),
    _sorted(
        "cuda.tiled_moe",
        _tiled,
        tiled_quant.SUPPORT,
        30,
        "The same with the grouped GEMMs of cuda.tiled and cuda.tiled_quant.",
        verified_from_ampere(),
    ),
)
