"""The backend's kernels by name: which family computes each, and what it takes."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from gemmcore import Access, Dim, Kernel, Launch, Problem, Support, Target, Verified
from gemmcore.backends.rocm.archs import ARCHITECTURES, CDNA, RDNA3, RDNA4, archs_where
from gemmcore.backends.rocm.formats import FORMATS, QUANTIZED, SIXTEEN_BIT
from gemmcore.backends.rocm.kernels import decode, gemv, library, moe, operands, skinny, tiled
from gemmcore.backends.rocm.runtime import hipblaslt
from gemmcore.backends.rocm.runtime.launch import check_available
from gemmcore.formats import FLOATS
from gemmcore.plugin import GATINGS, LAYOUTS, SCALE_KINDS, FormatRow, by_members, member, own_or_fp32

MAX_SIZE = 2**29  # indices within a dimension are 32-bit; offsets are 64-bit
MAX_GRID_ROWS = 2**27  # of b, where each few have a workgroup: a grid has fewer than 2^32 threads
MAX_DECODE_TOKENS = 2**19
MAX_MOE_TOKENS = 2**24  # so that the pairs, with 16 experts for each, are fewer than 2^29
MAX_LIBRARY_SIZE = 2**22  # what the decoding launch takes in one grid, with the K of real layers

Clauses = dict[str, Any]


class Family(NamedTuple):
    """What computes several kernels."""

    build: Callable[[Problem, Target], Launch]
    config: Callable[[Problem, Target], Hashable]
    estimate: Callable[[Problem, Target], float]
    scratch: Callable[[Problem, Target], int] | None = None


def _batch_dims(problem: Problem, most: int) -> int:
    """Our prologues take one matrix."""
    return 0 if problem.b.is_ordered else most


def _in_launches(family: Family, most: int, problem: Problem, target: Target) -> Launch:
    return by_members(family.build, _batch_dims(problem, most), problem, target)


def _for_any_batch(module: Any, most: int) -> Family:
    """From a module whose one launch takes at most so many batch dimensions."""
    own = Family(module.build, module.choose_config, module.estimate, module.scratch)

    def config(problem: Problem, target: Target) -> Hashable:
        return own.config(member(problem, _batch_dims(problem, most)), target)

    return own._replace(build=functools.partial(_in_launches, own, most), config=config)


def _few_fp8_tokens(name: str, problem: Problem, target: Target) -> Any:
    return getattr(skinny if problem.m <= skinny.MAX_TOKENS else decode, name)(problem, target)


GEMV = Family(gemv.build, gemv.choose_config, gemv.estimate)
SKINNY = Family(skinny.build, skinny.choose_config, skinny.estimate)
SKINNY_OR_DECODE = Family(
    *(functools.partial(_few_fp8_tokens, name) for name in ("build", "choose_config", "estimate"))
)
DECODE, TILED = _for_any_batch(decode, 0), _for_any_batch(tiled, 1)
MOE = Family(moe.build, moe.choose_config, moe.estimate, moe.scratch)
LIBRARY = Family(library.build, library.choose_config, library.estimate, library.scratch)


def _rows(pairs: Iterable[tuple[str, str]], results: Iterable[str] = FLOATS) -> tuple[FormatRow, ...]:
    in_order = sorted(results, key=("bf16", "fp16", "fp32", "int32").index)
    return tuple((a, b, result) for a, b in pairs for result in in_order)


def _pairs(names: Iterable[str]) -> list[tuple[str, str]]:
    """Weight-only, and with activations in the same float format. int8 W8A8 has kernels of its own."""
    return [(a, b) for b in names for a in ("bf16", "fp16", b) if not a.startswith("int")]


_ROWS, _ROWS_OR_SHUFFLED = Access(layouts=("packed", "row")), Access(layouts=("packed", "row", "shuffled"))
_DENSE_ROWS = own_or_fp32(*SIXTEEN_BIT)
_PLAIN_INT8_ROWS = tuple(("int8", "int8", result) for result in ("int32", *FLOATS))
_FP8 = tuple(name for name, each in FORMATS.items() if each.fp8)
_NOT_MXFP4 = tuple(name for name in QUANTIZED if name != "mxfp4")
_PER_ROW = ("tensor", "row")
_EVERY_SCALING = (*(f"{name}:*" for name in _FP8), "int8:*", "int4:*", "nvfp4:*")
_OF_ACTIVATIONS = ("row", "tensor", "group", "block", "nvfp4:*")
_FP32_INT8_SCALES = (*_PER_ROW, "int8:group", "int8:block")

_USUAL = Support(
    archs=CDNA,
    formats=_DENSE_ROWS,
    n=Dim(max=MAX_GRID_ROWS),
    k=Dim(max=MAX_SIZE, multiple_of=8),
    a=_ROWS,
    b=_ROWS,
    out=Access.any(),
    bias=Access.any(),
    bias_formats=FLOATS,
    epilogues=True,
    gated=GATINGS,
)
_DENSE: Clauses = {"fp16_sums": True}
_GROUPED: Clauses = {"kinds": ("gemm", "grouped")}
_QUANTIZES: Clauses = {"quantizes": SIXTEEN_BIT, "a_scale_kinds": SCALE_KINDS}
_PER_ROW_SCALES: Clauses = {
    **_QUANTIZES,
    "a_scales": _PER_ROW,
    "b_scales": _PER_ROW,
    "a_scale_kinds": ("row", "tensor", "static"),
}
_ANY_SCALES: Clauses = {**_QUANTIZES, "a_scales": _OF_ACTIVATIONS, "b_scales": _EVERY_SCALING}
_WHOLE_BLOCKS: Clauses = {"k": Dim(max=operands.MAX_K, multiple_of=32)}  # 16 bytes of four-bit codes
_ANY_LAYOUT: Clauses = {
    **dict.fromkeys("mnk", Dim(max=MAX_SIZE)),
    **dict.fromkeys("ab", Access.any()),
    **_GROUPED,
    "batch_dims": None,
    "split_k": Dim(),
    "batch_invariant": True,
}
_FUSED: Clauses = {
    **_DENSE,
    **_ANY_LAYOUT,
    "formats": (*_DENSE_ROWS, *_PLAIN_INT8_ROWS),
    "a_scales": _PER_ROW,
    "b_scales": _PER_ROW,
    "fused_operands": True,
    "ready": True,
}
_DECODE: Clauses = {**_GROUPED, "m": Dim(max=MAX_DECODE_TOKENS)}
_DECODE_QUANT: Clauses = {**_DECODE, **_WHOLE_BLOCKS, "batch_dims": None, "batch_invariant": True}
_TILED_QUANT: Clauses = {
    **_GROUPED,
    **_WHOLE_BLOCKS,
    "m": Dim(max=MAX_SIZE),
    "batch_dims": None,
    "split_k": Dim(),
}
_MXFP4: Clauses = {"formats": _rows(_pairs(["mxfp4"])), "b": _ROWS_OR_SHUFFLED, "quantizes": SIXTEEN_BIT}
_OTHER_FORMATS: Clauses = {**_ANY_SCALES, "formats": _rows(_pairs(_NOT_MXFP4))}
# Sums of integers are exact on RDNA3 too.
_INT8: Clauses = {
    **_QUANTIZES,
    "archs": tuple(ARCHITECTURES),
    "formats": _rows([("int8", "int8")], (*FLOATS, "int32")),
    "a_scales": _FP32_INT8_SCALES,
    "b_scales": _FP32_INT8_SCALES,
    "k": Dim(max=operands.MAX_K, multiple_of=16),
}
_LIBRARY: Clauses = {
    "m": Dim(min=hipblaslt.MIN_TOKENS, max=MAX_LIBRARY_SIZE),
    "n": Dim(max=MAX_LIBRARY_SIZE, multiple_of=hipblaslt.MULTIPLE),
    "k": Dim(max=MAX_LIBRARY_SIZE, multiple_of=32),
}
_KEEPS_SUBNORMALS = archs_where(lambda row: not row.mfma_flushes and row.matrix != "rdna3")


def _kernel(name: str, family: Family, priority: int, summary: str, clauses: Clauses) -> Kernel:
    support = _USUAL.replace(**clauses)
    note = (
        "its calls have met a stand-in for the library"
        if family is LIBRARY
        else "its machine code is compiled and inspected"
    )
    return Kernel(
        name,
        support,
        family.build,
        priority,
        summary=summary,
        config=family.config,
        estimate=family.estimate,
        scratch=family.scratch,
        check_available=check_available,
        verified=tuple(Verified(arch, "simulated", note) for arch in support.archs),
        precompiles=True,
    )


def _on_every_arch(
    name: str, family: Family, priority: int, summary: str, clauses: Clauses
) -> Iterator[Kernel]:
    """RDNA3's sums need an allowance, which a kernel declares for all its architectures. So it has a twin."""
    yield _kernel(name, family, priority, summary, {"archs": (*CDNA, *RDNA4)} | clauses)
    allowances = (*clauses.get("allowances", ()), "wmma_accumulation")
    yield _kernel(
        f"{name}_wmma",
        family,
        priority,
        f"{name} on RDNA3.",
        clauses | {"archs": RDNA3, "allowances": allowances},
    )


