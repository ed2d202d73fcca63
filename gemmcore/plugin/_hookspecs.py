"""The hooks that a plugin can implement. None of them runs on the hot path."""

from collections.abc import Iterable

import pluggy
import torch

from gemmcore._problem.problem import Problem
from gemmcore._problem.target import Target
from gemmcore.plugin._kernel import Kernel, Quantizer

hookspec = pluggy.HookspecMarker("gemmcore")
hookimpl = pluggy.HookimplMarker("gemmcore")


@hookspec
def gemmcore_kernels() -> Iterable[Kernel] | None:
    """The plugin's kernels. Must neither touch a GPU nor import a compiler."""


@hookspec(firstresult=True)
def gemmcore_target(device: torch.device) -> Target | None:
    """Describe a device, or return None if it is another vendor's."""


@hookspec(firstresult=True)
def gemmcore_select(problem: Problem, target: Target, candidates: list[Kernel]) -> Kernel | str | None:
    """Pick one of the kernels that admit the problem (highest priority first), or return None."""


@hookspec(firstresult=True)
def gemmcore_quantizer(target: Target) -> Quantizer | None:
    """A faster way for `quantize` on this hardware, or None."""
