"""The Hopper kernel's plans that the shared suite seldom meets: two launches, gates by TMA, wide tiles."""

import functools
import itertools

import pytest
import torch

import gemmcore
from gemmcore import Target
from gemmcore._problem.problem import Fusion
from gemmcore._spec.prepared import unwrap
from gemmcore._weights.prepare import as_prepared, prepare_as
from gemmcore.backends.cuda.kernels import costs, family, hopper
from gemmcore.backends.cuda.kernels.hopper import candidates, estimate
from gemmcore.backends.cuda.kernels.hopper.choice import Plan, _fitting
from gemmcore.cli.problems import Formats, problem_from_flags
from gemmcore.testing import check_result, make_spec

H100 = Target.preset("h100")
RECIPES = {
    "bf16": Formats("bf16"),
    "int4": Formats("bf16", "int4"),
    "fp8 blocks": Formats("bf16", "fp8", "block"),
    "W8A8": Formats("fp8", "fp8"),
    "W8A8 blocks": Formats("fp8", "fp8", "block"),
}
GATINGS = (None, "halves", "interleaved")
GATE = gemmcore.gated(lambda gate, up: (gate - 3).clamp(max=500) / 4 - up.abs()).function.expression


def problem_of(recipe, m, n, k, gating=None, groups=None):
    plain = problem_from_flags(m, n, k, RECIPES.get(recipe, recipe), bias=True, groups=groups)
    epilogue = gating and Fusion(expression=GATE.replace(gated=gating))
    return as_prepared(plain.replace(epilogue=epilogue), H100)


def configs_of(problem, m, splits=1):
    return _fitting(candidates.prototype(problem), m, splits, H100)


def built(problem, plans):
    own = hopper.FAMILY._replace(build=functools.partial(hopper.build_plans, plans))
    return family.build(own, problem, H100)


def check_each(problem, every, spec=None):
    spec = spec or make_spec(problem, "cuda", data="integers")
    assert every
    for plans in every:
        spec.out.fill_(torch.nan)
        built(problem, plans)(spec.replace(b=unwrap(spec.b)), spec.out)
        check_result(spec.out, spec, exact=True, allowances=hopper.QUANTIZED.allowances)


def tails(recipe, gating):
    """Some pairs of configs, with and without splits. The second launch's outputs end within a tile."""
    problem = problem_of(recipe, 200, 4352, 512, gating)
    heads, first = [each for each in configs_of(problem, 200) if 3840 % each.extents.b == 0][::-3], 3840
    seconds = [(config, splits) for splits in (1, 2) for config in configs_of(problem, 200, splits)[::-5]]
    return problem, [
        (Plan(0, head, 1, outputs=first), Plan(0, *tail, first, problem.n - first))
        for head, tail in zip(itertools.cycle(heads), seconds)
    ]


def swapped_tiles(recipe, gating, groups):
    """The tokens end within a box of the store, and N within a tile."""
    problem = problem_of(recipe, 235, 544, 512, gating, groups)
    every = [
        (Plan(0, config, splits),)
        for splits in ((1,) if groups else (1, 3))
        for config in configs_of(problem, 16, splits)[:: 1 + (recipe == "fp8 blocks")]
        if config.swapped
    ]
    for (plan,) in every:
        has_half_a_warp = gating == "halves" and plan.config.spare_rows > 0
        assert plan.config.tma_store != has_half_a_warp
    return problem, every


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_two_launches_share_out_all_outputs(recipe, invariant):
    sizes = itertools.product((250, 1000), range(4224, 36000, 896))
    problems = [problem_of(recipe, m, n, 4096).replace(batch_invariant=invariant) for m, n in sizes]
    tailed = {each: plans for each in problems if len(plans := hopper.plans(each, H100)) > 1}
    assert tailed
    for problem, (head, tail) in tailed.items():
        assert (head.first, head.outputs, head.outputs + tail.outputs) == (0, tail.first, problem.n)
        assert head.outputs % head.config.extents.b == 0
        assert not tail.config.scheme.blocked or tail.first % 128 == 0
        assert not invariant or (head.splits, head.config.teams) == (tail.splits, tail.config.teams)


