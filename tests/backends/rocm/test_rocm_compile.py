"""The ROCm kernels' machine code, their choice of config, and the compiler. Nothing here runs a kernel."""

import functools
import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.nn.functional as F
from helpers import EXHAUSTIVE, integers, sampled
from hypothesis import given
from hypothesis import strategies as st
from intended_code import check_machine_code
from rocm_runs import OWN_RUNS, SAMPLE, distinct

import gemmcore
from gemmcore import BackendUnavailableError, CompileError, GemmWarning, Problem, SpecError, Target
from gemmcore._reference.problems import nearest_problem, scale_variants
from gemmcore.backends.rocm import Program, check_available, launcher
from gemmcore.backends.rocm.archs import CDNA
from gemmcore.backends.rocm.kernels import decode, skinny
from gemmcore.backends.rocm.runtime import compiler, toolchain
from gemmcore.plugin import Fusion
from gemmcore.testing import configs, simulate
from gemmcore.testing._configs import covering, fields

KERNELS = ("rocm.gemv", "rocm.skinny", "rocm.split_k")
GEMM_RUNS = [run for run in OWN_RUNS if "moe" not in run[0]]  # whose configs are each one program
FILL = Program(
    'extern "C" __global__ __launch_bounds__(64) void fill(int* to, int value) { *to = value; }',
    "fill",
    64,
    "Pi",
)


@functools.cache
def configs_in_the_suite(name, arch):
    return set(configs(gemmcore.kernels()[name], arch))


def values(config):
    """A scaling counts by the parts of its name, such as "group32" or "zero"."""
    return {(place, word) for place, value in fields(config) for word in str(value).split("_")}


@functools.cache
def values_in_the_suite(name, arch):
    return set().union(*map(values, configs_in_the_suite(name, arch)))


@EXHAUSTIVE
@pytest.mark.large
@pytest.mark.parametrize(("name", "arch"), GEMM_RUNS)
def test_the_machine_code_of_every_config(name, arch):
    for program in {each.program() for each in covering(configs_in_the_suite(name, arch))}:
        check_machine_code(program, arch)


@pytest.mark.parametrize(("name", "arch"), sampled(distinct(GEMM_RUNS), ("rocm.skinny", "gfx942")))
def test_fused_configs_have_no_spills(name, arch):
    kernel = gemmcore.kernels()[name]
    gated = gemmcore.elementwise(lambda total, gate, residual: F.silu(total) * gate + residual)
    summed = gemmcore.elementwise(lambda p, q: p + q)
    plain = nearest_problem(kernel.support, 4096, 4096, 4096, kernel.support.formats[0])
    epilogue = Fusion(expression=gated.expression, tensors=(plain.out,) * 2)
    problems = [plain.replace(epilogue=epilogue)]
    if kernel.support.fused_operands:
        operand = Fusion(expression=summed.expression, tensors=(plain.a,) * 2)
        problems += plain.replace(fused_a=operand), problems[0].replace(fused_a=operand, fused_b=operand)
        problems += [each.replace(m=1) for each in problems]
    for problem in problems:
        check_machine_code(kernel.config(problem, Target.preset(arch)).program(), arch)


@EXHAUSTIVE
@given(st.sampled_from([run for run in SAMPLE if run in GEMM_RUNS and run[0] not in KERNELS]), st.data())
def test_the_suite_knows_every_value_in_the_other_configs(run, data):
    """Of formats times tiles it has only a sample."""
    kernel = gemmcore.kernels()[run[0]]
    sizes = (round(2 ** data.draw(st.floats(0, top))) for top in (10, 17, 16))
    plain = nearest_problem(kernel.support, *sizes, data.draw(st.sampled_from(kernel.support.formats)))
    problem = data.draw(st.sampled_from(list(scale_variants(kernel.support, plain))))
    assert values(kernel.config(problem, Target.preset(run[1]))) <= values_in_the_suite(*run)


@EXHAUSTIVE
@given(
    st.sampled_from(CDNA),
    st.integers(1, 16) | st.integers(1, 128),
    st.integers(1, 8000) | st.integers(1, 300_000),
    st.integers(1, 12_000),
)
def test_there_is_no_gap_and_the_suite_knows_every_config(arch, m, n, k_vectors):
    problem, target = Problem(m=m, n=n, k=8 * k_vectors), Target.preset(arch)
    name = gemmcore.explain(problem, arch).kernel
    assert name == KERNELS[(m > 1) + (m > 4)] or (m > 16 and name in ("rocm.tiled", "torch.hipblaslt"))
    assert gemmcore.kernels()[name].config(problem, target) in configs_in_the_suite(name, arch)


