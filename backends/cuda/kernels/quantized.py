"""The decode, Hopper and tiled kernels for quantised operands: what they take, and what goes before them."""

import functools
import math
from collections.abc import Hashable

import torch

from gemmcore import Access, Dim, GemmSpec, Kernel, Launch, Problem, Support, Target
from gemmcore.backends.cuda.kernels import decode, hopper, quantizer, tiled
from gemmcore.formats import FLOATS, fp8
from gemmcore.plugin import FormatRow, by_members, member

_PAIRS: tuple[tuple[str, str], ...] = (
    ("bf16", "mxfp4"),
    ("fp16", "mxfp4"),
    ("mxfp4", "mxfp4"),
    ("fp8_e4m3", "fp8_e4m3"),
    ("bf16", "fp8_e4m3"),
    ("fp16", "fp8_e4m3"),
    ("int8", "int8"),
)
FORMATS: tuple[FormatRow, ...] = tuple(
    (a, b, result) for a, b in _PAIRS for result in ("bf16", "fp16", "fp32")
)
ALL_SCALINGS = tuple(fp8.E4M3.scalings)


def estimate_us(dense: Kernel, problem: Problem, target: Target) -> float:
    assert dense.estimate
    return math.prod(problem.batch) * dense.estimate(member(problem), target)


def config(dense: Kernel, problem: Problem, target: Target) -> Hashable:
    return dense.config and dense.config(member(problem), target)


def build(dense: Kernel, problem: Problem, target: Target) -> Launch:
    multiply = dense.build(problem, target)
    needs_nothing = getattr(config(dense, problem, target), "quantizes", False)
    first = None if needs_nothing else quantizer.activations(problem, target)

    def both(spec: GemmSpec, out: torch.Tensor) -> None:
        assert first is not None
        multiply(spec.replace(a=first(spec.a)), out)

    return both if first else multiply


def _sibling(name: str, dense: Kernel, summary: str, **limits: object) -> Kernel:
    rows = Access(layouts=("packed", "row"))
    clauses = {
        "formats": FORMATS,
        "k": Dim(max=2**29, multiple_of=16),
        "batch_dims": None,
        "a": rows,
        "b": rows,
        "fp16_sums": False,
        "fused_operands": False,
        "ready": False,
        "a_scales": ALL_SCALINGS,
        "b_scales": ALL_SCALINGS,
        "quantizes": FLOATS,
    }
    support: Support = dense.support.replace(**clauses | limits)

    return Kernel(
        name,
        support,
        functools.partial(by_members, functools.partial(build, dense), 0),
        dense.priority,
        summary=summary,
        config=functools.partial(config, dense),
        check_available=dense.check_available,
        verified=dense.verified,
        precompiles=True,
        estimate=functools.partial(estimate_us, dense),
    )


DECODE = _sibling("cuda.decode_quant", decode.HOPPER, "cuda.decode, with weights decoded in registers.")
DECODE_AMPERE = _sibling("cuda.decode_quant_sm80", decode.AMPERE, "The same for cuda.decode_sm80.")
HOPPER = _sibling(
    "cuda.hopper_quant",
    hopper.FLOAT,
    "cuda.hopper, with FP8 and int8 on their own tensor cores, or weights decoded in registers.",
    # FP8 tensor cores are not exact enough for an fp32 result.
    formats=tuple(row for row in FORMATS if row != ("fp8_e4m3", "fp8_e4m3", "fp32")),
    b=Access(layouts=("packed", "row", "fragments")),
    b_scales=("tensor", "row", "block"),
    allowances=("fp8_accumulation",),
)
TILED = _sibling(
    "cuda.tiled_quant", tiled.AMPERE, "cuda.tiled, with operands decoded on their way to shared memory."
)
