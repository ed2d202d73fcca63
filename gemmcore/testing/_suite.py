"""The conformance suite: the same cases for every kernel."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from gemmcore import BackendUnavailableError, Kernel, Problem, SpecError
from gemmcore._base.devices import made_current, resolve_device
from gemmcore._base.errors import summarise
from gemmcore._reference.judging import ConformanceError
from gemmcore._selection.choice import why_not_here
from gemmcore._selection.registry import kernel_named
from gemmcore.testing import (
    _configs,
    _experts,
    _functions,
    _gated,
    _invariance,
    _numerics,
    _problems,
    _ready,
    _rounding,
    _routed,
    _scales,
    _streams,
    _views,
)
from gemmcore.testing._subject import Skipped, Subject

Check = tuple[str, Callable[[Subject], object]]


@dataclass(frozen=True)
class Outcome:
    """How one case ended.

    passed:  the kernel computed at least one result, and all were right
    refused: it computed none, as its `Support` refuses the problem; the error and the fallback were right
    skipped: the case cannot run here
    """

    case: str
    status: Literal["passed", "refused", "failed", "skipped"]
    detail: str = ""


@dataclass(frozen=True)
class Case:
    """One conformance case, for one kernel on one device."""

    name: str
    _check: Callable[[Subject], object] = field(repr=False)
    _subject: Subject = field(repr=False)

    def run(self) -> Outcome:
        """Run the case. A failure is an outcome, not an exception."""
        subject = replace(self._subject)  # a copy has computed nothing yet
        try:
            with made_current(subject.device):
                self._check(subject)
        except (Skipped, torch.OutOfMemoryError) as reason:
            return Outcome(self.name, "skipped", str(reason))
        except Exception as error:
            return Outcome(self.name, "failed", summarise(error))
        return Outcome(self.name, "passed" if subject.computed.is_set() else "refused")


def conformance_cases(
    kernel: Kernel | str,
    device: torch.device | str | None = None,
    *,
    large: bool = False,
    guard_bands: bool = True,
) -> list[Case]:
    """The cases for a registered kernel, by default on the best device present.

    large:       also run the cases that need gigabytes
    guard_bands: without them operands end where their allocations do, which suits a memory checker
    """
    kernel = kernel_named(kernel.name if isinstance(kernel, Kernel) else kernel)
    subject = Subject(kernel, resolve_device(device), large, guard_bands)
    if not kernel.support.runs_on(subject.target):
        needed = kernel.support.describe()["architectures"]
        raise SpecError(f"{subject.device} is {subject.target.arch}, but {kernel.name} needs {needed}")
    if reason := why_not_here(kernel):
        raise BackendUnavailableError(f"{kernel.name} cannot run: {reason}")
    return [Case(name, check, subject) for name, check in dict(_checks(subject)).items()]


def check_kernel(
    kernel: Kernel | str, device: torch.device | str | None = None, *, large: bool = False
) -> list[Outcome]:
    """Run every case, and raise `ConformanceError` if any fails."""
    outcomes = [case.run() for case in conformance_cases(kernel, device, large=large)]
    failures = [f"{outcome.case}: {outcome.detail}" for outcome in outcomes if outcome.status == "failed"]
    if failures:
        raise ConformanceError(
            "\n".join([f"{len(failures)} of {len(outcomes)} cases failed", *failures[:20]])
        )
    return outcomes


def _checks(subject: Subject) -> Iterator[Check]:
    # A config has no other case to speak for it, and so may be larger.
    yield from _of_problems("configs", _configs.config_problems(subject), budgets=64)
    for kind in subject.support.kinds:
        if kind == "gemm":
            yield from _of_plain_gemms(subject)
        elif _routed.recipes(subject.support, kind):
            yield from _of_problems(kind, _routed.problems(subject, kind))
            yield from (
                (f"{kind}: {name.replace('_', ' ')}", case) for name, case in _experts.cases(kind).items()
            )


def _of_problems(group: str, problems: Iterable[Problem], budgets: int = 16) -> Iterator[Check]:
    for problem in problems:
        yield (
            f"{group}: {problem}",
            functools.partial(Subject.check_problem, problem=problem, budgets=budgets),
        )


def _of_plain_gemms(subject: Subject) -> Iterator[Check]:
    yield from _of_problems("sizes", _problems.size_problems(subject))
    yield from _of_problems("operands", _problems.operand_problems(subject))
    yield from _of_problems("random", _problems.random_problems(subject))
    for group, module in (
        ("values", _numerics),
        ("rounding", _rounding),
        ("scales", _scales),
        ("fusion", _functions),
        ("fusion", _gated),
        ("ready", _ready),
        ("views", _views),
        ("streams", _streams),
    ):
        for case in module.CASES:
            yield f"{group}: {case.__name__.replace('_', ' ')}", case
    yield from ((f"invariance: {name}", case) for name, case in _invariance.cases(subject))