@given(
    st.integers(1, 128),
    st.integers(1, 50_000),
    st.integers(1, 12_000),
    st.integers(1, 400),
    st.sampled_from([64, 160]),
)
def test_work_fits_any_part(m, n, k_vectors, cus, lds_kib):
    problem = Problem(m=m, n=n, k=8 * k_vectors)
    target = Target.preset("gfx942").replace(multiprocessors=cus, shared_memory=lds_kib * 1024)
    count = math.ceil(problem.k / decode.split_length(problem, target))
    assert count == 1 or count * m * n * 4 <= cus * 8192

    problem = problem.replace(m=m % 4 + 1)
    work = skinny.schedule(skinny.choose_config(problem, target), problem, target)
    assert 0 < work.staged * problem.m * 2 <= target.shared_memory and work.staged % skinny.STEP == 0
    assert work.chunk == problem.k or work.chunk % skinny.CHUNK_MULTIPLE == 0
    assert 1 <= work.active_waves <= skinny.WAVES and 1 <= work.workgroups <= cus


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"parameters": "P"}, "takes 2 arguments, but 1 are packed"),
        ({"parameters": "Pq"}, "argument 1 of fill is .*size=4.* packed as .*size=8"),
        ({"parameters": "qi"}, "argument 0 .*is_pointer=True"),
        ({"threads": 128}, "bounded to 64 threads"),
        ({"entry": "other"}, "no extern .* function other"),
        ({"source": "\nmissing x;"}, "fill:2:1: error: unknown type name 'missing'"),
    ],
)
def test_a_program_that_does_not_match_its_code_is_refused(changes, cause):
    own = {name: getattr(FILL, name) for name in ("source", "entry", "threads", "parameters")}
    with pytest.raises(CompileError, match=cause):
        compiler.code_object(Program(**own | changes), "gfx942")


def test_a_malformed_program_or_grid_is_refused():
    for arguments, cause in (
        (("f(); //", 64, ""), "entry"),
        (("f", 65, ""), "threads"),
        (("f", 64, "2P"), "parameters"),
        (("f", 64, {"k": "i"}), "parameters"),
    ):
        with pytest.raises(SpecError, match=cause):
            Program("", *arguments)
    for grid in ([], [0], [2**26], [1, 1, 1, 1], [1, 2**16 + 1], [1, 1, 2**16 + 1]):
        with pytest.raises(SpecError, match="grid"):
            launcher(FILL, Target.preset("gfx942"), grid)


def test_the_setting_names_another_clang(tmp_path, monkeypatch):
    pinned = toolchain.find()
    answers = f"case $1 in --version) echo another clang;; -print-prog-name=ld.lld) echo {tmp_path}/lld;; *)"
    scripts = {
        "clang": f'{answers} touch {tmp_path}/used; exec {" ".join(pinned.clang)} "$@";; esac',
        "lld": f'exec {" ".join(pinned.linker)} "$@"',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("GEMMCORE_CACHE_DIR", str(tmp_path / "cache"))
    expected = compiler.code_object(FILL, "gfx950")
    monkeypatch.setenv("GEMMCORE_CLANG", str(tmp_path / "clang"))
    assert (check_available(), compiler.code_object(FILL, "gfx950")) == ("another clang", expected)
    assert (tmp_path / "used").exists()
    monkeypatch.setenv("GEMMCORE_CLANG", str(tmp_path / "nothing"))
    with pytest.raises(BackendUnavailableError, match=r"GEMMCORE_CLANG is .*nothing"):
        check_available()


def test_without_the_compiler_one_warning_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    toolchain._pinned.cache_clear()
    with simulate("gfx942"), pytest.warns(GemmWarning, match="pip install ziglang") as caught:
        for m in (1, 9):
            assert gemmcore.linear(integers(m, 8), integers(8, 8)).shape == (m, 8)
    assert len(caught) == 1


def test_compilers_share_an_empty_cache_and_a_damaged_entry_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMCORE_CACHE_DIR", str(tmp_path))
    with ThreadPoolExecutor(8) as pool:
        (built,) = set(pool.map(compiler.code_object, [FILL] * 8, ["gfx90a"] * 8))
    for entry in tmp_path.iterdir():
        os.truncate(entry, 100)
    assert compiler.code_object(FILL, "gfx90a") == built
    monkeypatch.setattr(toolchain, "_run", None)
    assert compiler.code_object(FILL, "gfx90a") == built
