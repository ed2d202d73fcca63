"""The problems that a kernel's `Support` calls for: at its limits, in each layout, and for each config."""

import itertools
import random
from collections.abc import Hashable, Iterator

from gemmcore import Kernel, Operand, Problem, Support, Target
from gemmcore._problem.problem import LAYOUTS, MATRIX_LAYOUTS, repackings
from gemmcore._problem.rules import SCALE_KINDS
from gemmcore._problem.target import as_target
from gemmcore._reference.problems import (
    admitted,
    alignments_of,
    nearest_problem,
    scale_variants,
    scalings_of,
    sized,
    valid_k,
)
from gemmcore.formats import FLOATS, registered
from gemmcore.formats._registry import bias_formats, valid_rows
from gemmcore.testing import _routed
from gemmcore.testing._subject import Subject, cost, with_operand

# Next to the tile sizes that kernels commonly have.
EDGES = (1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 127, 129, 255, 257, 513, 1023, 1025, 2049, 4097)

# Sizes that have broken other libraries, as (M, N, K).
KNOWN_SIZES = (
    (128, 128, 133),
    (4, 64, 1368),
    (4, 5472, 64),
    (8, 64, 64),
    (4, 4097, 4112),
    (0, 37, 64),
    (5, 0, 64),
    (5, 37, 0),
    (0, 0, 0),
)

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

RANDOM_PROBLEMS = 48

Point = tuple[int, ...]


def size_problems(subject: Subject) -> Iterator[Problem]:
    """Each size just inside and outside its limits and at tile edges, and the sizes of known faults."""
    base, smallest = subject.problem(), subject.problem(1, 1, 1)
    for name in ("m", "n", "k"):
        dim = getattr(subject.support, name)
        for size in sorted({*dim.inside(), *dim.outside(), *map(dim.nearest, EDGES)}):
            size = valid_k(size, base.formats) if name == "k" else size
            problem = base.replace(**{name: size})
            yield problem if cost(problem) <= subject.budget else smallest.replace(**{name: size})
    for m, n, k in KNOWN_SIZES:
        yield base.replace(m=m, n=n, k=valid_k(k, base.formats))
        yield subject.problem(m, n, k)


def operand_problems(subject: Subject) -> Iterator[Problem]:
    """Every format, layout, alignment, bias and batch, one at a time, whether it is admitted or not."""
    # Each pair of operands once, and with every result where the kernel takes the pair.
    pairs = {formats[:2]: formats for formats in reversed(valid_rows())}
    taken = {formats[:2] for formats in subject.support.formats}
    for formats in (row for row in valid_rows() if row[:2] in taken or row == pairs[row[:2]]):
        problem = subject.problem(8, formats=formats)
        yield problem.replace(bias=None)
        if formats in subject.support.formats:
            yield from (with_operand(problem, "bias", format=name) for name in bias_formats(formats[2]))
    scalings = tuple(f"{name}:*" for name in registered() if scalings_of(name))
    anything = subject.support.model_copy(
        update={"a_scales": scalings, "b_scales": scalings, "quantizes": FLOATS, "a_scale_kinds": SCALE_KINDS}
    )
    for formats in {row[:2]: row for row in subject.rows if row[2] != "int32"}.values():
        yield from scale_variants(anything, subject.problem(133, 137, 272, formats))
    base = subject.problem()
    for role in ("a", "b", "out", "bias"):
        name = base.operands.get(role, base.out).format
        for layout, alignment in itertools.product(
            LAYOUTS if role == "bias" else MATRIX_LAYOUTS, alignments_of(name)
        ):
            yield with_operand(base, role, layout=layout, alignment=alignment)
    yield base.replace(prepared=True)
    yield from (
        subject.problem(formats=formats).replace(fp16_sums=True)
        for formats in subject.support.formats
        if formats[:2] == ("fp16", "fp16")
    )
    for k, count in ((128, 1), (128, 4), (2888, 3), (2888, 8), (2888, 9), (2888, 50)):
        yield subject.problem(37, 133, k).replace(split_k=count)
    yield base.replace(batch=(3,))
    yield base.replace(groups=3)
    for batch in ((3,), (2, 3), (2, 3, 2)):
        for role in ("a", "b", "out", "bias"):
            yield with_operand(base.replace(batch=batch), role, layout="row")


def random_problems(subject: Subject) -> Iterator[Problem]:
    """Admitted problems in which everything varies at once."""
    support, chance = subject.support, random.Random(0)
    for _ in range(RANDOM_PROBLEMS):
        formats = chance.choice(support.formats)
        batch = tuple(chance.randint(2, 3) for _ in range(chance.randint(0, _most_batch_dims(support))))
        for shrink in range(16):
            m, n, k = (round(2 ** chance.uniform(0, max(0, top - shrink))) for top in (10, 15, 14))
            problem = nearest_problem(support, m, n, k, formats).replace(batch=batch)
            if cost(problem) <= subject.budget:
                break
        if len(variants := list(scale_variants(support, problem))) > 1:
            problem = chance.choice(variants)
        changes = {
            role: chance.choice(admitted(role, getattr(support, role), operand))
            for role, operand in problem.operands.items()
        }
        if support.bias and chance.random() < 0.7:
            changes["bias"] = chance.choice(admitted("bias", support.bias, problem.out))
        split_k = (
            support.split_k.nearest(chance.randint(1, 12))
            if support.split_k and chance.random() < 0.3
            else None
        )
        yield problem.replace(prepared=chance.random() < 0.3, split_k=split_k, **changes)


def config_problems(subject: Subject) -> Iterator[Problem]:
    """For each config, the smallest problem that gets it and the largest within the budget."""
    for problems in configs(subject.kernel, subject.target).values():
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
        return (sized(support, like, *(size + -size % step for size in point)) for step in (1, 16))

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
        for index, like in enumerate(_kinds(support) if is_plain else _routed.kinds_of_config(support, kind)):
            # The plainest problem gets the whole grid. The others get a sample, and the sizes that mattered.
            sample = chance.sample(everywhere, SAMPLE) if index else everywhere
            for point in dict.fromkeys(sample + [point for _, point in cheapest.values()]):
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


def _most_batch_dims(support: Support) -> int:
    return 2 if support.batch_dims is None else min(2, support.batch_dims)
