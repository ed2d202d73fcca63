"""The ways in which cuda.tiled_quant multiplies FP8 by FP8. Each GPU chooses only some of them."""

import functools

import pytest
import torch

import gemmcore
from gemmcore import Target
from gemmcore.backends.cuda.kernels import family, tiled_quant
from gemmcore.backends.cuda.kernels.tiled_quant.choice import candidates, prototype
from gemmcore.cli.problems import Formats, problem_from_flags
from gemmcore.testing import check_result, make_spec

H100 = Target.preset("h100")
RECIPES = {"rows": Formats("fp8", "fp8"), "blocks": Formats("bf16", "fp8", "block", "fp8", "group")}


def launches(recipe, groups):
    """With `a` widened first, and as it is, which is how GPUs with FP8 tensor cores take it."""
    problem = problem_from_flags(150, 400, 656, RECIPES[recipe], bias=True, groups=groups)
    every = [each for each in candidates(prototype(problem, H100), H100) if each.tile.tokens == 64]
    assert {each.expands for each in every} == {False, True}
    builds = [
        functools.partial(tiled_quant.build_config, config, splits)
        for config in every
        for splits in ((1,) if groups else (1, 2))
    ]
    return problem, [family.build(tiled_quant.FAMILY._replace(build=each), problem, H100) for each in builds]


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [None, 3])
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_widest_tiles_are_right_either_way(recipe, groups):
    problem, every = launches(recipe, groups)
    spec = make_spec(problem, "cuda", data="integers")
    for launch in every:
        spec.out.fill_(torch.nan)
        launch(spec, spec.out)
        check_result(spec.out, spec, exact=True, allowances=tiled_quant.SUPPORT.allowances)


@pytest.mark.parametrize(
    ("gpu", "m", "expands"), [("a100", 8, False), ("a100", 2048, True), ("l40s", 2048, False)]
)
def test_many_tokens_are_widened_once_where_tensor_cores_lack_fp8(gpu, m, expands):
    problem = problem_from_flags(m, 4096, 4096, RECIPES["blocks"])
    kernel, target = gemmcore.kernels()["cuda.tiled_quant"], Target.preset(gpu)
    assert kernel.config(problem, target).expands == expands
    assert kernel.scratch(problem, target) >= m * 4096 * (1 + 2 * expands)
    assert not kernel.config(problem.replace(batch_invariant=True), target).expands
