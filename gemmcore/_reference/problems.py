"""From a kernel's `Support` to problems that it admits."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

from gemmcore._problem.clauses import Access
from gemmcore._problem.problem import LAYOUTS, MATRIX_LAYOUTS, MAX_ALIGNMENT, Operand, Problem, repackings
from gemmcore._problem.rules import scale_kinds
from gemmcore._problem.support import Support
from gemmcore.formats._registry import FormatRow, can_be_dense, named

MAX_PAIRINGS = 28
"""Up to so many, each way to scale `a` meets each of `b`. Beyond it, each meets one."""


def plain(access: Access, name: str, preferred: str = "packed", scale: str | None = None) -> Operand:
    """The most ordinary operand that the access admits. That is never in a packing."""
    layouts = [each for each in access.layouts if each in MATRIX_LAYOUTS or each == preferred] or ["packed"]
    return Operand(format=name, layout=preferred if preferred in layouts else layouts[0], scale=scale)


def scalings_of(name: str) -> list[str]:
    """The format's choices of scaling, its default first. Some formats have none."""
    return [each for each in named(name).scalings if each]


def admitted(role: str, access: Access, like: Operand) -> list[Operand]:
    """In each plain layout and alignment; or as it is, where the kernel takes only a packing."""
    return [
        like.replace(layout=layout, alignment=alignment)
        for layout in access.layouts
        for alignment in alignments_of(like.format)
        if alignment >= access.alignment and layout in (LAYOUTS if role == "bias" else MATRIX_LAYOUTS)
    ] or [like]


def alignments_of(name: str) -> list[int]:
    return [size for size in (16, 8, 4, 2, 1) if size >= named(name).dtype.itemsize]


def nearest_problem(support: Support, m: int, n: int, k: int, formats: FormatRow | None = None) -> Problem:
    """The admitted problem nearest to these sizes, with ordinary operands and no bias."""
    formats = formats or support.formats[0]

    def operand(role: str, name: str) -> Operand:
        possible = [] if can_be_dense(formats) else [*support.scalings(role, name), *scalings_of(name)]
        return plain(getattr(support, role), name, scale=next(iter(possible), None))

    a, b, out = operand("a", formats[0]), operand("b", formats[1]), plain(support.out, formats[2])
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


def nearest_size(support: Support, like: Problem, name: str, size: int) -> int:
    """For "m", "n" or "k": the nearest size that the kernel admits, and that such a problem can have."""
    dim, pairs = getattr(support, name), 2 if like.gated else 1
    step, least = 1, 0
    if name == "k":
        step = valid_k(1, like.formats)
        if like.moe:  # H is the second GEMM's N too
            step, least = math.lcm(step, support.n.multiple_of), support.n.min
    elif name == "n":
        step = pairs
        if like.moe:  # and I its K
            down = valid_k(1, (like.formats[0], like.moe.down.format, like.out.format))
            step, least = pairs * math.lcm(down, support.k.multiple_of), pairs * support.k.min
    step = math.lcm(step, dim.multiple_of)
    size = -(-max(size, least, dim.min) // step) * step
    return size if dim.max is None else min(size, dim.max // step * step)


def sized(support: Support, like: Problem, m: int, n: int, k: int) -> Problem:
    """The same problem, as near to these sizes as the kernel admits."""
    sizes = {"m": m, "n": n, "k": k}
    return like.model_copy(
        update={name: nearest_size(support, like, name, each) for name, each in sizes.items()}
    )


def scale_variants(support: Support, problem: Problem) -> Iterator[Problem]:
    """The problem, and the same with a sample of the scales that the kernel takes, and with `quantize_a`."""
    yield problem
    if not named(problem.out.format).dtype.is_floating_point:
        return
    chance = random.Random(f"{problem.formats} {problem.k}")

    def choices(role: str, operand: Operand) -> list[Operand]:
        if not scalings_of(operand.format):
            return [operand]
        changed = {each: operand.replace(scale=each) for each in support.scalings(role, operand.format)}
        taken = [
            name for name, each in changed.items() if not each.is_repacked or repackings(each, [each.layout])
        ]
        return [changed[each] for each in sampled(taken, chance)]

    of_a = [{"a": each} for each in choices("a", problem.a)] + list(_quantizations(support, problem))
    of_b = choices("b", problem.b)
    if len(of_a) * len(of_b) <= MAX_PAIRINGS:
        pairs = list(itertools.product(of_b, of_a))
    else:
        pairs = [(of_b[i % len(of_b)], of_a[i % len(of_a)]) for i in range(max(len(of_a), len(of_b)))]
    variants = (problem.replace(b=b, **changes) for b, changes in pairs)
    yield from (each for each in variants if each != problem)


def sampled(scalings: Sequence[str], chance: random.Random) -> list[str]:
    """A few, the first among them, that have between them every word: "group32", "fp16", "zero" and so on."""
    found = [name for name in scalings if name == scalings[0] or "_" not in name]
    words = {name: set(name.split("_")) for name in chance.sample(scalings, len(scalings)) if "_" in name}
    missing = {word for each in words.values() for word in each}.difference(
        *(words.get(n, ()) for n in found)
    )
    while missing:
        found.append(max(words, key=lambda name: len(words[name] & missing)))
        missing -= words[found[-1]]
    return found


def _quantizations(support: Support, problem: Problem) -> Iterator[dict[str, Any]]:
    """The changes that ask for `quantize_a`: from each type per row, and from one by each other kind."""
    name = problem.a.format
    if not named(name).scalings or not support.quantizes:
        return
    for index, kind in enumerate(each for each in scale_kinds(name) if each in support.a_scale_kinds):
        sources = support.quantizes
        for source in sources if kind == "row" else [sources[index % len(sources)]]:
            changes = {"a": plain(support.a, source), "quantize_a": name, "a_scale": kind}
            if problem.model_copy(update=changes).multiplied_a.scale in (None, *support.scalings("a", name)):
                yield changes
