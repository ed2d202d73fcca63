"""The CUDA kernels as NVRTC builds them. Needs no GPU."""

import dataclasses
import functools
import math
import re

import pytest
from helpers import ARCHS
from hypothesis import given, settings
from hypothesis import strategies as st

import gemmcore
from gemmcore import CompileError, Operand, Problem, Target
from gemmcore._problem.problem import plain_problem
from gemmcore._reference.problems import nearest_problem, scale_variants
from gemmcore._weights.prepare import as_prepared
from gemmcore.backends.cuda.kernels import decode, floor, hopper, quantizer, tiled, tiled_quant
from gemmcore.backends.cuda.kernels.hopper.pipeline import Pipeline
from gemmcore.backends.cuda.kernels.scheme import FORMATS, Scheme
from gemmcore.backends.cuda.runtime import ready
from gemmcore.backends.cuda.runtime.compiler import compile_cubin
from gemmcore.cli.problems import Formats, problem_from_flags, with_experts
from gemmcore.jit import ahead
from gemmcore.plugin import member
from gemmcore.testing import _routed, configs
from gemmcore.testing._configs import covering, fields

SOME = 3
RUNS = [
    (name, arch)
    for name, kernel in gemmcore.kernels().items()
    for arch in ARCHS
    if name.startswith("cuda.") and kernel.support.runs_on(arch)
]


@functools.cache
def configs_in_the_suite(name, arch):
    return list(configs(gemmcore.kernels()[name], arch))


def values(config):
    """The suite samples the scalings so that it has each part of their names, such as "group32" or "zero"."""
    return {(place, word) for place, value in fields(config) for word in str(value).split("_")}


@functools.cache
def values_in_the_suite(name):
    return {each for config in configs_in_the_suite(name, "sm_90") for each in values(config)}


def check_in_the_suite(config, name):
    """The config itself; or where the suite only samples formats and tiles, each of its values."""
    if name.endswith(("quant", "quant_sm80")):
        assert values(config) <= values_in_the_suite(name)
    else:
        assert config in configs_in_the_suite(name, "sm_90")


def admitted_variants(support, problem):
    """Some formats are taken only by `quantize_a`, and some scalings only without."""
    return [
        each
        for each in scale_variants(support, problem)
        if not support.refusals(each, Target.preset("sm_90"))
    ]


def check_compiles(config, arch):
    for each in [config] if hasattr(config, "program") else config:  # a MoE layer has two
        check_program(each.program(), arch)


def check_program(program, arch):
    _, log = compile_cubin(program, arch)
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log, program.config
    assert not re.search(r"[1-9]\d* bytes (stack|spill)|warning|Performance Loss", log), log
    if program.config.get("kRegisters"):
        # Warpgroups that trade registers would wait for ever if the block started with fewer.
        assert f"Used {65536 // program.threads // 8 * 8} registers" in log, program.config


@pytest.mark.parametrize(("name", "arch"), {name: (name, arch) for name, arch in reversed(RUNS)}.values())
def test_a_config_of_each_kernel_compiles_without_spills(name, arch):
    kernel = gemmcore.kernels()[name]
    problem = nearest_problem(kernel.support, 200, 4096, 4096)
    if name.endswith("moe"):
        problem = _routed.shaped(
            kernel.support, next(iter(_routed.kinds_of_config(kernel.support, "moe"))), 8, 8, 4096, 4096, 2
        )
    check_compiles(kernel.config(problem, Target.preset(arch)), arch)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "arch"), RUNS)
def test_configs_compile_without_spills(name, arch):
    """Each value of each field, for the oldest architectures and for sm_90. Elsewhere some."""
    claims = {claim.arch for claim in gemmcore.kernels()[name].verified}
    assert arch in claims or name == "cuda.tiled_sm75"
    if arch not in claims:
        pytest.skip("cuda.tiled takes everything that this kernel does there")
    chosen = covering(configs_in_the_suite(name, arch), most=0)
    assert chosen
    if not name.endswith("moe"):  # before sm_89 FP8 layers are widened, which no layer on sm_90 is
        for config in configs_in_the_suite(name, arch):
            check_in_the_suite(config, name)
    for config in chosen if arch in ("sm_75", "sm_80", "sm_90") else chosen[:SOME]:
        check_compiles(config, arch)


def weight_only(m, format):
    return plain_problem(m, 4096, 4096, ("bf16", format, "bf16"))


