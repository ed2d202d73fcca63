"""From a kernel's `Support` to problems that it admits."""

import math
from collections.abc import Iterator

from gemmcore._problem.problem import Operand, Problem
from gemmcore._problem.clauses import Access
from gemmcore._problem.support import Support
from gemmcore.formats._names import MX_BLOCK, SCALINGS, Format, Formats, Scaling, can_be_dense


def plain(access: Access, name: Format, preferred: str = "packed", scale: Scaling | None = None) -> Operand:
    """The most ordinary operand that the access admits."""
    layouts = [layout for layout in access.layouts if layout != "vector" or preferred == "vector"]
    return Operand.model_validate(
        {"format": name, "layout": preferred if preferred in layouts else layouts[0], "scale": scale}
    )


def nearest_problem(support: Support, m: int, n: int, k: int, formats: Formats | None = None) -> Problem:
    """The admitted problem nearest to these sizes, with ordinary operands and no bias."""
    formats = formats or support.formats[0]

    def operand(access: Access, name: Format, taken: tuple[Scaling, ...]) -> Operand:
        possible = () if can_be_dense(formats) else SCALINGS.get(name, ())
        scale = min(possible, key=lambda each: (each not in taken, each != "row"), default=None)
        return plain(access, name, scale=scale)

    a, b, out = map(
        operand, (support.a, support.b, support.out), formats, (support.a_scales, support.b_scales, ())
    )
    m, n, k = support.m.nearest(m), support.n.nearest(n), nearest_k(support, k, formats)
    return Problem(m=m, n=n, k=k, a=a, b=b, out=out)


def nearest_k(support: Support, k: int, formats: Formats) -> int:
    """A valid one, even where the kernel takes no such formats."""
    if "mxfp4" not in formats:
        return support.k.nearest(k)
    step = math.lcm(support.k.multiple_of, MX_BLOCK)
    k = support.k.nearest(k)
    above = k + -k % step
    return above if support.k.admits(above) or k < step else k - k % step


def scale_variants(support: Support, problem: Problem) -> Iterator[Problem]:
    """The problem, and the same with each pair of scales that the kernel takes, and with `quantize_a`."""
    yield problem
    if problem.out.format == "int32":
        return

    def choices(operand: Operand, taken: tuple[Scaling, ...]) -> list[Operand]:
        scales = SCALINGS.get(operand.format)
        return [operand.replace(scale=each) for each in scales if each in taken] if scales else [operand]

    for b in choices(problem.b, support.b_scales):
        pairs = (problem.replace(a=a, b=b) for a in choices(problem.a, support.a_scales))
        yield from (each for each in pairs if each != problem)
        name = problem.a.format
        if name == "mxfp4" or (name in SCALINGS and "row" in support.a_scales):
            for source in support.quantizes:
                yield problem.replace(a=plain(support.a, source), b=b, quantize_a=name)
