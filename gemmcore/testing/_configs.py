"""The configs that a kernel chooses among, and the problems that get them."""

import itertools
import random
from collections.abc import Hashable, Iterable, Iterator
from typing import TypeVar

from gemmcore import Kernel, Operand, Problem, Support, Target
from gemmcore._problem.problem import repackings
from gemmcore._problem.target import as_target
from gemmcore._reference.problems import admitted, nearest_problem, scale_variants, sized
from gemmcore.testing import _routed
from gemmcore.testing._subject import Subject, cost

Config = TypeVar("Config", bound=Hashable)
Point = tuple[int, ...]

# Where `configs` looks: mostly one past a power of two, so that edge tiles are partly filled; and the
# same rounded up to 16, for configs that need whole vectors.
GRID = {
    "m": (1, 2, 3, 4, 7, 13, 17, 33, 65, 129, 193, 257, 321, 449, 513, 625, 1025, 4097),
    "n": (1, 17, 129, 257, 641, 1025, 2049, 4097, 8193, 28673),
    "k": (1, 65, 257, 1025, 2881, 4097, 9217, 16385, 32769, 49153, 65537),
}

# More N, in rows for each multiprocessor: heuristics count rounds of work over the chip.
ROWS_PER_MULTIPROCESSOR = (2, 4, 32, 48, 64)

# The same with groups, as (E, rows or ids, N, K, top_k).
ROUTED_GRID = (
    (2, 7, 32, 128),
    (1, 2, 4, 8, 16, 33, 65, 129, 513, 1025, 2049, 8193, 32769),
    (17, 129, 641, 1537, 4097),
    (65, 257, 1025, 2881, 7169),
    (1, 4, 8),
)

SAMPLE = 40
MOST_POINTS = 4000
"""Of the grid, for all of a kernel's formats and layouts but the plainest, if it has many configs."""
MOST_CONFIGS = 100
"""Formats times tiles make thousands. Of more than this a sample is run, unless large cases are asked for."""


def covering(every: Iterable[Config], most: int = MOST_CONFIGS) -> list[Config]:
    """A sample with every value of every field, and then with as many pairs of those as there is room for."""
    every = list(every)
    if len(every) <= most:
        return every
    random.Random(0).shuffle(every)
    chosen: dict[Config, None] = {}
    for together in (1, 2):
        seen = {each for config in chosen for each in itertools.combinations(fields(config), together)}
        for config in every:
            own = set(itertools.combinations(fields(config), together))
            if own - seen and (together == 1 or len(chosen) < most):
                seen |= own
                chosen[config] = None
    return list(chosen)


def fields(config: Hashable, path: Point = ()) -> list[tuple[Point, Hashable]]:
    """The values within a config that is made of tuples, each with its place."""
    if not isinstance(config, tuple):
        return [(path, config)]
    return [each for index, part in enumerate(config) for each in fields(part, (*path, index))]


def config_problems(subject: Subject) -> Iterator[Problem]:
    """For each config, the smallest problem that gets it and the largest within the budget."""
    found = configs(subject.kernel, subject.target)
    for problems in map(found.__getitem__, found if subject.large else covering(found)):
        yield problems[0]
        yield from [problem for problem in problems if cost(problem) <= subject.budget][-1:]


def configs(kernel: Kernel, target: Target | str) -> dict[Hashable, list[Problem]]:
    """The configs that `kernel.config` gives over a grid of admitted problems, with those, cheapest first."""
    support, target = kernel.support, as_target(target)
    if kernel.config is None or not support.runs_on(target):
        return {}
    grid = GRID | {
        "n": (*GRID["n"], *(rows * target.multiprocessors - 1 for rows in ROWS_PER_MULTIPROCESSOR))
    }

    def plain_ones(like: Problem, point: Point) -> Iterator[Problem]:
        near = (sized(support, like, *(size + -size % step for size in point)) for step in (1, 16))
        return iter(dict.fromkeys(near))

    def routed_ones(like: Problem, point: Point) -> Iterator[Problem]:
        groups, m, n, k, top_k = point
        near = (_routed.shaped(support, like, groups, m, n + -n % s, k + -k % s, top_k) for s in (1, 128))
        return (each for each in near if not support.refusals(each, target))

    found: dict[Hashable, list[Problem]] = {}
    for kind in support.kinds:
        is_plain, chance = kind == "gemm", random.Random(0)
        axes = grid.values() if is_plain else (*ROUTED_GRID[:4], ROUTED_GRID[4] if kind == "moe" else (1,))
        everywhere = list(itertools.product(*axes))
        cheapest: dict[Hashable, tuple[int, Point]] = {}
        likes = _kinds(support) if is_plain else _routed.kinds_of_config(support, kind)
        taken = [like for like in dict.fromkeys(likes) if not (is_plain and support.refusals(like, target))]
        for index, like in enumerate(taken):
            # The plainest problem gets the whole grid. The others get a sample, and the sizes that mattered.
            sample = chance.sample(everywhere, SAMPLE) if index else everywhere
            points = list(dict.fromkeys(sample + [point for _, point in cheapest.values()]))
            if index and len(found) > MOST_CONFIGS:
                points = chance.sample(points, min(len(points), max(1, MOST_POINTS // len(taken))))
            for point in points:
                for problem in (plain_ones if is_plain else routed_ones)(like, point):
                    config = kernel.config(problem, target)
                    found.setdefault(config, []).append(problem)
                    entry = cost(problem), point
                    cheapest[config] = min(cheapest.get(config, entry), entry)
    return {config: sorted(problems, key=cost) for config, problems in found.items()}


def _kinds(support: Support) -> Iterator[Problem]:
    """Admitted problems that differ in more than their sizes."""
    for formats in support.formats:
        base = nearest_problem(support, 1, 1, 1, formats)
        yield from scale_variants(support, base)
        yield base.replace(prepared=True)
        for layout in repackings(base.b, support.b.layouts):
            repacked = base.replace(prepared=True, b=base.b.replace(layout=layout))
            yield from scale_variants(support, repacked) if base.b.is_quantized else [repacked]
        if support.fp16_sums and formats[:2] == ("fp16", "fp16"):
            yield base.replace(fp16_sums=True)
        if support.split_k:
            yield base.replace(split_k=support.split_k.nearest(2))
        if support.batch_invariant and formats == support.formats[0]:
            yield base.replace(batch_invariant=True)
        if support.bias:
            yield base.replace(bias=admitted("bias", support.bias, base.out)[0])
        if support.batch_dims != 0:
            yield base.replace(batch=(3,))
            yield base.replace(batch=(131,))
        extremes = {role: _extremes(role, support, base.operands[role]) for role in ("a", "b", "out")}
        yield from (base.replace(a=a, b=b) for a, b in itertools.product(extremes["a"], extremes["b"]))
        yield from (base.replace(out=out) for out in extremes["out"])


def _extremes(role: str, support: Support, like: Operand) -> list[Operand]:
    """Each admitted layout but the plainest, at its best and at its worst alignment."""
    operands = admitted(role, getattr(support, role), like)
    alignments = (operands[0].alignment, operands[-1].alignment)
    return [operand for operand in operands if operand.alignment in alignments][1:] or operands[:1]
