"""The grouped and MoE problems that a kernel's `Support` calls for."""

import functools
import itertools
import math
import random
from collections.abc import Iterator

from gemmcore import Operand, Problem, Support
from gemmcore._functions.elementwise import SWIGLU
from gemmcore._functions.expression import Expression, Gating, Step
from gemmcore._problem.problem import Fusion, Kind, Moe, repackings
from gemmcore._problem.rules import MAX_GROUPS, MAX_TOP_K
from gemmcore._reference.problems import admitted, nearest_problem, plain, scale_variants, sized
from gemmcore.formats import FLOATS, named
from gemmcore.testing._subject import Subject, cost, spread

# (E, M, N, K), with M the rows or the ids: one row to many tiles for a group, and edges next to tile sizes.
SIZES = (
    *(
        (1, 1, 1, 1),
        (1, 70, 136, 64),
        (2, 2, 40, 4112),
        (8, 8, 264, 264),
        (3, 17, 17, 1025),
        (64, 16, 72, 128),
    ),
    *((7, 129, 129, 257), (33, 257, 64, 65), (4, 520, 520, 136), (5, 1300, 136, 520), (128, 1030, 24, 128)),
    *(
        (6, 0, 40, 64),
        (3, 9, 0, 64),
        (3, 9, 40, 0),
        (4, 12, 256, 128),
        (32, 4, 2880, 2880),
        (8, 4100, 1032, 1024),
    ),
)
TOP_KS = (2, 1, 8, 3, 4, 6)

MOST_RECIPES = 48
"""Of more ways to store and scale the operands than this, a sample is run."""
RANDOM_PROBLEMS = 16


def activations(support: Support) -> list[Fusion]:
    """One for each way in which the kernel takes any: SwiGLU, with its rows in either order, and SiLU."""
    silu = Expression(steps=(Step(op="silu", of=(0,)),))
    return [*map(swiglu, support.gated), *[Fusion(expression=silu)] * support.epilogues]


def swiglu(gating: Gating) -> Fusion:
    return Fusion(expression=SWIGLU.function.expression.replace(gated=gating))


@functools.lru_cache(64)
def recipes(support: Support, kind: Kind) -> list[Problem]:
    """A small problem of that kind for each way in which the kernel takes its operands stored and scaled."""
    found: list[Problem] = []
    for formats in spread(support.formats):
        for each in scale_variants(support, nearest_problem(support, 1, 1, 1, formats)):
            if kind == "grouped":
                found.append(each.replace(groups=support.groups.nearest(1)))
            elif (layer := _as_layer(support, each)) is not None:
                found.append(layer)
    return list(dict.fromkeys(found))


def _as_layer(support: Support, problem: Problem) -> Problem | None:
    """None unless a MoE layer can have those formats: x and the result are floats of one type."""
    own = problem.out.format
    is_own = own in support.quantizes if problem.quantize_a else problem.a.format == own
    if own not in FLOATS or not is_own or not (functions := activations(support)):
        return None
    moe = Moe(top_k=support.top_k.nearest(1), down=problem.b, prepared=problem.prepared)
    fields = {
        "a": plain(support.a, own),
        "epilogue": functions[0],
        "moe": moe,
        "groups": support.groups.nearest(1),
    }
    return sized(support, problem.model_copy(update=fields), 1, 1, 1)


def shaped(support: Support, like: Problem, groups: int, m: int, n: int, k: int, top_k: int = 2) -> Problem:
    """The nearest admitted problem in which so many groups share M rows, or M ids."""
    changes: dict[str, object] = {"groups": support.groups.nearest(groups)}
    if like.moe:
        top_k = support.top_k.nearest(top_k)
        changes["moe"], m = like.moe.model_copy(update={"top_k": top_k}), math.ceil(m / top_k)
    return sized(support, like.model_copy(update=changes), m, n, k)


def with_biases(support: Support, problem: Problem) -> Problem:
    """For each GEMM in which the kernel takes one: a row of it must be as well aligned as it asks."""

    def bias(stage: Problem) -> Operand | None:
        name = stage.out.format
        if not support.bias or stage.n * named(name).dtype.itemsize % support.bias.alignment:
            return None
        return plain(support.bias, name, "vector")

    first, *second = map(bias, problem.stages)
    return problem.replace(bias=first, moe=problem.moe and problem.moe.replace(down_bias=second[0]))


