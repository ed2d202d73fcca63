"""What the kernels for quantised operands take, as clauses of `Support`."""

from collections.abc import Iterable
from typing import Any, Final

from gemmcore import Access, Dim, Support
from gemmcore.backends.cuda.kernels.scheme import HALVES
from gemmcore.backends.cuda.packings import FRAGMENTS
from gemmcore.formats import FLOATS, named
from gemmcore.plugin import SCALE_KINDS, FormatRow

WEIGHTS = ("mxfp4", "fp8_e4m3", "int8", "int4", "nvfp4", "mxfp8")
"""For weight-only quantisation, with bf16 or fp16 activations."""
BOTH = ("mxfp4", "fp8_e4m3", "int8", "nvfp4", "mxfp8")
"""For both operands."""
GATED: Final = ("halves", "interleaved")
ROWS = Access(layouts=("packed", "row"))
ROWS_OR_FRAGMENTS = Access(layouts=("packed", "row", FRAGMENTS))
UNBLOCKED = ("row", "tensor")
"""The fp32 scalings that do not change along K."""
FP32_SCALINGS = (*UNBLOCKED, "group", "block")
MAX_K = 2**25  # the kernels that come before a GEMM have a block for each 1024 values, along the grid's y


def formats(weights: Iterable[str], both: Iterable[str] = ()) -> tuple[FormatRow, ...]:
    """Weight-only rows, and rows with both operands in one format."""
    pairs = [*((a, b) for b in weights for a in HALVES), *((each, each) for each in both)]
    return tuple((a, b, result) for a, b in pairs for result in ("bf16", "fp16", "fp32"))


def quantized(dense: Support, rows: tuple[FormatRow, ...], **limits: Any) -> Support:
    """A dense kernel's support for these formats, with every scaling and `quantize_a`, but for the limits."""
    a_formats, b_formats = (
        dict.fromkeys(row[role] for row in rows if any(named(row[role]).scalings)) for role in range(2)
    )
    quantizes = any(row[0] not in HALVES for row in rows)
    clauses = {
        "formats": rows,
        "k": Dim(max=MAX_K, multiple_of=16),
        "batch_dims": None,
        "a": ROWS,
        "b": ROWS_OR_FRAGMENTS,
        "fp16_sums": False,
        "fused_operands": False,
        "ready": False,
        "a_scales": tuple(
            f"{name}:{each}" for name in a_formats for each in FP32_SCALINGS if each in named(name).scalings
        ),
        "b_scales": tuple(f"{name}:*" for name in b_formats),
        "quantizes": FLOATS if quantizes else (),
        "a_scale_kinds": SCALE_KINDS if quantizes else ("row",),
        # bf16 holds what `quantize_a` makes of any 16-bit value, but not every value of MXFP8.
        "only_quantizes": ("mxfp8",) * any(row[0] == "mxfp8" for row in rows),
        "weight_only": ("int8:*_*",) * any(row[:2] == ("int8", "int8") for row in rows),
        "allowances": ("rounded_weights",) * ("int4" in b_formats),
    }
    return dense.replace(**clauses | limits)
