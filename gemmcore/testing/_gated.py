"""Cases about gated epilogues. A kernel that takes none must refuse them."""

import functools
import itertools
import math
import random
from collections.abc import Iterator

import torch

from gemmcore import Operand, Problem, gated
from gemmcore._base.devices import is_accelerator
from gemmcore._functions.expression import Expression, Gating
from gemmcore._problem.problem import Fusion
from gemmcore._reference.problems import admitted, scale_variants, sized
from gemmcore.formats import FLOATS
from gemmcore.testing import _invariance
from gemmcore.testing._configs import configs
from gemmcore.testing._routed import swiglu
from gemmcore.testing._subject import Skipped, Subject, cost, with_operand

# (M, N, K). Half of N is odd, or ends within a tile, or is whole tiles.
SIZES = (
    (1, 2, 1),
    (1, 1030, 520),
    (3, 272, 64),
    (13, 38, 4112),
    (70, 400, 64),
    (130, 512, 136),
    (300, 2000, 64),
)
MOST_CONFIGS = 32
"""Each costs a compilation, so of more than this a sample is run."""


@functools.cache
def _arithmetic() -> Expression:
    """Exact on integers; and wrong if gate and up change places, or if it is applied to parts of a sum."""
    return gated(lambda gate, up, y: (gate - 3).clamp(max=500) / 4 - up.abs() + y).function.expression


def gated_problem(
    subject: Subject, problem: Problem, gating: Gating, tensor: Operand | None = None
) -> Problem:
    like = tensor or Operand(format=problem.out.format)
    fusion = Fusion(expression=_arithmetic().replace(gated=gating), tensors=(like,))
    return sized(
        subject.support, problem.model_copy(update={"epilogue": fusion}), problem.m, problem.n, problem.k
    )


def _in_turn(subject: Subject) -> Iterator[Gating]:
    if not subject.support.gated:
        raise Skipped("the kernel takes no gated epilogue")
    return itertools.cycle(subject.support.gated)


def _first(subject: Subject, m: int = 7, n: int = 80, k: int = 133) -> Problem:
    if not (rows := [row for row in subject.support.formats if row[2] in FLOATS]):
        raise Skipped("the kernel has no float result")
    return subject.problem(m, n, k, rows[0])


def gated_at_each_size(subject: Subject) -> None:
    many_tiles = [(2100, 4112, 64)] * is_accelerator(subject.device)
    for gating in ("halves", "interleaved"):
        for sizes in (*SIZES, *many_tiles) if gating in subject.support.gated else SIZES[:1]:
            subject.check_problem(gated_problem(subject, _first(subject, *sizes), gating))


def gated_for_each_format(subject: Subject) -> None:
    """The up rows start within a block of scales."""
    rows = {row[:2]: row for row in reversed(subject.rows) if row[2] in FLOATS}
    for row in rows.values():
        variants = list(scale_variants(subject.support, subject.problem(7, 272, 272, row)))
        for problem, gating in zip(
            {each.b: each for each in variants}.values(), _in_turn(subject), strict=False
        ):
            subject.check_problem(gated_problem(subject, problem, gating))


def gated_in_each_config(subject: Subject) -> None:
    gatings = _in_turn(subject)
    smallest = [problems[0] for problems in configs(subject.kernel, subject.target).values()]
    able = [each for each in smallest if each.kind == "gemm" and each.out.format in FLOATS]
    if not (able := [each for each in able if cost(each) <= 16 * subject.budget]):
        raise Skipped("the kernel names no configs")
    for problem in random.Random(0).sample(able, min(len(able), MOST_CONFIGS)):
        subject.check_problem(gated_problem(subject, problem, next(gatings)), budgets=64)


def gated_with_tensors_of_any_kind(subject: Subject) -> None:
    """The bias and the result in each layout, batches, and the result as the function's own tensor."""
    gatings, base = _in_turn(subject), _first(subject)
    for role in ("bias", "out") if base.bias else ("out",):
        for operand in {
            o.layout: o for o in admitted(role, getattr(subject.support, role), base.out)
        }.values():
            subject.check_problem(gated_problem(subject, base.replace(**{role: operand}), next(gatings)))
    odd = Operand(format="fp32", layout="column", alignment=4)
    for problem in (
        base,
        base.replace(batch=(3,)),
        with_operand(base.replace(batch=(2, 3)), "a", layout="row"),
    ):
        subject.check_problem(gated_problem(subject, problem, next(gatings), odd))
    spec = subject.spec(gated_problem(subject, _first(subject, 70, 400, 64), next(gatings)))
    assert spec.epilogue and spec.out is not None
    subject.check(
        spec.replace(epilogue=spec.epilogue.function.bind(spec.out.copy_(spec.epilogue.tensors[0])))
    )


def gated_once_under_splits(subject: Subject) -> None:
    gatings = _in_turn(subject)
    if not (counts := subject.support.split_k):
        raise Skipped("the kernel takes no split_k")
    for count in (3, 3, 13, 13):
        problem = _first(subject, 17, 144, 2888).replace(split_k=counts.nearest(count))
        subject.check_problem(gated_problem(subject, problem, next(gatings)))


def swiglu_on_random_values(subject: Subject) -> None:
    """With a NaN and an infinity, which reach only their own rows."""
    problem = gated_problem(subject, _first(subject, 7, 272, 520), gating := next(_in_turn(subject)))
    spec = subject.spec(problem.replace(epilogue=swiglu(gating)), "normal")
    if isinstance(spec.a, torch.Tensor) and spec.a.is_floating_point():
        spec.a.mul_(1 / 8)
        spec.a[1:2, -1], spec.a[2:3, 0] = math.nan, math.inf
    subject.check(spec, exact=False)


def gated_rows_alone(subject: Subject) -> None:
    sizes = (1100, 2048, 512) if _invariance.is_thorough(subject) else (5, 74, 64)
    problem = gated_problem(subject, _first(subject, *sizes), next(_in_turn(subject)))
    _invariance.check_rows(subject, problem, _invariance.TOKENS)


CASES = (
    gated_at_each_size,
    gated_for_each_format,
    gated_in_each_config,
    gated_with_tensors_of_any_kind,
    gated_once_under_splits,
    swiglu_on_random_values,
    gated_rows_alone,
)
