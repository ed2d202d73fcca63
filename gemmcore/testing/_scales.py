"""Cases about quantised operands: each runs for every kind of problem that the kernel takes."""

import math
import random
from collections.abc import Callable, Iterator

import torch

from gemmcore import GemmSpec, Problem, Quantized
from gemmcore._reference.buffers import bits
from gemmcore._reference.problems import nearest_k, scale_variants
from gemmcore._reference.specs import Data
from gemmcore.formats import FLOATS, named
from gemmcore.formats._quantized import stored
from gemmcore.testing._subject import Skipped, Subject, unpacked

MOST_PROBLEMS = 96
"""For a kernel that takes more kinds of problem than this, a case runs a sample."""


def _specs(
    subject: Subject, wanted: Callable[[Problem], object], m: int, n: int, k: int, data: Data = "integers"
) -> Iterator[GemmSpec]:
    """Of the results' formats, only the last that the kernel lists."""
    rows = {formats[:2]: formats for formats in subject.rows if formats[2] != "int32"}.values()
    variants = (
        each for row in rows for each in scale_variants(subject.support, subject.problem(m, n, k, row))
    )
    problems = [problem for problem in variants if problem.is_quantized and wanted(problem)]
    if not problems:
        raise Skipped("the kernel takes no such quantised operands")
    sample = random.Random(k).sample(problems, MOST_PROBLEMS) if len(problems) > MOST_PROBLEMS else problems
    return (subject.spec(unpacked(problem), data) for problem in sample)


def every_scale_byte(subject: Subject) -> None:
    """Each row of an MXFP4 or MXFP8 b has another. 0 is not zero, 254 does not overflow, and 255 is NaN."""

    def wanted(problem: Problem) -> bool:
        return (
            problem.b.format in ("mxfp4", "mxfp8")
            and problem.formats[0] in (*FLOATS, "mxfp4", "mxfp8")
            and not problem.quantize_a
        )

    # Large activations meet the small scales, and small ones the large, so that fp32 holds every sum.
    for first, sign in ((0, 1), (128, -1)):
        for spec in _specs(subject, wanted, 4, 128, 64):
            scale = spec.b.scale
            scale.copy_(torch.arange(len(scale), device=scale.device).unsqueeze(1) % 128 + first)
            if isinstance(spec.a, Quantized):
                spec.a.scale.fill_(127 + 30 * sign)
            else:
                spec.a.mul_(2.0 ** (sign * (11 if spec.a.dtype == torch.float16 else 30)))
            subject.check(spec.replace(bias=None))


def every_fp8_code(subject: Subject) -> None:
    """Subnormals, both zeros and the NaNs, in each operand. Each meets a single 1, so no sum can hide it."""
    for role, other in ("ab", "ba"):

        def wanted(problem: Problem, role: str = role) -> bool:
            return "fp8" in problem.operands[role].format and not problem.quantize_a

        for spec in _specs(subject, wanted, 16, 256, 64):
            codes, partner = bits(stored(getattr(spec, role))).zero_(), stored(getattr(spec, other))
            rows = torch.arange(len(codes), device=codes.device)
            bits(partner).fill_(0x22 if partner.dtype == torch.uint8 else 0)  # MXFP4's code for 1, twice
            if partner.dtype != torch.uint8:
                partner.copy_(torch.ones((), device=partner.device))
            for first in range(0, 256, len(codes)):
                codes[rows, rows % codes.shape[1]] = (rows + first).to(codes.dtype)
                subject.check(spec.replace(bias=None))


def _weight_only(name: str) -> Callable[[Problem], bool]:
    return lambda problem: problem.b.format == name and problem.formats[0] in FLOATS


def _one_hot(a: torch.Tensor, first: int) -> None:
    """Each row meets one column of b, so that the result is that weight itself."""
    rows = torch.arange(len(a), device=a.device)
    a.zero_()[rows, (first + 17 * rows) % a.shape[1]] = 1