def _fp8(name: str) -> Clauses:
    """On FP8 matrix instructions. OCP's codes can become fnuz, but not the reverse."""
    archs = archs_where(lambda row: row.matrix == "cdna" and row.fp8 in (FORMATS[name].fp8, "fnuz"))
    return {**_PER_ROW_SCALES, "archs": archs, "formats": _rows([(name, name)], SIXTEEN_BIT)}


def _few_tokens() -> Iterator[Kernel]:
    summary = "One token: each workgroup takes a few rows, and its threads split K."
    yield _kernel("rocm.gemv", GEMV, 70, summary, _DENSE | {"m": Dim(max=1)})
    summary = "A few tokens: one persistent workgroup on each CU keeps them in LDS."
    yield _kernel("rocm.skinny", SKINNY, 60, summary, _DENSE | {"m": Dim(max=skinny.MAX_TOKENS)})
    few = {"m": Dim(max=16), "k": Dim(max=operands.MAX_K, multiple_of=16)}
    summary = "FP8 W8A8 on rocm.skinny to 4 tokens, and then on the decode kernel."
    yield _kernel("rocm.skinny_fp8", SKINNY_OR_DECODE, 60, summary, _fp8("fp8_e4m3") | few)
    summary = "rocm.skinny_fp8 for gfx942's own FP8 (fnuz)."
    yield _kernel("rocm.skinny_fnuz", SKINNY_OR_DECODE, 60, summary, _fp8("fp8_e4m3fnuz") | few)

    summary = (
        "The decode kernel on 16-bit operands: waves split K, and for a small N so do CUs, in one launch."
    )
    clauses = _DENSE | _DECODE | {"k": Dim(max=operands.MAX_K, multiple_of=8)}
    yield from _on_every_arch("rocm.split_k", DECODE, 50, summary, clauses)
    summary = "The decode kernel on MXFP4 weights, plain or shuffled."
    yield from _on_every_arch("rocm.mxfp4", DECODE, 50, summary, _DECODE_QUANT | _MXFP4)
    summary = "The decode kernel on the other quantised weights, with any scales."
    yield from _on_every_arch("rocm.decode_quant", DECODE, 25, summary, _DECODE_QUANT | _OTHER_FORMATS)
    yield _kernel("rocm.decode_int8", DECODE, 25, "The decode kernel on int8 W8A8.", _DECODE_QUANT | _INT8)


