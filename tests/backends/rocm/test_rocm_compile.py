"""The ROCm kernels' machine code, their choice of config, and the compiler. Nothing here runs a kernel."""

import functools
import math
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.nn.functional as F
from helpers import EXHAUSTIVE, ROCM_RUNS, ROCM_SAMPLE, integers, sampled
from hypothesis import given
from hypothesis import strategies as st

import gemmcore
from gemmcore import BackendUnavailableError, CompileError, GemmWarning, Problem, SpecError, Target
from gemmcore._reference.problems import nearest_problem, scale_variants
from gemmcore.backends.rocm import Program, check_available, launcher
from gemmcore.backends.rocm.archs import CDNA
from gemmcore.backends.rocm.kernels import quantizer, skinny, split_k, splits
from gemmcore.backends.rocm.runtime import compiler, toolchain
from gemmcore.plugin import Fusion
from gemmcore.testing import configs, simulate

KERNELS = ("rocm.gemv", "rocm.skinny", "rocm.split_k")
DOT = {
    "gfx90a": r"v_(pk_)?fmac?(_mix)?_f32",
    "gfx942": "v_mfma_f32_4x4x4_16b_{}",
    "gfx950": "v_mfma_f32_4x4x4_16b_{}",
}
TILE = {
    "gfx90a": "v_mfma_f32_16x16x4f32",
    "gfx942": "v_mfma_f32_16x16x16_{}",
    "gfx950": "v_mfma_f32_16x16x32_{}",
}
LOAD_TO_LDS = {
    "gfx90a": "global_load_dword .* lds",
    "gfx942": "global_load_lds_dword ",
    "gfx950": "global_load_lds_dwordx4 ",
}
FILL = Program(
    'extern "C" __global__ __launch_bounds__(64) void fill(int* to, int value) { *to = value; }',
    "fill",
    64,
    "Pi",
)


@functools.cache
def configs_in_the_suite(name, arch):
    return set(configs(gemmcore.kernels()[name], arch))


def inspected(program, arch):
    """The instructions of a program that takes its arguments as packed, and fits its registers and LDS."""
    compiler.code_object(program, arch)
    text = compiler.assembly(program, arch)
    metadata = compiler.metadata(text, program.entry)
    for key in ("vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size"):
        assert compiler.number(metadata, key) == 0, key
    assert compiler.number(metadata, "group_segment_fixed_size") <= Target.preset(arch).shared_memory
    assert compiler.number(metadata, "wavefront_size") == (32 if arch == "gfx1100" else 64)
    return "\n".join(re.findall(r"^\t[a-z].*", text, re.MULTILINE))


def intended_products(name, config, arch):
    if name == "rocm.tiled_wmma":
        return [r"v_wmma_.32_16x16x16_" + {"int8": "iu8", "fp16": "f16", "bf16": "bf16"}[config.format]]
    if name.endswith(("_fp8", "_fnuz")):
        return ["v_mfma_f32_16x16x32_fp8_fp8"]
    if not name.startswith("rocm.mxfp4"):
        if config.format == "int8":
            return ["v_mfma_i32_16x16x16i8" if arch == "gfx90a" else "v_mfma_i32_16x16x32_i8"]
        return [
            (TILE if name in ("rocm.split_k", "rocm.tiled") else DOT)[arch].format(
                config.format.replace("fp", "f")
            )
        ]
    if arch == "gfx950" and (config.operands.quantizes or config.operands.a == "mxfp4"):
        return ["v_mfma_scale_f32_16x16x128_f8f6f4"]
    return [TILE[arch].format("bf16"), *["v_mfma_f32_16x16x16bf16_1k"] * (arch == "gfx90a")]


