"""One problem on every kernel that takes it."""

from typing import Any

import torch

import gemmcore
from gemmcore import GemmError, GemmSpec, Problem
from gemmcore._base.errors import summarise, warn_once
from gemmcore._selection.choice import able_kernels
from gemmcore._selection.registry import target_of
from gemmcore._selection.tuning import Entry
from gemmcore._weights.prepare import prepare_as
from gemmcore.bench.checks import checked_error
from gemmcore.bench.compare import running, timed_spec, turns
from gemmcore.bench.timing import Call, device_times, wall_timer
from gemmcore.formats import Matrix

# The usual kernel stays unless another is this much faster, which noise alone is not.
MARGIN = 1.02
# A kernel whose one eager call takes so many times the best one's is not timed further.
HOPELESS = 10


def tuned(problem: Problem, device: torch.device) -> Entry:
    """A kernel that fails, or gives a wrong result, is left out with a warning."""
    spec = timed_spec(problem, device)
    stages = dict(zip(("b", "down"), problem.stages, strict=False))

    def as_posed(role: str, weight: Matrix) -> Any:
        return prepare_as(weight, stages[role].b.layout) if stages[role].prepared else weight

    copies = turns(spec, as_posed)
    calls: dict[str, Call] = {}
    for kernel in able_kernels(problem, target_of(device)):
        specs: list[GemmSpec] = [each.replace(kernel=kernel.name) for each in copies]
        try:
            checked_error(specs[0])
            calls[kernel.name] = running(specs)
        except GemmError as error:
            warn_once(f"tune {kernel.name}", f"{kernel.name} is left out for {problem}: {summarise(error)}")
    if not calls:
        raise GemmError(f"no kernel gets {problem} right")
    timers = {name: wall_timer(call, len(copies), device) for name, call in calls.items()}
    times = {name: min(timer(), timer()) for name, timer in timers.items()}
    hopeful = {name: call for name, call in calls.items() if times[name] < HOPELESS * min(times.values())}
    times |= device_times(hopeful, len(copies), device)
    usual = gemmcore.explain(copies[0]).kernel
    best = min(hopeful, key=lambda name: times[name] / (MARGIN if name == usual else 1))
    return Entry(
        problem=problem, kernel=best, times_us={name: round(time, 2) for name, time in times.items()}
    )