@pytest.mark.gpu
@pytest.mark.parametrize("gating", GATINGS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_second_launch_takes_the_last_outputs(recipe, gating):
    check_each(*tails(recipe, gating))


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_call_that_gets_two_launches_is_right(recipe):
    problems = (problem_of(recipe, 500, n, 4096) for n in range(4224, 36000, 896))
    problem = next(each for each in problems if len(hopper.plans(each, H100)) > 1)
    spec = make_spec(problem, "cuda").replace(kernel="cuda.hopper" + "_quant" * problem.is_quantized)
    check_result(gemmcore.run(spec), spec)


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [None, 5])
@pytest.mark.parametrize("gating", GATINGS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_each_swapped_tile_is_stored_by_tma(recipe, gating, groups):
    check_each(*swapped_tiles(recipe, gating, groups))


def spare_rows(recipe, gating):
    """There are more tiles than SMs, and their edges fall inside the blocks of scales."""
    problem = problem_of(recipe, 13, 6880, 2304, gating)
    return problem, [(Plan(0, each, 1),) for each in configs_of(problem, 13) if each.spare_rows]


@pytest.mark.gpu
@pytest.mark.parametrize("gating", GATINGS)
@pytest.mark.parametrize("recipe", ["bf16", "W8A8", "W8A8 blocks"])
def test_spare_rows_reach_no_result(recipe, gating):
    check_each(*spare_rows(recipe, gating))


def test_a_few_tokens_take_more_sms_than_whole_tiles_would():
    (plan,) = hopper.plans(problem_of("bf16", 16, 4608, 3584), H100)
    assert 4608 / plan.config.extents.b * plan.splits > 4608 / 64


@pytest.mark.parametrize(
    "gpcs", [(18, 18, 18, 18, 16, 16, 14, 14), (16,) * 6 + (18, 18), (18,) * 6 + (14, 10)]
)
def test_the_clusters_of_a_narrow_n_all_start_at_once(gpcs):
    for m, n in itertools.product((16, 24, 48, 100), range(320, 1300, 64)):
        problem = problem_of("bf16", m, n, 7168)
        (plan,) = hopper.plans(problem, H100)
        clusters = estimate.blocks(plan.config, 1, costs.Work.of(problem))
        assert clusters <= sum(sms // plan.splits for sms in gpcs)


def large_inboxes(recipe, gating):
    problem = problem_of(recipe, 235, 800, 1024, gating)
    every = [(config, splits) for splits in (2, 3, 6) for config in configs_of(problem, 235, splits)]
    return problem, [(Plan(0, *each),) for each in every if each[0].storage(each[1]).inboxes_in_ring][::2]


@pytest.mark.gpu
@pytest.mark.parametrize("gating", GATINGS[:2])
@pytest.mark.parametrize("recipe", RECIPES)
def test_splits_of_large_tiles_meet_in_the_ring(recipe, gating):
    check_each(*large_inboxes(recipe, gating))


WEIGHT_ONLY = [
    *(Formats("bf16", name) for name in ("fp8", "int8", "int4", "nvfp4", "mxfp4", "mxfp8")),
    *(Formats("fp16", name) for name in ("fp8", "mxfp4")),
    Formats("bf16", "fp8", "block"),
    Formats("bf16", "int8", "group128_fp16_zero"),
]


def halved_lines(formats, gating, n=8608):
    """A CTA takes several tiles, and the second half of the last line lies past the end of K."""
    problem = problem_of(formats, 500, n, 2080, gating)
    every = [(config, splits) for splits in (1, 2, 4) for config in configs_of(problem, 500, splits)]
    halved = [(Plan(0, *each),) for each in every if each[0].stages_per_line == 2]
    return problem, [each for each in halved if not gating or each[0].config.columns == 256]


@pytest.mark.gpu
@pytest.mark.parametrize("gating", GATINGS)
@pytest.mark.parametrize("formats", WEIGHT_ONLY, ids=lambda each: " ".join(filter(None, each)))
def test_the_widest_tiles_take_half_a_line_at_a_time(formats, gating):
    check_each(*halved_lines(formats, gating))


def with_a_scale_byte(problem, byte, device):
    """One row has no other, so its sums stay exact."""
    spec = make_spec(problem, device, data="integers")
    weight = gemmcore.formats.plain(unwrap(spec.b))
    weight.scale.view(torch.uint8)[5] = byte
    return spec.replace(b=prepare_as(weight, problem.b.layout))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("a", "b", "byte"), [("bf16", "mxfp8", 135), ("bf16", "mxfp4", 131), ("fp16", "mxfp4", 129)]
)
def test_the_widest_tiles_take_scales_that_have_no_shortcut(a, b, byte):
    problem, every = halved_lines(Formats(a, b), None, n=800)
    check_each(problem, every, with_a_scale_byte(problem, byte, "cuda"))
