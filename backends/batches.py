"""Batch dimensions that a kernel does not take itself."""

from collections.abc import Callable

import torch

from gemmcore import GemmSpec, Launch, Problem, Target


def member(problem: Problem, dims: int = 0) -> Problem:
    """With only the last few batch dimensions."""
    extra = len(problem.batch) - dims
    return problem.model_copy(update={"batch": problem.batch[extra:]}) if extra > 0 else problem


def by_members(
    build: Callable[[Problem, Target], Launch], dims: int, problem: Problem, target: Target
) -> Launch:
    """From a `build` for so many batch dimensions. The others get a launch for each index."""
    launch = build(member(problem, dims), target)
    for _ in problem.batch[dims:]:
        launch = _for_each_index(launch)
    return launch


def _for_each_index(launch: Launch) -> Launch:
    def launch_each(spec: GemmSpec, out: torch.Tensor) -> None:
        bias = spec.bias
        for index, part in enumerate(out):
            own_bias = bias if bias is None or bias.dim() == 1 else bias[index]
            epilogue = spec.epilogue and spec.epilogue[index]
            launch(GemmSpec(spec.a[index], spec.b[index], own_bias, epilogue=epilogue), part)

    return launch_each
