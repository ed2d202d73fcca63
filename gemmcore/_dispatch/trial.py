"""Runs the first-use check: a small problem with exact sums, beside the torch backend."""

from collections.abc import Callable

import torch

from gemmcore._base.errors import LaunchError, summarise
from gemmcore._problem.problem import Problem
from gemmcore._problem.target import Target
from gemmcore._selection import trust as _guard
from gemmcore._selection.registry import kernel_named
from gemmcore._spec.prepared import unwrap
from gemmcore._spec.spec import GemmSpec
from gemmcore.plugin._kernel import Kernel, Launch

# Large enough to use every lane and several tiles, and odd enough to leave the last ones partly filled.
SIZES = {"k": 1157, "n": 133, "m": 13}


def try_out(
    kernel: Kernel,
    like: Problem,
    target: Target,
    device: torch.device,
    build: Callable[[Kernel, Problem], Launch],
) -> str:
    """`_guard.PASSED`, or what went wrong."""
    from gemmcore._reference.buffers import Snapshot
    from gemmcore.testing import ConformanceError, check_result, make_spec

    problem = small_problem(kernel, like, target)
    made = make_spec(problem, device, data="integers")
    spec, found = (
        GemmSpec(made.a, unwrap(made.b), made.bias, epilogue=made.epilogue, ready=made.ready),
        made.out,
    )
    assert found is not None
    expected, snapshot, launch = torch.empty_like(found), Snapshot(made), build(kernel, problem)
    build(kernel_named(_guard.REFERENCE), problem)(spec, expected)
    try:
        launch(spec, found)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise LaunchError(
            f"{kernel.name} failed its first-use check on {problem}: {summarise(error)}"
        ) from error
    try:
        snapshot.check()
        if problem.fusions:  # exp and its kin need not give the same bits
            check_result(found, made, exact=not (problem.fused_a or problem.fused_b))
            return _guard.PASSED
    except ConformanceError as stray:
        finding = str(stray)
    else:
        if not (wrong := int((found != expected).sum())):
            return _guard.PASSED
        finding = f"{wrong} of {found.numel()} elements differ from {_guard.REFERENCE}'s"
    config = f", with {kernel.config(problem, target)}" if kernel.config else ""
    return (
        f"it failed its first-use check on {target.arch}{config}: {finding} for {problem.model_dump_json()}"
    )


def small_problem(kernel: Kernel, like: Problem, target: Target) -> Problem:
    """As near to SIZES, and with a bias, as the kernel allows without choosing another config."""
    from gemmcore.testing._subject import nearest_k, plain

    wanted, problem = _guard.variant(kernel, like, target), like

    def change(**changes: object) -> bool:
        nonlocal problem
        other = problem.replace(**changes)
        if kernel.support.refusals(other, target) or _guard.variant(kernel, other, target) != wanted:
            return False
        problem = other
        return True

    change(batch=tuple(min(size, 3) for size in like.batch))
    if kernel.support.bias and not like.bias:
        change(bias=plain(kernel.support.bias, like.out.format, "vector"))
    for name, ideal in SIZES.items():
        dim, size = getattr(kernel.support, name), max(1, getattr(problem, name))
        steps = (round(ideal * (size / ideal) ** (share / 16)) for share in range(16))
        sizes = (
            nearest_k(kernel.support, step, like.formats) if name == "k" else dim.nearest(step)
            for step in steps
        )
        any(change(**{name: each}) for each in sizes)
    return problem