@pytest.mark.parametrize(
    ("name", "problem", "arch", "launches"),
    [
        ("cuda.tiled_sm75", plain_problem(40, 64, 4096, ("fp16",) * 3).replace(split_k=4), "sm_75", 2),
        ("cuda.hopper_quant", weight_only(64, "int8").replace(quantize_a="int8"), "sm_90", 2),
        ("cuda.tiled_quant", weight_only(1, "nvfp4").replace(quantize_a="nvfp4", split_k=2), "sm_80", 3),
    ],
)
def test_the_launches_around_a_gemm_compile(name, problem, arch, launches):
    with ahead.collecting() as jobs:
        gemmcore.kernels()[name].build(problem, Target.preset(arch))
    assert len(jobs) == launches
    for job in jobs.values():
        job()


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_the_small_kernels_compile(arch):
    quantizers = (quantizer.program(row.encoder) for row in FORMATS.values() if row.encoder)
    for program in (floor.PROGRAM, ready.GATE, *quantizers):
        assert compile_cubin(program, arch)[0].startswith(b"\x7fELF")


def test_equal_configs_share_one_loaded_module():
    config = gemmcore.kernels()["cuda.decode"].config(Problem(m=4, n=64, k=64), Target.preset("sm_90"))
    assert len({config.program(), config.program()}) == 1


def test_a_compile_error_carries_the_log():
    with pytest.raises(CompileError, match='"Missing" is undefined'):
        compile_cubin(dataclasses.replace(floor.PROGRAM, kernel="Missing"), "sm_90")


@pytest.mark.exhaustive
@given(
    st.sampled_from([run for run in RUNS if run[0].startswith("cuda.decode")]),
    st.integers(1, 16),
    st.integers(1, 8000) | st.integers(1, 300_000),
    st.integers(1, 40_000),
    st.booleans(),
    st.data(),
)
def test_a_decode_partition_fits_its_target(run, m, n, k, prepared, data):
    kernel, target = gemmcore.kernels()[run[0]], Target.preset(run[1])
    plain = nearest_problem(kernel.support, m, n, k, data.draw(st.sampled_from(kernel.support.formats)))
    problem = data.draw(st.sampled_from(admitted_variants(kernel.support, plain))).replace(prepared=prepared)
    config = kernel.config(problem, target)
    share = decode.choose_grid(config.tma, problem, target)
    cuts = decode.partition(config, share, prepared)
    static_bytes = config.band_tiles * 8 * 1024 + 512  # the partial sums and the barriers
    shared_bytes = decode.dynamic_shared_bytes(config, share, cuts, target)
    assert cuts.stages * cuts.tile_rows * cuts.pitch <= shared_bytes <= target.shared_memory - static_bytes
    assert cuts.early_stages <= cuts.stages <= decode.MAX_STAGES
    assert cuts.stages >= 2 and 1 <= share.blocks <= n and cuts.chunk <= config.max_chunk
    assert prepared or not cuts.early_stages
    assert (share.splits - 1) * share.k < problem.k <= share.splits * share.k
    assert share.splits == 1 or (share.rows <= cuts.tile_rows and share.splits <= 8)
    check_in_the_suite(config, run[0])


@st.composite
def problems(draw):
    a, out = draw(st.sampled_from([("bf16", "bf16"), ("bf16", "fp32"), ("fp16", "fp16"), ("int8", "int32")]))

    def operand(name):
        layout = draw(st.sampled_from(["packed", "packed", "packed", "row", "column", "strided"]))
        return Operand(format=name, layout=layout, alignment=draw(st.sampled_from([16, 16, 16, 4])))

    size = st.builds(
        lambda power, multiple: multiple * round(2**power), st.floats(0, 10), st.sampled_from([16, 16, 1])
    )
    return Problem(
        **{name: draw(size) for name in "mnk"},
        batch=draw(st.sampled_from([(), (), (5,), (200,), (2, 3, 4)])),
        **{"a": operand(a), "b": operand(a), "out": operand(out)},
        fp16_sums=a == "fp16" and draw(st.booleans()),
        split_k=draw(st.sampled_from([None, None, None, 1, 3, 8, 100])),
    )


@st.composite
def quantized_problems(draw):
    support = gemmcore.kernels()["cuda.tiled_quant"].support
    sizes = (round(2 ** draw(st.floats(0, top))) for top in (12, 15, 15))
    plain = nearest_problem(support, *sizes, draw(st.sampled_from(support.formats)))
    problem = draw(st.sampled_from(admitted_variants(support, plain)))
    problem = problem.replace(split_k=draw(st.sampled_from([None, None, None, 1, 3, 8])))
    if problem.b.format == "mxfp4" and draw(st.booleans()):
        return problem.replace(prepared=True, b=problem.b.replace(layout="fragments"))
    return problem


