"""Runs the first-use check: a small problem with exact sums, beside the torch backend."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from gemmcore._base.errors import LaunchError, summarise
from gemmcore._problem.problem import Problem
from gemmcore._problem.target import Target
from gemmcore._reference.bounds import has_wmma_allowance
from gemmcore._reference.buffers import Snapshot
from gemmcore._reference.judging import ConformanceError, check_result
from gemmcore._reference.problems import nearest_size, plain
from gemmcore._reference.specs import make_spec
from gemmcore._selection import trust
from gemmcore._selection.registry import kernel_named
from gemmcore._spec.prepared import unwrap
from gemmcore.plugin._kernel import Kernel, Launch

# Large enough to use every lane and several tiles, and odd enough to leave the last ones partly filled.
SIZES = {"k": 1157, "n": 133, "m": 13}
FEW_GROUPS = (5, 17, 65)


def settings_are_default() -> bool:
    """Whether torch's process-wide settings are as it starts with them.

    The check cannot change those under other threads. A failure under other settings may be their doing,
    and says nothing of the next process.
    """
    backends: Any = torch.backends
    cublas = backends.cuda.matmul
    precisions = {cublas.fp32_precision, backends.mkldnn.matmul.fp32_precision}
    return (
        torch.get_default_dtype() == torch.float32
        and precisions <= {"none", "ieee"}
        and not cublas.allow_fp16_accumulation
        and not torch.are_deterministic_algorithms_enabled()
        and sys.float_info.min / 2 > 0  # subnormals are not flushed
    )


@contextlib.contextmanager
def _without_modes() -> Iterator[None]:
    """Leaves this thread's modes: autocast, autograd's, the default device, tracers and the user's own."""
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._DisableAutocast(),
    ):
        yield


@_without_modes()
def try_out(
    kernel: Kernel,
    like: Problem,
    target: Target,
    device: torch.device,
    build: Callable[[Kernel, Problem], Launch],
) -> str:
    """`trust.PASSED`, or what went wrong."""
    problem = small_problem(kernel, like, target)
    made = make_spec(problem, device, data="integers")
    weights = {role: unwrap(getattr(made, role)) for role in ("b", "down") if hasattr(made, role)}
    spec, found = made.replace(**weights), made.out
    assert found is not None
    expected, snapshot, launch = torch.empty_like(found), Snapshot(made), build(kernel, problem)
    if not problem.fusions:
        build(kernel_named(trust.REFERENCE), problem)(spec, expected)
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
        # Neither exp and its kin nor RDNA3's sums need give the same bits.
        if problem.fusions or has_wmma_allowance(problem, kernel.support.allowances):
            check_result(
                found, made.replace(kernel=kernel.name), exact=not (problem.fused_a or problem.fused_b)
            )
            return trust.PASSED
    except ConformanceError as stray:
        finding = str(stray)
    else:
        if not (wrong := int((found != expected).sum())):
            return trust.PASSED
        finding = f"{wrong} of {found.numel()} elements differ from {trust.REFERENCE}'s"
    config = f", with {kernel.config(problem, target)}" if kernel.config else ""
    return (
        f"it failed its first-use check on {target.arch}{config}: {finding} for {problem.model_dump_json()}"
    )


def small_problem(kernel: Kernel, like: Problem, target: Target) -> Problem:
    """As near to SIZES, and with a bias, as the kernel allows without choosing another config."""
    wanted, problem = trust.variant(kernel, like, target), like

    def change(**changes: object) -> bool:
        nonlocal problem
        other = problem.replace(**changes)
        if kernel.support.refusals(other, target) or trust.variant(kernel, other, target) != wanted:
            return False
        problem = other
        return True

    change(batch=tuple(min(size, 3) for size in like.batch))
    if like.groups:
        fewer = (kernel.support.groups.nearest(count) for count in FEW_GROUPS if count < like.groups)
        # A config may go by the rows of one group, or by those of all.
        any(change(groups=e, m=m) for e in fewer for m in (max(1, like.m * e // like.groups), like.m))
    if kernel.support.bias and not like.bias:
        change(bias=plain(kernel.support.bias, like.out.format, "vector"))
    for name, ideal in SIZES.items():
        size = max(1, getattr(problem, name))
        steps = (round(ideal * (size / ideal) ** (share / 16)) for share in range(16))
        any(change(**{name: nearest_size(kernel.support, like, name, step)}) for step in steps)
    return problem
