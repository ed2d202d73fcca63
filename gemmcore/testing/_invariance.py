"""Cases about `batch_invariant`: a row has the same bits in any company."""

import functools
from collections.abc import Callable, Iterator

import torch

from gemmcore import Problem
from gemmcore._base.devices import is_accelerator
from gemmcore._problem.problem import repackings
from gemmcore._reference.buffers import bits
from gemmcore._reference.judging import ConformanceError, check_result
from gemmcore._reference.problems import scale_variants
from gemmcore._weights.prepare import prepare_as
from gemmcore.formats import FLOATS
from gemmcore.formats._registry import FormatRow
from gemmcore.testing._functions import with_epilogue
from gemmcore.testing._subject import Subject

# On both sides of the sizes at which tiles change.
TOKENS = (1, 2, 9, 16, 17, 33, 64, 65, 130, 257, 520, 1030)


def check_rows(subject: Subject, problem: Problem, tokens: tuple[int, ...]) -> None:
    spec = subject.spec(problem.replace(batch_invariant=True), "normal")
    if not subject.admits(spec.problem):
        subject.check(spec, exact=False)
        return
    if isinstance(spec.a, torch.Tensor) and spec.a.dtype == torch.bfloat16:
        spec.a[-1, 0] = 2.0**-100  # for which a kernel may take other instructions
    repacked = (prepare_as(spec.b, each) for each in repackings(problem.b, subject.support.b.layouts))
    for b in (spec.b, *repacked):
        whole = subject.run(spec.replace(b=b))
        check_result(whole, spec, exact=False)
        for count in (each for each in tokens if each < problem.m):
            start = 7 * count % (problem.m - count)
            rows = slice(start, start + count)
            part = spec.replace(a=spec.a[rows], b=b, out=None, epilogue=spec.epilogue and spec.epilogue[rows])
            if not torch.equal(bits(subject.run(part)), bits(whole[rows])):
                raise ConformanceError(f"rows {start} to {rows.stop} of {spec.problem} have other bits alone")


def is_thorough(subject: Subject) -> bool:
    """Many sizes are worth their time only where they get other configs."""
    return is_accelerator(subject.device) and subject.kernel.config is not None


def rows_alone(subject: Subject, row: FormatRow) -> None:
    if not is_thorough(subject):
        return check_rows(subject, subject.problem(35, 24, 2336, row), (1, 17))
    for sizes in ((2100, 4096, 2048), (1100, 136, 7168), (300, 1001, 1001)):
        for problem in scale_variants(subject.support, subject.problem(*sizes, row)):
            if problem.a.scale != "block" and problem.a_scale != "tensor":  # rows that share scales
                check_rows(subject, problem, TOKENS)


def rows_alone_with_an_epilogue(subject: Subject) -> None:
    """In the usual result format, which may leave the kernel by several ways."""
    sizes = (2100, 2048, 512) if is_thorough(subject) else (5, 37, 64)
    for row in [row for row in subject.support.formats if row[2] in FLOATS][:1]:
        check_rows(subject, with_epilogue(subject.problem(*sizes, row)), TOKENS)


def cases(subject: Subject) -> Iterator[tuple[str, Callable[[Subject], None]]]:
    """One for each pair of operands, so that processes can share their hundreds of compilations.

    Each has the widest result, in which any change of order shows.
    """
    rows = {row[:2]: row for row in sorted(subject.rows, key=lambda row: row[2] == "fp32")}
    for (a, b), row in rows.items():
        yield f"rows alone of {a} by {b}", functools.partial(rows_alone, row=row)
    yield "rows alone with an epilogue", rows_alone_with_an_epilogue
