"""Builds the best kernel that works for a problem, passing over the broken ones."""

import functools
from typing import NamedTuple

import torch

from gemmcore._base.caches import LOCK, Cache
from gemmcore._base.devices import is_capturing, made_current
from gemmcore._base.errors import (
    BackendUnavailableError,
    CompileError,
    GemmError,
    LaunchError,
    summarise,
    warn_once,
)
from gemmcore._base.overlap import is_same
from gemmcore._dispatch.trial import settings_are_default, try_out
from gemmcore._problem.problem import Problem
from gemmcore._problem.target import Target
from gemmcore._problem.unsupported import UnsupportedError
from gemmcore._selection import trust
from gemmcore._selection.choice import (
    able_kernels,
    disabled_kernels,
    record_failure,
    select,
    why_unavailable,
    winner,
)
from gemmcore._selection.registry import kernel_named, kernels, target_of
from gemmcore._spec.spec import GemmSpec
from gemmcore.plugin._kernel import Kernel, Launch

_launches: Cache[tuple[str, Problem, torch.device], Launch] = Cache()


class Built(NamedTuple):
    kernel: Kernel
    launch: Launch
    final: bool
    """False if a first-use check had to wait, so that the choice must be made again."""


def build_best(
    problem: Problem, device: torch.device, pinned: str | None, passed_over: dict[str, str]
) -> Built:
    """`passed_over` names kernels that must not be chosen, with the reasons."""
    with LOCK:
        target = target_of(device)
        if may_fall_back(problem, pinned):
            return _first_that_works(problem, target, device, passed_over)
        kernel = _choose(problem, target, pinned, {})
        unchecked = isinstance(pinned, trust.Unchecked)
        outcome = trust.PASSED if unchecked else _check(kernel, problem, target, device)
        if outcome not in (trust.PASSED, None):
            raise UnsupportedError(_switched_off(kernel, outcome), select(problem, target, pinned, here=True))
        return Built(kernel, _build(kernel, problem, target, device), outcome is not None)


def may_fall_back(problem: Problem, pinned: str | None) -> bool:
    """Another kernel would give a batch-invariant problem other bits than it gets at other M."""
    return pinned is None and not problem.batch_invariant


def _first_that_works(
    problem: Problem, target: Target, device: torch.device, passed_over: dict[str, str]
) -> Built:
    postponed: dict[str, str] = {}
    while True:
        kernel = _choose(problem, target, None, passed_over | postponed)
        try:
            outcome = _check(kernel, problem, target, device)
            if outcome == trust.PASSED:
                return Built(kernel, _build(kernel, problem, target, device), not postponed)
        except GemmError as error:
            _pass_over(kernel, problem, target, error)
            continue
        if outcome is None:
            postponed[kernel.name] = "its first-use check cannot run during graph capture"
            warn_once(
                f"capture {kernel.name}",
                f"{kernel.name} cannot make its first-use check during graph capture, so this graph gets "
                "the next kernel. Run each shape once before capturing it.",
            )


def launch_failed(kernel: Kernel, problem: Problem, spec: GemmSpec, error: Exception) -> None:
    """Raise, unless the kernel is to blame, another can take the problem, and the inputs are still whole.

    A `LaunchError` or a lack of memory speaks of the device, and another kernel would fare no better.
    """
    target, message = target_of(spec.a.device), f"{kernel.name} failed on {problem}: {summarise(error)}"
    if isinstance(error, LaunchError | torch.OutOfMemoryError):
        raise error
    others = [other for other in able_kernels(problem, target) if other is not kernel]
    if not (others and may_fall_back(problem, spec.kernel)):
        raise LaunchError(message) from error
    if (
        spec.out is not None
        and spec.epilogue
        and any(is_same(each, spec.out) for each in spec.epilogue.tensors)
    ):
        record_failure(kernel, problem, target, error)
        raise LaunchError(
            f"{message}. It may already have overwritten out, which the epilogue reads, so no other kernel "
            "was tried. Restore out; the next call will get another kernel."
        ) from error
    _pass_over(kernel, problem, target, error)


def _choose(problem: Problem, target: Target, pinned: str | None, passed_over: dict[str, str]) -> Kernel:
    name = winner(problem, target, pinned, here=pinned is None, passed_over=passed_over)
    if name is None:
        explanation = select(problem, target, pinned, here=pinned is None, passed_over=passed_over)
        who = "every kernel refuses" if pinned is None else f"the pinned kernel {pinned} refuses"
        raise UnsupportedError(f"{who} {explanation}", explanation)
    chosen, disabled = kernel_named(name), disabled_kernels()
    for kernel in [chosen] if pinned else kernels().values():
        if (
            kernel.priority < chosen.priority
            or kernel.name in disabled
            or any(kernel.support._refusals(problem, target))
        ):
            continue
        if reason := why_unavailable(kernel):
            if pinned:
                raise BackendUnavailableError(f"the pinned kernel {pinned} cannot run: {reason}")
            warn_once(reason, f"gemmcore is using {chosen.name} in place of {kernel.name}: {reason}")
        elif may_fall_back(problem, pinned) and (finding := trust.outcome(kernel, problem, target)):
            warn_once(f"check {kernel.name}", _switched_off(kernel, finding))
    return chosen


def _check(kernel: Kernel, problem: Problem, target: Target, device: torch.device) -> str | None:
    """The outcome of the first-use check, which is made now if it is due and can be."""
    if device.type == "meta" or problem.is_empty:
        return trust.PASSED  # nothing will be computed
    if trust.outcome(kernel, problem, target) is None and not is_capturing(device):
        with made_current(device):
            found = try_out(
                kernel, problem, target, device, functools.partial(_build, target=target, device=device)
            )
        trust.remember(
            kernel, problem, target, found, durable=found == trust.PASSED or settings_are_default()
        )
    return trust.outcome(kernel, problem, target)


def _switched_off(kernel: Kernel, finding: str | None) -> str:
    return (
        f"{kernel.name} is switched off for such problems: {finding}. Please report this to its authors, "
        f"with the output of `gemmcore doctor` and `gemmcore test --kernel {kernel.name}`."
    )


def _build(kernel: Kernel, problem: Problem, target: Target, device: torch.device) -> Launch:
    if problem.is_empty:
        return lambda spec, out: None
    key = (kernel.name, problem, device)
    if key not in _launches:
        try:
            with made_current(device):
                launch = kernel.build(problem, target)
        except (GemmError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise CompileError(f"building {kernel.name} raised {summarise(error)}") from error
        if not callable(launch):
            raise CompileError(f"building {kernel.name} returned {launch!r}, not a launch function")
        _launches.put(key, launch)
    return _launches[key]


def _pass_over(kernel: Kernel, problem: Problem, target: Target, error: Exception) -> None:
    record_failure(kernel, problem, target, error)
    if not isinstance(error, BackendUnavailableError):  # `_choose` reports those, once per cause
        warn_once(
            f"kernel {kernel.name}",
            f"{kernel.name} failed on {problem}, so gemmcore is using the next kernel: {summarise(error)}. "
            f"Update or uninstall its plugin, or report this; kernel={kernel.name!r} gives the traceback.",
        )
