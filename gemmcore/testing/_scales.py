"""Cases about quantised operands: each runs for every kind of problem that the kernel takes."""

import math
from collections.abc import Callable, Iterator

import torch

from gemmcore import GemmSpec, Problem, Quantized
from gemmcore._reference.buffers import bits
from gemmcore._reference.problems import scale_variants
from gemmcore._reference.specs import Data
from gemmcore.formats import FLOATS, named
from gemmcore.formats._quantized import stored
from gemmcore.testing._subject import Skipped, Subject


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
    return (subject.spec(problem, data) for problem in problems)


def every_scale_byte(subject: Subject) -> None:
    """Each row of an MXFP4 b has another. 0 is not zero, 254 does not overflow, and 255 is NaN."""

    def wanted(problem: Problem) -> bool:
        return (
            problem.b.format == "mxfp4"
            and problem.formats[0] in (*FLOATS, "mxfp4")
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
            return problem.operands[role].format.startswith("fp8") and not problem.quantize_a

        for spec in _specs(subject, wanted, 16, 256, 64):
            codes, partner = bits(stored(getattr(spec, role))).zero_(), stored(getattr(spec, other))
            rows = torch.arange(len(codes), device=codes.device)
            bits(partner).fill_(0x22 if partner.dtype == torch.uint8 else 0)  # MXFP4's code for 1, twice
            if partner.dtype != torch.uint8:
                partner.copy_(torch.ones((), device=partner.device))
            for first in range(0, 256, len(codes)):
                codes[rows, rows % codes.shape[1]] = (rows + first).to(codes.dtype)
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
    random_numbers,
    mxfp4_tails,
    quantised_in_the_call,
    splits_among_scale_blocks,
)
