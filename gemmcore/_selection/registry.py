"""What the plugins say of kernels and devices."""

from collections.abc import Callable
from typing import Any

import torch

from gemmcore._base import plugins
from gemmcore._base.caches import LOCK, Cache
from gemmcore._base.errors import SpecError
from gemmcore._problem.problem import Problem
from gemmcore._problem.target import Target
from gemmcore.formats._codec import Quantizer
from gemmcore.formats._registry import FIRST_SCALINGS
from gemmcore.plugin._kernel import Kernel

_kernels: Cache[None, dict[str, Kernel]] = Cache()
_targets: Cache[torch.device, Target] = Cache()


def kernels() -> dict[str, Kernel]:
    """Every registered kernel by name, highest priority first."""
    with LOCK:
        plugins.loaded()
        if None not in _kernels:
            found = plugins.collected("gemmcore_kernels", Kernel, lambda kernel: kernel.name)
            _kernels.put(None, dict(sorted(found.items(), key=lambda item: (-item[1].priority, item[0]))))
        return dict(_kernels[None])


def kernel_named(name: str) -> Kernel:
    known = kernels()
    if not isinstance(name, str) or name not in known:
        raise SpecError(f"kernel is {name!r}; the registered kernels are {', '.join(known)}")
    return known[name]


def target_of(device: torch.device) -> Target:
    with LOCK:
        if device not in _targets:
            answers = plugins.answers(
                "gemmcore_target", lambda each: plugins.expect(Target, each), device=device
            )
            _targets.put(device, next(answers, Target(vendor=device.type, arch=device.type)))
        return _targets[device]


def quantizer_of(target: Target, format: str, scaling: str | None) -> Quantizer | None:
    """A hook that does not ask for the format, or the scaling, is taken to know only the first release's."""
    first = FIRST_SCALINGS.get(format)
    taking = "format" if first is None else None if scaling in first else "scaling"
    answers = plugins.answers(
        "gemmcore_quantizer", lambda each: each, taking=taking, target=target, format=format, scaling=scaling
    )
    return next(answers, None)


def floor_of(like: torch.Tensor, target: Target) -> Callable[[torch.Tensor], object] | None:
    return next(plugins.answers("gemmcore_floor", lambda answer: answer, like=like, target=target), None)


def selected_by_plugin(problem: Problem, target: Target, candidates: list[Kernel]) -> Kernel | None:
    by_name = {kernel.name: kernel for kernel in candidates}

    def look_up(answer: Any) -> Kernel:
        name = answer.name if isinstance(answer, Kernel) else answer
        if name not in by_name:
            raise SpecError(f"it chose {name!r}, which is not a candidate for {problem}")
        return by_name[name]

    answers = plugins.answers(
        "gemmcore_select", look_up, problem=problem, target=target, candidates=list(candidates)
    )
    return next(answers, None)


def plugin_status() -> dict[str, str | None]:
    """Every plugin's name, with what went wrong in it so far, if anything."""
    kernels()
    return plugins.status()