def every_nvfp4_scale(subject: Subject) -> None:
    """Subnormal, the largest, negative and NaN; several in one row, where no common factor can help."""
    for spec in _specs(subject, _weight_only("nvfp4"), 4, 128, 64):
        scale = bits(spec.b.scale)
        places = torch.arange(scale.numel(), device=scale.device).view(scale.shape)
        for count in (127, 256):
            scale.copy_(places * 37 % count)
            scale[0, :3] = scale.new_tensor([0x01, 0x07, 0x7E])[: scale.shape[1]]
            _one_hot(spec.a, count)
            subject.check(spec.replace(bias=None))


def nvfp4_does_not_overflow_on_the_way(subject: Subject) -> None:
    """32 products of 1 × 6 × 448 pass fp16's range, and a global scale of 0.001 makes them 86.016."""
    for spec in _specs(subject, _weight_only("nvfp4"), 1, 16, 32):
        spec.a.fill_(1)
        spec.b.data.fill_(0x77)
        bits(spec.b.scale).fill_(0x7E)
        spec.b.parts["global_scale"].fill_(1e-3)
        subject.check(spec.replace(bias=None), exact=False)


def integer_codes_far_from_their_zero_points(subject: Subject) -> None:
    """All of them, with scales from fp16's subnormals to the largest at which fp16 holds every weight."""

    def wanted(problem: Problem) -> bool:
        return problem.formats[0] in FLOATS and problem.b.scale in named(problem.b.format).inexact_scalings

    for spec in _specs(subject, wanted, 16, 136, 256, "normal"):
        scale = spec.b.scale
        powers = torch.arange(scale.numel(), device=scale.device).view(scale.shape) % 33 - 24
        scale.copy_(scale.sign() * powers.float().exp2())
        _one_hot(spec.a, 0)
        subject.check(spec.replace(bias=None))


def random_numbers(subject: Subject) -> None:
    """K ends within a block of scales, and with sums of one sign no rounding error cancels."""
    for spec in _specs(subject, lambda problem: True, 7, 136, 1824, "normal"):
        subject.check(spec, exact=False)
        for operand in (spec.a, spec.b):
            data = stored(operand)
            bits(data).bitwise_and_(0x77 if data.dtype == torch.uint8 else torch.iinfo(bits(data).dtype).max)
        subject.check(spec, exact=False)


def mxfp4_tails(subject: Subject) -> None:
    """gpt-oss's K, and others that end within a tile."""
    for k in (1664, 2880):
        for spec in _specs(subject, lambda problem: problem.b.format == "mxfp4", 5, 48, k):
            subject.check(spec)


def few_groups(subject: Subject) -> None:
    """K is one group, three of them, or an odd number that fills many tiles."""
    kinds = {spec.problem.b: spec.problem for spec in _specs(subject, lambda problem: True, 3, 40, 256)}
    for b, problem in kinds.items():
        size = (b.is_quantized and named(b.format).parts(b.scale)[0].k) or 0
        for count in (1, 3, 45) if size else ():
            subject.check_problem(
                problem.replace(k=nearest_k(subject.support, count * size, problem.formats))
            )


def quantised_in_the_call(subject: Subject) -> None:
    """By each rule. A row of zeros gives the bias; a NaN or an infinity gives NaN, in its own row only."""
    for spec in _specs(subject, lambda problem: problem.quantize_a, 5, 40, 160, "normal"):
        for row, value in ((1, math.nan), (2, -math.inf)):
            spec.a[row : row + 1, -1] = value
        spec.a[3:4] = 0
        for rounding in named(spec.quantize_a or "").roundings or (None,):
            subject.check(spec.replace(rounding=rounding), exact=False)


def splits_among_scale_blocks(subject: Subject) -> None:
    """K = 12800 is 100 blocks, which 8 splits cannot share evenly. With K = 272, most get none."""
    if not (counts := subject.support.split_k):
        raise Skipped("the kernel takes no split_k")
    for k in (12800, 272):
        for spec in _specs(subject, lambda problem: problem.b.scale == "block", 3, 136, k):
            subject.check(spec.replace(split_k=counts.nearest(8)))


CASES = (
    every_scale_byte,
    every_fp8_code,
    every_nvfp4_scale,
    nvfp4_does_not_overflow_on_the_way,
    integer_codes_far_from_their_zero_points,
    few_groups,
    random_numbers,
    mxfp4_tails,
    quantised_in_the_call,
    splits_among_scale_blocks,
)
