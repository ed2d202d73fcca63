"""The warning for a call on a GPU that only the torch backend takes, where that is far slower than torch."""

from collections.abc import Iterator

import torch

from gemmcore._base.devices import is_accelerator
from gemmcore._base.errors import warn_once
from gemmcore._problem.problem import Operand, Problem
from gemmcore._problem.support import describe_formats
from gemmcore._problem.target import Target
from gemmcore._selection import registry, trust
from gemmcore._weights.prepare import as_prepared
from gemmcore.formats._plain import BF16, FLOATS, FP16
from gemmcore.plugin._kernel import Kernel

OPENING = "gemmcore has no fast kernel"
"""How the warning begins, for those who filter it."""


def warn_if_slow(problem: Problem, device: torch.device, kernel: Kernel) -> None:
    """Once for each recipe. A kernel that takes the problem but cannot run has a warning of its own."""
    if kernel.name != trust.REFERENCE or not is_accelerator(device) or not _is_slow_in_torch(problem):
        return
    target = registry.target_of(device)
    if not _has_kernel(problem, target):
        recipe = problem.formats, problem.b.scale, problem.kind, problem.batch_invariant
        warn_once(f"slow {recipe}", advice(problem, target))


def advice(problem: Problem, target: Target) -> str:
    ways = (words for words, other in _alternatives(problem, target) if _has_kernel(other, target))
    last_resort = "use torch's own operations" + ", on gemmcore.dequantize(b)" * problem.b.is_quantized
    return (
        f"{OPENING} on {target.arch} for {describe_formats(problem.formats)}, {problem}. "
        "The result is right, but comes many times slower than torch's for 16-bit weights. "
        f"For speed, {next(ways, last_resort)}. gemmcore.explain(spec) says why each kernel refuses."
    )


def _is_slow_in_torch(problem: Problem) -> bool:
    """It decodes weights, goes row by row or copies experts. A MoE layer's grouped GEMMs warn for it."""
    is_plain = problem.formats[0] in FLOATS and not (problem.is_quantized or problem.batch_invariant)
    return not (problem.is_empty or problem.moe or (is_plain and problem.kind == "gemm"))


def _has_kernel(problem: Problem, target: Target) -> bool:
    others = (each for name, each in registry.kernels().items() if name != trust.REFERENCE)
    return any(not each.support.refusals(problem, target) for each in others)


def _alternatives(problem: Problem, target: Target) -> Iterator[tuple[str, Problem]]:
    """Changes that a user could make, the smallest first. They need not be valid: no kernel takes those."""

    def changed(**changes: object) -> Problem:
        return problem.model_copy(update=changes)

    if not problem.fused_b:
        yield "pass b through gemmcore.prepare", as_prepared(problem, target)
    contiguous = {
        role: Operand(format=o.format, scale=o.scale) for role, o in (("a", problem.a), ("out", problem.out))
    }
    yield "make a and out contiguous", changed(**contiguous)
    yield "leave out batch_invariant", changed(batch_invariant=False)
    yield "leave out split_k", changed(split_k=None)
    yield "leave out a_scale", changed(a_scale="row")
    yield "leave out quantize_a", changed(quantize_a=None, a_scale="row")
    yield "apply the epilogue afterwards", changed(epilogue=None)
    for own in (Operand(format=BF16.name), Operand(format=FP16.name)):
        bias = problem.bias and problem.bias.replace(format=own.format)
        narrow = {"a": own, "out": own, "bias": bias, "quantize_a": None, "a_scale": "row"}
        yield f"give a, the bias and the result in {own.format}", changed(**narrow)
    if problem.b.is_quantized and problem.a.format in FLOATS:
        dense = changed(b=Operand(format=problem.a.format), quantize_a=None, a_scale="row")
        yield (
            "use gemmcore.dequantize(b, a.dtype), or a format that `gemmcore docs` lists for this GPU",
            dense,
        )
