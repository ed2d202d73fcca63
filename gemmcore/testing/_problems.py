"""The problems that a kernel's `Support` calls for: at its limits, in each layout, and for each config."""

import itertools
import random
from collections.abc import Iterator

from gemmcore import Problem, Support
from gemmcore._problem.problem import LAYOUTS, MATRIX_LAYOUTS
from gemmcore._problem.rules import SCALE_KINDS
from gemmcore._reference.problems import (
    admitted,
    alignments_of,
    nearest_problem,
    scale_variants,
    scalings_of,
    valid_k,
)
from gemmcore.formats import FLOATS, registered
from gemmcore.formats._registry import bias_formats, valid_rows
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

RANDOM_PROBLEMS = 48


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
        yield problem.replace(prepared=chance.random() < 0.3 or problem.prepared, split_k=split_k, **changes)


def _most_batch_dims(support: Support) -> int:
    return 2 if support.batch_dims is None else min(2, support.batch_dims)
