"""Builds the best kernel that works for a problem, passing over the broken ones."""

import torch

from gemmcore._caches import LOCK, Cache
from gemmcore._devices import made_current
from gemmcore._errors import (
    BackendUnavailableError,
    CompileError,
    GemmError,
    LaunchError,
    UnsupportedError,
    summarise,
    warn_once,
)
from gemmcore._kernel import Kernel, Launch
from gemmcore._problem import Problem
from gemmcore._registry import kernel_named, kernels, target_of
from gemmcore._select import record_failure, select, why_unavailable
from gemmcore._target import Target

_launches: Cache[tuple[str, Problem, torch.device], Launch] = Cache()


def build_best(problem: Problem, device: torch.device, pinned: str | None) -> tuple[Kernel, Launch]:
    with LOCK:
        target = target_of(device)
        while True:
            kernel = _choose(problem, target, pinned)
            try:
                return kernel, _build(kernel, problem, target, device)
            except GemmError as error:
                if pinned is not None:
                    raise
                _pass_over(kernel, problem, target, error)


def launch_failed(
    kernel: Kernel, problem: Problem, device: torch.device, pinned: bool, error: Exception
) -> None:
    """Raise, unless the kernel is to blame and another can take the problem.

    A `LaunchError` or a lack of memory speaks of the device, and another kernel would fare no better.
    """
    if isinstance(error, LaunchError | torch.OutOfMemoryError):
        raise error
    target = target_of(device)
    others = (other for other in kernels().values() if other is not kernel and not why_unavailable(other))
    if pinned or all(other.support.refusals(problem, target) for other in others):
        raise LaunchError(f"{kernel.name} failed on {problem}: {summarise(error)}") from error
    _pass_over(kernel, problem, target, error)


def _choose(problem: Problem, target: Target, pinned: str | None) -> Kernel:
    explanation = select(problem, target, pinned, here=pinned is None)
    if explanation.kernel is None:
        who = "every kernel refuses" if pinned is None else f"the pinned kernel {pinned} refuses"
        raise UnsupportedError(f"{who} {explanation}", explanation)
    chosen = kernel_named(explanation.kernel)
    for kernel in [chosen] if pinned else kernels().values():
        wanted = kernel.priority >= chosen.priority and not kernel.support.refusals(problem, target)
        if wanted and (reason := why_unavailable(kernel)):
            if pinned:
                raise BackendUnavailableError(f"the pinned kernel {pinned} cannot run: {reason}")
            warn_once(reason, f"gemmcore is using {chosen.name} in place of {kernel.name}: {reason}")
    return chosen


def _build(kernel: Kernel, problem: Problem, target: Target, device: torch.device) -> Launch:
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