def usual(subject: Subject, kind: Kind, groups: int, m: int, n: int, k: int, top_k: int = 2) -> Problem:
    """In the kernel's first formats, with biases."""
    support = subject.support
    return with_biases(support, shaped(support, recipes(support, kind)[0], groups, m, n, k, top_k))


def sampled_recipes(support: Support, kind: Kind, most: int = MOST_RECIPES) -> list[Problem]:
    """Every pair of formats before any pair comes twice."""
    every = recipes(support, kind)
    by_pair: dict[tuple[str, ...], list[Problem]] = {}
    for each in [every[0], *random.Random(0).sample(every[1:], len(every) - 1)]:
        by_pair.setdefault(each.formats[:2], []).append(each)
    turns = itertools.chain.from_iterable(itertools.zip_longest(*by_pair.values()))
    return [each for each in turns if each][:most]


def problems(subject: Subject, kind: Kind) -> Iterator[Problem]:
    """At each size and limit, in each recipe and layout, and then with everything varied at once."""
    support = subject.support
    for sizes, top_k in zip(SIZES, itertools.cycle(TOP_KS)):
        yield usual(subject, kind, *sizes, top_k)
    yield from _at_the_limits(subject, kind)
    for recipe, (groups, m) in zip(sampled_recipes(support, kind), itertools.cycle(((5, 4), (3, 70)))):
        yield with_biases(support, shaped(support, recipe, groups, m, 272, 272))
    base = usual(subject, kind, 3, 21, 48, 136)
    for role, operand in base.operands.items():
        weakest = {each.layout: each for each in admitted(role, getattr(support, role), operand)}
        yield from (base.replace(**{role: each}) for each in weakest.values())
    if base.moe:
        for ids, weights in (("int64", "bf16"), ("int64", "fp32"), ("int32", "fp16")):
            yield base.replace(moe=base.moe.replace(ids=ids, weights=weights))
    for function, m in itertools.product(activations(support), (2, 40, 600)):
        if base.out.format in FLOATS:
            yield with_biases(
                support, shaped(support, base.model_copy(update={"epilogue": function}), 4, m, 272, 136)
            )
    yield from _random_problems(subject, kind)


def _at_the_limits(subject: Subject, kind: Kind) -> Iterator[Problem]:
    support, base = subject.support, usual(subject, kind, 3, 40, 16, 32)
    for groups in {*support.groups.inside(), *support.groups.outside(), support.groups.nearest(MAX_GROUPS)}:
        if 1 <= groups <= MAX_GROUPS:
            yield base.replace(groups=groups)
    for top_k in {*support.top_k.inside(), *support.top_k.outside(), support.top_k.nearest(MAX_TOP_K)}:
        if base.moe and 1 <= top_k <= MAX_TOP_K:
            yield base.replace(groups=support.groups.nearest(20), moe=base.moe.replace(top_k=top_k))
    yield from (base.replace(m=m) for m in {*support.m.inside(), *support.m.outside()} if m < 2**16)


def _random_problems(subject: Subject, kind: Kind) -> Iterator[Problem]:
    support, chance = subject.support, random.Random(0)
    for _ in range(RANDOM_PROBLEMS):
        like = chance.choice(recipes(support, kind))
        if like.out.format in FLOATS and (
            functions := [*activations(support), *[None] * (kind == "grouped")]
        ):
            like = like.model_copy(update={"epilogue": chance.choice(functions)})
        for shrink in range(16):
            groups, m, n, k = (round(2 ** chance.uniform(0, max(0, top - shrink))) for top in (7, 13, 13, 13))
            problem = shaped(support, like, groups, m, n, k, chance.choice(TOP_KS))
            if cost(problem) <= subject.budget:
                break
        yield with_biases(support, problem) if chance.random() < 0.5 else problem


def kinds_of_config(support: Support, kind: Kind) -> Iterator[Problem]:
    """Admitted problems that differ in more than their sizes, for the search for configs."""
    for index, base in enumerate(recipes(support, kind)):
        yield base
        for layout in repackings(base.b, support.b.layouts):
            b = base.b.replace(layout=layout)
            yield base.replace(prepared=True, b=b, moe=base.moe and base.moe.replace(down=b, prepared=True))
        if not index:
            yield base.replace(prepared=True, moe=base.moe and base.moe.replace(prepared=True))
            yield from [base.replace(batch_invariant=True)] if support.batch_invariant else ()
