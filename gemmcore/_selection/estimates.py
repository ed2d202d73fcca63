"""Lets kernels compete on their estimated times."""

import math
import numbers

from gemmcore._base import plugins
from gemmcore._base.errors import GemmWarning, SpecError, summarise, warn_once
from gemmcore._problem.problem import Problem
from gemmcore._problem.target import Target
from gemmcore.plugin._kernel import Kernel


def estimate_us(kernel: Kernel, problem: Problem, target: Target) -> float | None:
    """What a hook says, or else the kernel itself. None if neither does, or if its estimate fails."""
    answers = plugins.answers("gemmcore_estimate", _as_time, kernel=kernel, problem=problem, target=target)
    if (time := next(answers, None)) is not None or kernel.estimate is None:
        return time
    try:
        return _as_time(kernel.estimate(problem, target))
    except GemmWarning:  # which the user has made an error
        raise
    except Exception as error:
        message = f"The estimate of {kernel.name} failed, so its priority decides: {summarise(error)}"
        warn_once(f"estimate {kernel.name}", message)
        return None


def estimates(problem: Problem, target: Target, candidates: list[Kernel]) -> dict[str, float]:
    """The times of those that compete. None do if the first, of the highest priority, has no estimate."""
    if (
        problem.is_empty
        or len(candidates) < 2
        or (first := estimate_us(candidates[0], problem, target)) is None
    ):
        return {}
    others = ((kernel.name, estimate_us(kernel, problem, target)) for kernel in candidates[1:])
    return {candidates[0].name: first} | {name: time for name, time in others if time is not None}


def _as_time(answer: object) -> float:
    if not isinstance(answer, numbers.Real) or math.isnan(answer) or float(answer) < 0:
        raise SpecError(f"it returned {answer!r:.40}, not a time in µs")
    return float(answer)
