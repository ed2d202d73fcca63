"""The hooks that a plugin can implement. None of them runs on the hot path."""

from collections.abc import Callable, Iterable, Mapping

import torch

from gemmcore._base.plugins import hookspec
from gemmcore._problem.problem import Problem
from gemmcore._problem.target import Target
from gemmcore.formats._codec import Quantizer
from gemmcore.formats._format import Format
from gemmcore.formats._packing import Packing
from gemmcore.plugin._kernel import Kernel


@hookspec
def gemmcore_formats() -> Iterable[Format] | None:
    """The plugin's number formats."""


@hookspec
def gemmcore_packings() -> Iterable[Packing] | None:
    """The layouts to which `prepare` may repack a weight for the plugin's kernels."""


@hookspec
def gemmcore_presets() -> Mapping[str, Target] | None:
    """Targets that users can name: an architecture's best-known part, or a GPU."""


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
def gemmcore_quantizer(target: Target, format: str, scaling: str | None) -> Quantizer | None:
    """A faster way for `quantize` to that format and scaling on this hardware, or None.

    A hook that takes no `scaling` is asked about int8 only for "row" and "tensor".
    """


@hookspec(firstresult=True)
def gemmcore_estimate(kernel: Kernel, problem: Problem, target: Target) -> float | None:
    """A kernel's time in µs, in place of its own `estimate`, or None."""


@hookspec(firstresult=True)
def gemmcore_floor(like: torch.Tensor, target: Target) -> Callable[[torch.Tensor], object] | None:
    """For benchmarks, a launch that only reads a contiguous tensor of this one's size, or None."""