def _many_tokens() -> Iterator[Kernel]:
    summary = "Any sizes and layouts: persistent workgroups, stages in swizzled LDS, and matrix instructions."
    shuffled = {"archs": (*CDNA, *RDNA4), "b": Access(layouts=(*LAYOUTS, "shuffled"), alignment=1)}
    yield _kernel("rocm.tiled", TILED, 30, summary, _FUSED | shuffled)
    on_rdna3 = {"archs": RDNA3, "allowances": ("wmma_accumulation",)}
    yield _kernel("rocm.tiled_wmma", TILED, 30, "rocm.tiled on RDNA3.", _FUSED | on_rdna3)
    yield _kernel("rocm.tiled_fp8", TILED, 30, "rocm.tiled for FP8.", _ANY_LAYOUT | _fp8("fp8_e4m3"))
    summary = "rocm.tiled for gfx942's own FP8 (fnuz)."
    yield _kernel("rocm.tiled_fnuz", TILED, 30, summary, _ANY_LAYOUT | _fp8("fp8_e4m3fnuz"))
    summary = "The tiled kernel on MXFP4 weights, which are decoded once on their way to LDS, if at all."
    yield from _on_every_arch("rocm.mxfp4_tiled", TILED, 40, summary, _TILED_QUANT | _MXFP4)
    summary = "The tiled kernel on the other quantised weights, with any scales."
    yield from _on_every_arch("rocm.tiled_quant", TILED, 20, summary, _TILED_QUANT | _OTHER_FORMATS)
    yield _kernel(
        "rocm.tiled_int8",
        TILED,
        20,
        "The tiled kernel on int8 W8A8, with any fp32 scales.",
        _TILED_QUANT | _INT8,
    )


