"""From a kernel's `Support` to problems that it admits."""

import math
from collections.abc import Iterator

from gemmcore._problem.clauses import Access
from gemmcore._problem.problem import MATRIX_LAYOUTS, MAX_ALIGNMENT, Operand, Problem, repackings, scaled
from gemmcore._problem.support import Support
from gemmcore.formats._registry import FormatRow, can_be_dense, named


def plain(access: Access, name: str, preferred: str = "packed", scale: str | None = None) -> Operand:
    """The most ordinary operand that the access admits. That is never in a packing."""
    layouts = [each for each in access.layouts if each in MATRIX_LAYOUTS or each == preferred] or ["packed"]
    return Operand(format=name, layout=preferred if preferred in layouts else layouts[0], scale=scale)


def scalings_of(name: str) -> list[str]:
    """The format's choices of scaling, its default first. Some formats have none."""
    return [each for each in named(name).scalings if each]


def nearest_problem(support: Support, m: int, n: int, k: int, formats: FormatRow | None = None) -> Problem:
    """The admitted problem nearest to these sizes, with ordinary operands and no bias."""
    formats = formats or support.formats[0]

    def operand(access: Access, name: str, taken: tuple[str, ...]) -> Operand:
        possible = [] if can_be_dense(formats) else scalings_of(name)
        return plain(access, name, scale=min(possible, key=lambda each: each not in taken, default=None))

    a, b, out = map(
        operand, (support.a, support.b, support.out), formats, (support.a_scales, support.b_scales, ())
    )
    m, n, k = support.m.nearest(m), support.n.nearest(n), nearest_k(support, k, formats)
    return in_admitted_packing(support, Problem(m=m, n=n, k=k, a=a, b=b, out=out))


def in_admitted_packing(support: Support, problem: Problem) -> Problem:
    """The problem with its weight repacked, if the kernel takes that in no plain layout."""
    packings = repackings(problem.b, support.b.layouts)
    if not packings or set(support.b.layouts) & set(MATRIX_LAYOUTS):
        return problem
    return problem.replace(prepared=True, b=problem.b.replace(layout=packings[0], alignment=MAX_ALIGNMENT))


def valid_k(k: int, formats: FormatRow) -> int:
    """The first K from `k` on that both operands can have."""
    return k + -k % math.lcm(*(named(name).k_multiple for name in formats))


def nearest_k(support: Support, k: int, formats: FormatRow) -> int:
    """A valid one, even where the kernel takes no such formats."""
    step, k = math.lcm(support.k.multiple_of, valid_k(1, formats)), support.k.nearest(k)
    above = k + -k % step
    return above if support.k.admits(above) or k < step else k - k % step


def scale_variants(support: Support, problem: Problem) -> Iterator[Problem]:
    """The problem, and the same with each pair of scales that the kernel takes, and with `quantize_a`."""
    yield problem
    if not named(problem.out.format).dtype.is_floating_point:
        return

    def choices(operand: Operand, taken: tuple[str, ...]) -> list[Operand]:
        scales = scalings_of(operand.format)
        changed = [operand.replace(scale=each) for each in scales if each in taken] if scales else [operand]
        return [each for each in changed if not each.is_repacked or repackings(each, [each.layout])]

    name = problem.a.format
    can_quantize = named(name).scalings and scaled(name).scale in (None, *support.a_scales)
    for b in choices(problem.b, support.b_scales):
        pairs = (problem.replace(a=a, b=b) for a in choices(problem.a, support.a_scales))
        yield from (each for each in pairs if each != problem)
        for source in support.quantizes if can_quantize else ():
            yield problem.replace(a=plain(support.a, source), b=b, quantize_a=name)