def check_machine_code(name, config, arch):
    program = config.program()
    code, intended = inspected(program, arch), intended_products(name, config, arch)
    assert all(re.search(each, code) for each in intended), config
    assert all(
        re.fullmatch("|".join(intended), used) for used in re.findall(r"v_(?:mfma|wmma|dot)\w+", code)
    ), config
    assert not re.search(r"flat_|scratch_|atomic", code), config
    if arch == "gfx950" and name.startswith("rocm.mxfp4") and config.operands[:3] == ("bf16", "mxfp4", True):
        assert "v_cvt_scalef32_pk_fp4_bf16" in code, config
    if program.entry in ("skinny", "group_scaled_tiled"):
        assert re.search(LOAD_TO_LDS[arch], code), config
    if program.entry == "tiled":
        assert re.search("global_load_(dwordx4|b128)", code)
        # As the simulator's count of bank conflicts takes them to be.
        assert set(re.findall(r"ds_(?:read|load)(\w+)", code)) == {"_b128"}, config
    if program.entry.endswith("tiled"):
        return

    # Only weights are loaded as non-temporal: all of them 16 bytes wide, and none before its wait alone.
    streamed = r"global_load_(\w+) .* (?:nt|slc)$"
    batches = [re.findall(streamed, part, re.MULTILINE) for part in re.split(r"s_waitcnt.*vmcnt", code)]
    assert {width for batch in batches for width in batch} == {"dwordx4"}, config
    assert min(len(batch) for batch in batches if batch) >= (2 if name == "rocm.mxfp4" else 4), config


@EXHAUSTIVE
@pytest.mark.parametrize(("name", "arch"), ROCM_RUNS)
def test_the_machine_code_of_every_config(name, arch):
    for config in {each.program(): each for each in configs_in_the_suite(name, arch)}.values():
        check_machine_code(name, config, arch)


@pytest.mark.parametrize(("name", "arch"), ROCM_SAMPLE)
def test_the_machine_code_for_a_large_layer(name, arch):
    kernel = gemmcore.kernels()[name]
    problem = nearest_problem(kernel.support, 4096, 14336, 4096, kernel.support.formats[0])
    check_machine_code(name, kernel.config(problem, Target.preset(arch)), arch)


@pytest.mark.parametrize(("name", "arch"), sampled(ROCM_RUNS, ("rocm.skinny", "gfx942")))
def test_fused_configs_have_no_spills(name, arch):
    kernel = gemmcore.kernels()[name]
    gated = gemmcore.elementwise(lambda total, gate, residual: F.silu(total) * gate + residual)
    summed = gemmcore.elementwise(lambda p, q: p + q)
    for size in (1, 4096):
        plain = nearest_problem(kernel.support, size, 4096, 4096, kernel.support.formats[0])
        epilogue = Fusion(expression=gated.expression, tensors=(plain.out,) * 2)
        problems = [plain.replace(epilogue=epilogue)]
        if kernel.support.fused_operands:
            operand = Fusion(expression=summed.expression, tensors=(plain.a,) * 2)
            problems += plain.replace(fused_a=operand), problems[0].replace(fused_a=operand, fused_b=operand)
        for problem in problems:
            assert "v_" in inspected(kernel.config(problem, Target.preset(arch)).program(), arch)


@pytest.mark.parametrize("arch", sampled(CDNA, "gfx942"))
def test_the_small_kernels_have_no_atomics(arch):
    for program in (splits.program(), quantizer.program("bf16", "fp8_e4m3")):
        assert "atomic" not in inspected(program, arch)


@EXHAUSTIVE
@given(st.sampled_from([run for run in ROCM_RUNS if run[0] not in KERNELS]), st.data())
def test_the_suite_knows_every_other_config(run, data):
    kernel = gemmcore.kernels()[run[0]]
    sizes = (round(2 ** data.draw(st.floats(0, top))) for top in (10, 17, 16))
    plain = nearest_problem(kernel.support, *sizes, data.draw(st.sampled_from(kernel.support.formats)))
    problem = data.draw(st.sampled_from(list(scale_variants(kernel.support, plain))))
    assert kernel.config(problem, Target.preset(run[1])) in configs_in_the_suite(*run)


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
    assert name == KERNELS[(m > 1) + (m > 4)]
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
    count = math.ceil(problem.k / split_k.split_length(problem, target))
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
    fields = {name: getattr(FILL, name) for name in ("source", "entry", "threads", "parameters")}
    with pytest.raises(CompileError, match=cause):
        compiler.code_object(Program(**fields | changes), "gfx942")


def test_a_malformed_program_or_grid_is_refused():
    for fields, cause in (
        (("f(); //", 64, ""), "entry"),
        (("f", 65, ""), "threads"),
        (("f", 64, "2P"), "parameters"),
        (("f", 64, {"k": "i"}), "parameters"),
    ):
        with pytest.raises(SpecError, match=cause):
            Program("", *fields)
    for grid in ([], [0], [2**26], [1, 1, 1, 1]):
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