def _experts() -> Iterator[Kernel]:
    pairs = [*((name, name) for name in ("bf16", "fp16")), *_pairs(QUANTIZED)]
    clauses = {
        **_ANY_SCALES,
        **_WHOLE_BLOCKS,
        "kinds": ("moe",),
        "formats": tuple(row for row in _rows(pairs, SIXTEEN_BIT) if row[0] == row[2] or row[0] in QUANTIZED),
        "m": Dim(max=MAX_MOE_TOKENS),
        "b": _ROWS_OR_SHUFFLED,
        "out": _ROWS,
        "batch_invariant": True,
    }
    summary = "A layer of experts in four launches: a sort, two grouped GEMMs and a weighted sum."
    yield from _on_every_arch("rocm.moe", MOE, 50, summary, clauses)
    int8 = {"formats": _rows([("int8", "int8")], SIXTEEN_BIT), "b": _ROWS}
    yield _kernel("rocm.moe_int8", MOE, 50, "rocm.moe on int8 W8A8.", clauses | _INT8 | int8)


def _through_the_library() -> Iterator[Kernel]:
    """Where the 16-bit instruction flushes subnormals, the library does too. Codes have none once decoded."""
    strided = Access(layouts=("packed", "row", "column"))
    any_size = dict.fromkeys("nk", Dim(max=MAX_LIBRARY_SIZE))
    clauses = (
        _LIBRARY
        | _DENSE
        | any_size
        | {"archs": _KEEPS_SUBNORMALS, "a": strided, "b": strided, "batch_dims": 1}
    )
    yield from _on_every_arch(
        "torch.hipblaslt", LIBRARY, 35, "hipBLASLt through torch, on 16-bit operands.", clauses
    )

    pairs = [(name, name) for name in (*_FP8, "int8")]
    clauses = _LIBRARY | _PER_ROW_SCALES | {"formats": (*_rows(pairs), ("int8", "int8", "int32"))}
    summary = "hipBLASLt through torch, on FP8 or int8 W8A8 with per-tensor or per-row scales."
    yield from _on_every_arch("torch.hipblaslt_w8a8", LIBRARY, 15, summary, clauses)

    # bf16 does not hold every MXFP8 value, nor fp16 every MXFP4 one.
    inexact = {*pairs, ("fp16", "mxfp4"), *_pairs(["mxfp8"])}
    clauses = {
        **_LIBRARY,
        **_PER_ROW_SCALES,
        "archs": _KEEPS_SUBNORMALS,
        "formats": _rows(pair for pair in _pairs(QUANTIZED) if pair not in inexact),
        "b": _ROWS_OR_SHUFFLED,
        "a_scales": ("nvfp4:*",),
        "b_scales": (*_PER_ROW, "int8:*_*", "int4:*", "nvfp4:*"),
        "allowances": ("rounded_weights",),
    }
    summary = (
        "hipBLASLt through torch, on slices of a quantised weight that a kernel of ours decodes to 16 bits."
    )
    yield from _on_every_arch("torch.hipblaslt_quant", LIBRARY, 15, summary, clauses)


@functools.cache
def kernels() -> tuple[Kernel, ...]:
    return *_few_tokens(), *_many_tokens(), *_experts(), *_through_the_library()
