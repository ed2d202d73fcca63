"""The CUDA kernels as NVRTC builds them. Needs no GPU."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gemmcore
from gemmcore import CompileError, Problem, Target
from gemmcore._target import PRESETS
from gemmcore.backends.cuda import decode, floor
from gemmcore.backends.cuda.compiler import Program, compile_cubin
from gemmcore.testing import configs

RUNS = [
    (name, arch)
    for name, kernel in gemmcore.kernels().items()
    for arch in PRESETS
    if name.startswith("cuda.") and kernel.support.runs_on(arch)
]


@pytest.mark.parametrize(("name", "arch"), RUNS)
def test_every_config_compiles_without_spills(name, arch):
    kernel = gemmcore.kernels()[name]
    assert arch in {claim.arch for claim in kernel.verified}
    programs = [config.program() for config in configs(kernel, arch)]
    with ThreadPoolExecutor(4) as pool:
        logs = [log for _, log in pool.map(lambda program: compile_cubin(program, arch), programs)]
    assert logs
    for program, log in zip(programs, logs, strict=True):
        assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log, program
        assert not re.search(r"[1-9]\d* bytes (stack|spill)|warning", log), log


def test_the_floor_kernel_compiles():
    assert compile_cubin(floor.PROGRAM, "sm_90")[0].startswith(b"\x7fELF")


def test_a_compile_error_carries_the_log():
    with pytest.raises(CompileError, match='"Missing" is undefined'):
        compile_cubin(Program("read.cu", "Missing", 32, floor.PROGRAM.arguments), "sm_90")


@functools.cache
def configs_in_the_suite(name, arch):
    return set(configs(gemmcore.kernels()[name], arch))


@given(
    st.sampled_from([run for run in RUNS if run[0].startswith("cuda.decode")]),
    st.integers(1, 16),
    st.integers(1, 8000) | st.integers(1, 300_000),
    st.integers(1, 5000),
    st.booleans(),
)
def test_a_decode_partition_fits_its_target(run, m, n, k_vectors, prepared):
    target, problem = Target.preset(run[1]), Problem(m=m, n=n, k=8 * k_vectors, prepared=prepared)
    config = gemmcore.kernels()[run[0]].config(problem, target)
    share = decode.share_out(config.ring, problem, target)
    cuts = decode.partition(config, share, prepared)
    static_bytes = config.group_tiles * 8 * 1024 + 512  # the partial sums and the barriers
    shared_bytes = decode.dynamic_shared_bytes(config, share, cuts, target)
    assert cuts.stages * cuts.tile_rows * cuts.pitch <= shared_bytes <= target.shared_memory - static_bytes
    assert cuts.early_stages <= cuts.stages <= decode.MAX_STAGES
    assert cuts.stages >= 2 and 1 <= share.blocks <= n and cuts.chunk <= config.max_chunk
    assert prepared or not cuts.early_stages
    assert (share.splits - 1) * share.k < problem.k <= share.splits * share.k
    assert share.splits == 1 or (share.rows <= cuts.tile_rows and share.splits <= decode.MAX_CLUSTER)
    assert config in configs_in_the_suite(*run)