@pytest.mark.exhaustive
@given(
    problems() | quantized_problems(), st.sampled_from(["sm_75", "sm_80", "sm_86", "sm_90"]), st.booleans()
)
@settings(max_examples=2000)
def test_every_problem_has_a_kernel_of_ours_whose_config_the_suite_runs(problem, arch, invariant):
    invariant &= not problem.split_k and problem.a_scale != "tensor"
    target, problem = Target.preset(arch), problem.replace(batch_invariant=invariant)
    ours = {name: kernel for name, kernel in gemmcore.kernels().items() if name.startswith("cuda.")}
    ours = {name: kernel for name, kernel in ours.items() if not kernel.support.refusals(problem, target)}
    if Scheme.of(problem).scaled:
        assert ours or arch == "sm_75" or (problem.b.layout == "fragments" and arch != "sm_90")
    else:
        assert ours or (arch, problem.a.format) == ("sm_75", "bf16")
    for name, kernel in ours.items():
        check_in_the_suite(kernel.config(problem, target), name)
        if name.startswith("cuda.hopper"):
            for chosen in hopper.plans(member(problem, 1), target):
                ring, storage = Pipeline.of(chosen, problem, target), chosen.config.storage(chosen.splits)
                assert chosen.time_us < math.inf and chosen.splits == (problem.split_k or chosen.splits)
                needed = ring.stages * ring.stage_lines * storage.line_bytes + storage.other_bytes
                assert ring.stages >= 3 and needed <= target.shared_memory
                assert (
                    not storage.inboxes_in_ring or needed - storage.other_bytes >= target.shared_memory // 2
                )
        if name.startswith("cuda.tiled"):
            plan = (
                tiled_quant.plan
                if name.endswith("quant")
                else functools.partial(tiled.plan, name.endswith("75"))
            )
            chosen = plan(member(problem, 2), target)
            config, splits = chosen.config, chosen.splits
            scratch = 4 * splits * math.prod(problem.batch) * problem.m * problem.n
            assert (
                splits == problem.split_k
                if problem.split_k
                else splits == 1 or problem.batch_invariant or scratch <= target.multiprocessors * 2**18
            )
            assert (config if name.endswith("quant") else config.tile).shared_bytes <= target.shared_memory


@pytest.mark.parametrize(
    ("problem", "arch", "kernel"),
    [
        (Problem(m=1, n=4096, k=4096), "sm_90", "cuda.gemv"),
        (Problem(m=1, n=65536, k=64), "sm_90", "cuda.hopper"),
        (Problem(m=16, n=4096, k=4096), "sm_90", "cuda.hopper"),
        (Problem(m=16, n=4096, k=4096), "sm_80", "cuda.decode_sm80"),
        (Problem(m=64, n=64, k=64, batch=(0,)), "sm_90", "cuda.hopper"),
        (Problem(m=17, n=4096, k=4096), "sm_90", "cuda.hopper"),
        (Problem(m=4, n=4096, k=4096, split_k=16), "sm_90", "cuda.tiled"),
        (Problem(m=64, n=4096, k=4096, a=Operand(layout="column")), "sm_90", "cuda.tiled"),
        (Problem(m=4096, n=4096, k=4096, a=Operand(layout="column")), "sm_90", "torch.matmul"),
        (Problem(m=4096, n=4096, k=4096), "sm_90", "cuda.hopper"),
        (Problem(m=385, n=6144, k=4096), "sm_90", "torch.cublaslt"),
        (Problem(m=4096, n=4096, k=4096), "sm_100", "torch.cublaslt"),
        (weight_only(256, "mxfp4"), "sm_90", "cuda.hopper_quant"),
        (weight_only(32, "mxfp4"), "sm_80", "cuda.tiled_quant"),
        (weight_only(4096, "mxfp4"), "sm_80", "torch.cublaslt_quant"),
        (as_prepared(weight_only(4096, "mxfp8"), Target.preset("sm_80")), "sm_80", "torch.cublaslt_mxfp8"),
    ],
)
def test_the_cost_model_takes_the_library_where_that_is_faster(problem, arch, kernel):
    assert gemmcore.explain(problem, arch).kernel == kernel


@pytest.mark.parametrize("tokens", [16, 128, 4096])
@pytest.mark.parametrize("format", ["bf16", "int4"])
def test_hopper_runs_a_layer_of_experts_on_its_own_kernels(format, tokens):
    layer = with_experts(problem_from_flags(tokens, 1536, 2048, Formats("bf16", format)), 128, 8)
    assert gemmcore.explain(as_prepared(layer, Target.preset("h100")), "h100").kernel == "cuda.hopper_moe"
