"""Chooses a kernel for a problem, and remembers which ones could not run."""

import fnmatch
import itertools
import os
from collections.abc import Iterator, Mapping

from gemmcore._base.caches import LOCK, Cache
from gemmcore._base.errors import BackendUnavailableError, summarise, warn_once
from gemmcore._problem.explanation import Explanation
from gemmcore._problem.problem import Problem
from gemmcore._problem.target import Target
from gemmcore._selection import registry, trust
from gemmcore._selection.estimates import estimates
from gemmcore.plugin._kernel import Kernel

DISABLED = "GEMMCORE_DISABLE switches it off"

_unavailable: Cache[str, str | None] = Cache()
_failures: Cache[tuple[str, Problem, Target], str] = Cache()


def select(
    problem: Problem,
    target: Target,
    pinned: str | None,
    *,
    here: bool,
    passed_over: Mapping[str, str] | None = None,
) -> Explanation:
    """With `here`, leave out the kernels that cannot run here. `passed_over` has reasons for more."""
    kernels, disabled = registry.kernels(), disabled_kernels()
    if pinned is not None:
        registry.kernel_named(pinned)
    reasons = {
        name: tuple(_obstacles(kernel, problem, target, here, disabled, passed_over or {}))
        for name, kernel in kernels.items()
    }
    candidates = [kernel for name, kernel in kernels.items() if not reasons[name]]

    if pinned is not None:
        chosen, outcome = None if reasons[pinned] else pinned, f"{pinned} is pinned"
    else:
        chosen, outcome = _best(problem, target, candidates) if candidates else (None, "")
    refusals = {
        name: found or (f"could run, but {outcome}",) for name, found in reasons.items() if name != chosen
    }
    return Explanation(
        problem, target, chosen, refusals, trust.standing(kernels[chosen], target) if chosen else ""
    )


def winner(
    problem: Problem,
    target: Target,
    pinned: str | None = None,
    *,
    here: bool,
    passed_over: Mapping[str, str] | None = None,
) -> str | None:
    """The kernel that `select` names. This is several times quicker, as it stops at each first refusal."""
    disabled = disabled_kernels()
    entrants = registry.kernels().values() if pinned is None else [registry.kernel_named(pinned)]
    candidates = [
        each
        for each in entrants
        if not any(_obstacles(each, problem, target, here, disabled, passed_over or {}))
    ]
    return (pinned or _best(problem, target, candidates)[0]) if candidates else None


def _obstacles(
    kernel: Kernel,
    problem: Problem,
    target: Target,
    here: bool,
    disabled: set[str],
    passed_over: Mapping[str, str],
) -> Iterator[str]:
    """Why the kernel cannot take the problem. This machine is asked only if there is no other reason."""
    reason = None
    for reason in itertools.chain(
        kernel.support._refusals(problem, target),
        [DISABLED] if kernel.name in disabled else [],
        [passed_over[kernel.name]] if kernel.name in passed_over else [],
    ):
        yield reason
    if here and reason is None:
        obstacle = why_unavailable(kernel)
        if not problem.batch_invariant:  # whose kernel must not change with M, as faults do
            obstacle = obstacle or fault(kernel, problem, target)
        if obstacle:
            yield obstacle


def _best(problem: Problem, target: Target, candidates: list[Kernel]) -> tuple[str, str]:
    """The winner's name, and why it wins. For batch invariance, nothing that changes with M has a say."""
    first = candidates[0].name
    if not problem.batch_invariant:
        if preferred := registry.selected_by_plugin(problem, target, candidates):
            return preferred.name, f"a gemmcore_select hook chose {preferred.name}"
        times = estimates(problem, target, candidates)
        if (fastest := min(times, key=times.__getitem__, default=first)) != first:
            return fastest, f"{fastest} is estimated to be the fastest"
    return first, f"{first} comes first by priority"


def able_kernels(problem: Problem, target: Target) -> list[Kernel]:
    """Those that admit the problem, and that this machine has the means for."""
    admitting = (each for each in registry.kernels().values() if not each.support.refusals(problem, target))
    return [kernel for kernel in admitting if not why_not_here(kernel)]


def fault(kernel: Kernel, problem: Problem, target: Target) -> str | None:
    """How the kernel has failed on this problem, or in the first-use check of its config."""
    return _failures.get((kernel.name, problem, target)) or trust.outcome(kernel, problem, target)


def disabled_kernels() -> set[str]:
    """Those that GEMMCORE_DISABLE names, with commas or spaces between, and wildcards."""
    known, found = registry.kernels(), set()
    for pattern in os.environ.get("GEMMCORE_DISABLE", "").replace(",", " ").split():
        if not (matches := fnmatch.filter(known, pattern)):
            message = f"GEMMCORE_DISABLE has {pattern!r}, which names no kernel; they are {', '.join(known)}"
            warn_once(f"disable {pattern}", message)
        found.update(matches)
    return found


def why_not_here(kernel: Kernel) -> str | None:
    """What keeps a kernel from every problem on this machine."""
    return DISABLED if kernel.name in disabled_kernels() else why_unavailable(kernel)


def why_unavailable(kernel: Kernel) -> str | None:
    with LOCK:
        if kernel.name not in _unavailable:
            try:
                if kernel.check_available is not None:
                    kernel.check_available()
                _unavailable.put(kernel.name, None)
            except Exception as error:
                _unavailable.put(kernel.name, summarise(error))
        return _unavailable[kernel.name]


def record_failure(kernel: Kernel, problem: Problem, target: Target, error: Exception) -> None:
    """Keep the kernel from being chosen for this problem; for any, if its backend is unavailable."""
    if isinstance(error, BackendUnavailableError):
        _unavailable.put(kernel.name, summarise(error))
    else:
        _failures.put((kernel.name, problem, target), summarise(error))
