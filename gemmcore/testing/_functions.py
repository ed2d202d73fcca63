"""Cases about epilogues and fused operands. A kernel that takes none must refuse them."""

import functools
import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from gemmcore import Elementwise, Operand, Problem, elementwise
from gemmcore._base.devices import is_accelerator
from gemmcore._problem.problem import Fusion
from gemmcore.formats import FLOATS
from gemmcore.formats._registry import can_be_dense
from gemmcore.testing._subject import Skipped, Subject, with_operand

# Few, as each costs a compilation.
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    # Exact on integers; and wrong if it is applied twice, or to parts of the sum.
    "arithmetic": lambda x, y, z: (x - 3).clamp(max=500) * y / 4 + z.abs(),
    "others": lambda x, y, z: (
        F.silu(x) * y.sigmoid() + F.gelu(y) * z.tanh() + F.gelu(z, approximate="tanh") - (-x.abs()).exp()
    ),
    "operand": lambda x, y: x - y + 1,
}


@functools.cache
def _function(name: str) -> Elementwise:
    return elementwise(_FUNCTIONS[name])


def with_epilogue(problem: Problem, name: str = "arithmetic", *tensors: Operand) -> Problem:
    like = Operand(format=problem.out.format)
    return problem.replace(
        epilogue=Fusion(expression=_function(name).expression, tensors=tensors or (like, like))
    )


def _problems(subject: Subject, m: int, n: int, k: int) -> Iterator[Problem]:
    """One for each pair of operands that can have a float result."""
    rows = {row[:2]: row for row in reversed(subject.support.formats) if row[2] in FLOATS}
    if not rows:
        raise Skipped("the kernel has no float result")
    return (subject.problem(m, n, k, row) for row in reversed(rows.values()))


def _first(subject: Subject, m: int = 7, n: int = 40, k: int = 133) -> Problem:
    return next(_problems(subject, m, n, k))


def _many_tiles(subject: Subject, k: int) -> tuple[int, int, int]:
    """More than a GPU has multiprocessors, unless the budget is a CPU's."""
    return (2100, 2056, k) if subject.large or is_accelerator(subject.device) else (300, 392, k)


def epilogue_for_each_format(subject: Subject) -> None:
    for problem in _problems(subject, 7, 40, 133):
        subject.check_problem(with_epilogue(problem))


def epilogue_at_each_size(subject: Subject) -> None:
    """Also with the result as one of its tensors, which no kernel may then write twice."""
    for sizes in (
        (1, 1, 1),
        (3, 136, 64),
        (13, 40, 4112),
        (70, 200, 64),
        (300, 1000, 64),
        _many_tiles(subject, 64),
    ):
        problem = with_epilogue(_first(subject, *sizes))
        subject.check_problem(problem)
        spec = subject.spec(problem)
        assert spec.epilogue and spec.out is not None
        for index, tensor in enumerate(tensors := spec.epilogue.tensors):
            aliased = spec.epilogue.function.bind(
                *tensors[:index], spec.out.copy_(tensor), *tensors[index + 1 :]
            )
            subject.check(spec.replace(epilogue=aliased))


def epilogue_tensors_of_any_kind(subject: Subject) -> None:
    odd = (
        Operand(format="fp32", layout="column", alignment=4),
        Operand(format="fp16", layout="strided", alignment=2),
    )
    for batch in ((), (3,), (2, 3)):
        subject.check_problem(with_epilogue(_first(subject).replace(batch=batch), "arithmetic", *odd))
    subject.check_problem(with_epilogue(with_operand(_first(subject), "out", layout="column")))
    spec = subject.spec(with_epilogue(_first(subject, 70, 136)))
    assert spec.epilogue
    y, z = spec.epilogue.tensors
    for tensors in ((y[0], z[:, :1]), (y[0, 0], z[:1])):
        subject.check(spec.replace(epilogue=spec.epilogue.function.bind(*tensors)))


def epilogue_once_under_splits(subject: Subject) -> None:
    if not (counts := subject.support.split_k):
        raise Skipped("the kernel takes no split_k")
    for count, batch in ((3, ()), (13, ()), (13, (2,))):
        problem = _first(subject, 17, 72, 2888).replace(split_k=counts.nearest(count), batch=batch)
        subject.check_problem(with_epilogue(problem))


def epilogue_functions(subject: Subject) -> None:
    """Over many magnitudes, and with NaN and infinity."""
    last = [
        row for row in subject.support.formats if row[:2] == _first(subject).formats[:2] and row[2] in FLOATS
    ][-1]
    wide = Operand(format="fp32")
    spec = subject.spec(with_epilogue(subject.problem(7, 520, 32, last), "others", wide, wide), "normal")
    assert spec.epilogue
    for place, tensor in enumerate(spec.epilogue.tensors):
        tensor.mul_(torch.logspace(-5, 2, tensor.shape[1], device=tensor.device).roll(99 * place))
        tensor[0, place : place + 1], tensor[-1, -1 - place :] = math.nan, (-math.inf, 1e30)[place]
    subject.check(spec, exact=False)


def _fused(problem: Problem, roles: str, name: str = "operand", *layouts: Operand) -> Problem:
    expression = _function(name).expression
    for role in roles:
        own = problem.operands[role]
        tensors = tuple(each.replace(format=own.format) for each in layouts) or (own,) * expression.inputs
        problem = problem.replace(**{f"fused_{role}": Fusion(expression=expression, tensors=tensors)})
    return problem


def _dense(subject: Subject, m: int, n: int, k: int) -> list[Problem]:
    rows = {row[0]: row for row in subject.support.formats if can_be_dense(row) and row[0] in FLOATS}
    if not rows:
        raise Skipped("the kernel takes no plain floats")
    return [subject.problem(m, n, k, row) for row in rows.values()]


def fused_operands(subject: Subject) -> None:
    """Past an edge the function's value at zero must not reach the sum."""
    for problem in _dense(subject, 7, 40, 133):
        subject.check_problem(_fused(problem, "ab"))
    for roles, sizes in (("a", (70, 200, 136)), ("b", (17, 72, 2888)), ("ab", _many_tiles(subject, 72))):
        subject.check_problem(_fused(_dense(subject, *sizes)[0], roles))


def fused_operands_of_any_kind(subject: Subject) -> None:
    problem = _dense(subject, 37, 40, 133)[0]
    odd = Operand(layout="column"), Operand(layout="strided", alignment=4)
    for batch in ((), (3,), (2, 3)):
        subject.check_problem(_fused(problem.replace(batch=batch), "ab", "operand", *odd))
    subject.check_problem(
        _fused(with_operand(with_operand(problem, "b", layout="column"), "out", layout="column"), "a")
    )
    spec = subject.spec(_fused(problem, "ab"))
    (a, other), (b, another) = spec.a.tensors, spec.b.tensors
    subject.check(
        spec.replace(a=spec.a.function.bind(a, other[0]), b=spec.b.function.bind(b[:, :1], another))
    )
    splits = subject.support.split_k and subject.support.split_k.nearest(13)
    subject.check_problem(with_epilogue(_fused(problem, "ab")).replace(split_k=splits))


def fused_operands_are_rounded_once(subject: Subject) -> None:
    subject.check(subject.spec(_fused(_dense(subject, 7, 40, 133)[0], "a", "others"), "normal"), exact=False)


CASES = (
    epilogue_for_each_format,
    epilogue_at_each_size,
    epilogue_tensors_of_any_kind,
    epilogue_once_under_splits,
    epilogue_functions,
    fused_operands,
    fused_operands_of_any_kind,
    fused_operands_are_rounded_once,
)
