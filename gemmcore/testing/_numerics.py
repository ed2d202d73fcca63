"""Cases about values: each runs for every plain format that the kernel takes."""

import itertools
import math
from collections.abc import Iterator

import torch

from gemmcore import GemmSpec
from gemmcore._reference.buffers import bits
from gemmcore._reference.judging import ConformanceError
from gemmcore._reference.specs import Data
from gemmcore.formats import FLOATS
from gemmcore.formats._registry import can_be_dense
from gemmcore.testing._subject import Skipped, Subject


def _specs(subject: Subject, operands: tuple[str, ...], k: int, data: Data) -> Iterator[GemmSpec]:
    rows = [
        formats for formats in subject.support.formats if can_be_dense(formats) and formats[0] in operands
    ]
    if not rows:
        raise Skipped(f"the kernel takes no plain {' or '.join(operands)}")
    return (subject.spec(subject.problem(7, 40, k, formats), data) for formats in rows)


def random_values_twice(subject: Subject) -> None:
    """Within the error bound, and the same bits on every run."""
    for k in (133, 4112):
        for spec in _specs(subject, (*FLOATS, "int8"), k, "normal"):
            first = bits(subject.check(spec, exact=False)).clone()
            if not all(torch.equal(first, bits(subject.run(spec))) for _ in range(3)):
                raise ConformanceError(f"two runs of {spec.problem} gave different bits")


def cancelling_halves(subject: Subject) -> None:
    """Partial sums far beyond fp16's range cancel, leaving a small result."""
    for spec in _specs(subject, FLOATS, 4096, "integers"):
        half = spec.a.shape[1] // 2
        spec.a[:, :half] = spec.a[:, :half].abs()
        spec.b[:, :half] = spec.b[:, :half].abs()
        spec.a[:, half : 2 * half] = -spec.a[:, :half]
        spec.b[:, half + 1 : 2 * half] = spec.b[:, 1:half]
        subject.check(spec)


def infinities_and_nans(subject: Subject) -> None:
    """They reach the results that they are part of, and no others."""
    for spec in _specs(subject, FLOATS, 133, "integers"):
        spec.a[-1, -1] = math.inf
        spec.b[0, 0] = math.nan
        spec.b[-1, spec.b.shape[1] // 2] = -math.inf
        subject.check(spec)


def subnormal_operands(subject: Subject) -> None:
    """16-bit subnormals, which real fp16 weights have, are not flushed to zero."""
    for small, other in (("a", "b"), ("b", "a")):
        for spec in _specs(subject, ("fp16", "bf16"), 133, "integers"):
            info = torch.finfo(spec.a.dtype)
            getattr(spec, small).mul_(info.smallest_normal).mul_(info.eps)
            getattr(spec, other).mul_(
                1 if info.dtype == "float16" else 2.0**100
            )  # so that products are normal
            subject.check(spec.replace(bias=None))


def extreme_integers(subject: Subject) -> None:
    """Sums of int8 products pass 2^24, where fp32 stops counting."""
    for spec in _specs(subject, ("int8",), 4112, "integers"):
        spec.a.bitwise_and_(1).sub_(127).sub_(1)
        spec.b.bitwise_and_(1).sub_(127).sub_(1)
        subject.check(spec)


def forced_splits(subject: Subject) -> None:
    """More splits than K has work for, with NaN where scratch memory comes from; and the same bits twice."""
    if not (counts := subject.support.split_k):
        raise Skipped("the kernel takes no split_k")
    for k, count in itertools.product((128, 4112), (4, 13)):
        spec = subject.spec(subject.problem(17, 72, k).replace(split_k=counts.nearest(count)), "normal")
        results = []
        for _ in range(2):
            sizes = (size * spec.problem.m * spec.problem.n for size in range(1, 2 * count))
            poisoned = [subject.empty("fp32", size).fill_(math.nan) for size in sizes]
            del poisoned
            results.append(bits(subject.check(spec, exact=False)).clone())
        if not torch.equal(*results):
            raise ConformanceError(f"two runs of {spec.problem} gave different bits")


CASES = (
    random_values_twice,
    forced_splits,
    cancelling_halves,
    infinities_and_nans,
    subnormal_operands,
    extreme_integers,
)
