"""Says which kernel would run, and why no other would."""

import dataclasses

from gemmcore._base.devices import resolve_device
from gemmcore._base.errors import SpecError
from gemmcore._problem.explanation import Explanation
from gemmcore._problem.problem import Problem
from gemmcore._problem.target import Target, as_target
from gemmcore._selection.choice import select
from gemmcore._selection.registry import kernel_named, target_of
from gemmcore._spec.spec import GemmSpec


def explain(spec: GemmSpec | Problem, target: Target | str | None = None) -> Explanation:
    """What `run` would do. Compiles nothing.

    Without a target the answer is for this machine: the spec's device, or for a problem the best one
    present. With a target it is for a machine that has that hardware and everything installed.
    """
    if isinstance(spec, GemmSpec):
        problem, pinned, device = spec.problem, spec.kernel, spec.a.device
    elif isinstance(spec, Problem):
        problem, pinned, device = spec, None, None
    else:
        raise SpecError(f"explain takes a GemmSpec or a Problem, not a {type(spec).__name__}")
    where = target_of(device or resolve_device()) if target is None else as_target(target)
    found = select(problem, where, pinned, here=target is None)
    scratch = kernel_named(found.kernel).scratch if found.kernel and not problem.is_empty else None
    return dataclasses.replace(found, scratch_bytes=scratch(problem, where)) if scratch else found
