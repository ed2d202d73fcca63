"""Batch dimensions that a kernel does not take itself."""

from collections.abc import Callable

import torch

from gemmcore._problem.problem import Problem
from gemmcore._problem.target import Target
from gemmcore._spec.spec import GemmSpec
from gemmcore.formats._codec import multiplied_a
from gemmcore.plugin._kernel import Launch


def member(problem: Problem, dims: int = 0) -> Problem:
    """The problem with only its last few batch dimensions."""
    extra = len(problem.batch) - dims
    return problem.model_copy(update={"batch": problem.batch[extra:]}) if extra > 0 else problem


def by_members(
    build: Callable[[Problem, Target], Launch], dims: int, problem: Problem, target: Target
) -> Launch:
    """Extend a `build` for so many batch dimensions to any: the others get a launch for each index."""
    if problem.a_scale == "tensor" and problem.batch[dims:]:  # which is one for all members
        after = problem.replace(a=problem.multiplied_a, quantize_a=None, a_scale="row")
        multiply = by_members(build, dims, after, target)
        return lambda spec, out: multiply(
            spec.replace(a=multiplied_a(spec.a, problem, None), quantize_a=None, a_scale=None), out
        )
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
            own_out = None if spec.out is None else part
            launch(
                spec.replace(a=spec.a[index], b=spec.b[index], bias=own_bias, epilogue=epilogue, out=own_out),
                part,
            )

    return launch_each


def folding_tokens(launch: Launch) -> Launch:
    """Say that a launch also takes a contiguous `a` and `out` as [..., rows, columns], with M rows in all.

    That saves a model's calls two views each.
    """
    vars(launch)["_folds_tokens"] = True
    return launch


def folds_tokens(launch: Launch) -> bool:
    return getattr(launch, "_folds_tokens", False)
