"""Cases about the error bound: the inputs on which each kind of accumulator is at its worst."""

from collections.abc import Iterator

import torch

from gemmcore import GemmSpec, Problem
from gemmcore._reference.bounds import FP8_SPAN
from gemmcore._reference.problems import scale_variants
from gemmcore.formats import FLOATS
from gemmcore.formats._quantized import stored
from gemmcore.formats._registry import can_be_dense
from gemmcore.testing._subject import Skipped, Subject

JUST_UNDER = 1 - 2.0**-8  # the largest bf16 below 1
JUST_UNDER_FP8 = 1 - 2.0**-4


def _specs(subject: Subject, problems: list[Problem], needs: str) -> Iterator[GemmSpec]:
    if not problems:
        raise Skipped(f"the kernel takes no {needs}")
    return (subject.spec(problem.replace(bias=None), "normal") for problem in problems)


def _dense(subject: Subject, k: int) -> Iterator[GemmSpec]:
    """For each float format, with the widest result; and with fp16 accumulation."""
    rows = sorted(subject.support.formats, key=lambda row: row[2] == "fp32")
    widest = {row[0]: row for row in rows if can_be_dense(row) and row[0] in FLOATS}
    problems = [subject.problem(4, 40, k, row) for row in widest.values()]
    if subject.support.fp16_sums:
        problems += [each.replace(fp16_sums=True) for each in problems if each.a.format == "fp16"]
    return _specs(subject, problems, "plain floats")


def _fp8(subject: Subject, *, quantize_a: bool) -> Iterator[GemmSpec]:
    """FP8 × FP8, with an fp16 result if the kernel has one: the finest that may get the allowance."""
    rows = sorted(subject.support.formats, key=lambda row: row[2] == "fp16")
    finest = {row[:2]: row for row in rows if all(name.startswith("fp8") for name in row[:2])}
    variants = (
        each
        for row in finest.values()
        for each in scale_variants(subject.support, subject.problem(4, 40, 1024, row))
    )
    problems = {each.formats: each for each in variants if bool(each.quantize_a) == quantize_a}
    return _specs(subject, list(problems.values()), "FP8 × FP8")


def _powers_of_two(matrix: torch.Tensor, first: int, count: int) -> torch.Tensor:
    """A column for the matrix: 2^first, 2^(first - 1) and so on, starting again after `count` rows."""
    return 2.0 ** (first - torch.arange(len(matrix), device=matrix.device).unsqueeze(1) % count)


def small_terms_after_a_large_one(subject: Subject) -> None:
    """Each column's terms are just under another bit of the accumulator, so that some lose every one."""
    for spec in _dense(subject, 2048):
        spec.a.fill_(2.0**-7)
        spec.b.copy_(JUST_UNDER * _powers_of_two(spec.b, 7, 20))
        spec.a[:, 0], spec.b[:, 0] = 64, 64
        subject.check(spec, exact=False)


def equal_terms(subject: Subject) -> None:
    """Within one binade of the accumulator, every addition rounds the same way."""
    for spec in _dense(subject, 4096):
        for operand in (spec.a, spec.b):
            operand.copy_(operand[:, :1].abs().clone())
        subject.check(spec, exact=False)


def small_terms_beside_a_subnormal(subject: Subject) -> None:
    """A tensor core aligns the terms to the subnormal's exponent field, far above its value."""
    for spec in _dense(subject, 64):
        info = torch.finfo(spec.a.dtype)
        spec.a.fill_(info.smallest_normal)
        spec.b.copy_(JUST_UNDER * _powers_of_two(spec.b, 0, 14))
        spec.a[:, 0], spec.b[:, 0] = info.smallest_normal * info.eps, 2.0**15
        subject.check(spec, exact=False)


def products_that_underflow(subject: Subject) -> None:
    """In bf16 and fp32, whose products can be subnormal in fp32, or too small even for that."""
    for spec in _dense(subject, 133):
        root = torch.finfo(spec.a.dtype).smallest_normal ** 0.5
        spec.a.abs_().mul_(root)
        spec.b.abs_().mul_(root).mul_(_powers_of_two(spec.b, 0, 28))
        subject.check(spec, exact=False)


def small_fp8_terms_after_a_large_one(subject: Subject) -> None:
    """In every span of the narrow accumulator; and with a subnormal in the large term."""
    for spec in _fp8(subject, quantize_a=False):
        for operand in (spec.a, spec.b):
            operand.scale.fill_(2.0**-4)
        for large, small, first in ((128, JUST_UNDER_FP8, 4), (2.0**-9, 2.0**-9, -2)):
            a, b = (torch.empty_like(stored(each), dtype=torch.float32) for each in (spec.a, spec.b))
            a.fill_(small)
            b.copy_(JUST_UNDER_FP8 * _powers_of_two(b, first, 8))
            a[:, ::FP8_SPAN], b[:, ::FP8_SPAN] = large, 128
            stored(spec.a).copy_(a)
            stored(spec.b).copy_(b)
            subject.check(spec, exact=False)


def outlier_channels_in_fp8(subject: Subject) -> None:
    """All positive: every 128th activation is 3000, and the rest are near 1."""
    for spec in _fp8(subject, quantize_a=True):
        spec.a.mul_(0.1).add_(1)[:, ::FP8_SPAN] = 3000
        stored(spec.b).copy_(stored(spec.b).float().abs() / 8 + 16)
        subject.check(spec, exact=False)


CASES = (
    small_terms_after_a_large_one,
    equal_terms,
    small_terms_beside_a_subnormal,
    products_that_underflow,
    small_fp8_terms_after_a_large_one,
    outlier_channels_in_fp8,
)
