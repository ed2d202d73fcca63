"""AMD's architectures as data, and the choice among kernels by their estimates. Nothing here compiles."""

import itertools
import re

import pytest
from helpers import ROOT, cpu_kernel

import gemmcore
from gemmcore import Target
from gemmcore._problem.problem import plain_problem
from gemmcore.backends.rocm.archs import ARCHITECTURES, CDNA, RDNA3

FP8, MXFP4 = ("fp8_e4m3", "fp8_e4m3", "bf16"), ("bf16", "mxfp4", "bf16")


@pytest.mark.parametrize(
    ("gpu", "arch", "cus", "lds_kib"),
    [
        ("mi250x", "gfx90a", 110, 64),
        ("mi300x", "gfx942", 304, 64),
        ("mi355x", "gfx950", 256, 160),
        ("rx7900xtx", "gfx1100", 48, 64),
        ("rx7800xt", "gfx1101", 30, 64),
        ("strixhalo", "gfx1151", 20, 64),
        ("rx9060xt", "gfx1200", 16, 64),
        ("rx9070xt", "gfx1201", 32, 64),
    ],
)
def test_a_preset_goes_by_a_gpus_name_or_its_architectures(gpu, arch, cus, lds_kib):
    wanted = Target(vendor="amd", arch=arch, multiprocessors=cus, shared_memory=lds_kib * 1024)
    assert Target.preset(gpu) == Target.preset(arch) == wanted


def test_only_the_table_compares_the_names_of_architectures():
    files = [*(ROOT / "backends/rocm").rglob("*.py"), *(ROOT / "csrc_hip").rglob("*.*")]
    naming = [each.name for each in files if re.search(r'"gfx\w*"|__gfx', each.read_text("utf-8"))]
    assert naming == ["archs.py"]


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_kernel_for_the_fewest_tokens_that_takes_a_dense_problem_is_chosen(arch):
    by_tokens, twin = (
        {1: "gemv", 2: "skinny", 4: "skinny", 5: "split_k", 16: "split_k"},
        "_wmma" * (arch in RDNA3),
    )
    for (m, name), n, k in itertools.product(by_tokens.items(), (16, 4096, 128256), (64, 14336)):
        wanted = f"rocm.{name}" if arch in CDNA else f"rocm.split_k{twin}"
        assert gemmcore.explain(plain_problem(m, n, k), arch).kernel == wanted
        wanted = "rocm.skinny_fp8" if arch in CDNA and ARCHITECTURES[arch].fp8 else f"rocm.decode_quant{twin}"
        assert gemmcore.explain(plain_problem(m, n, k, FP8), arch).kernel == wanted


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_more_tokens_go_to_the_library_unless_n_is_narrow_or_it_refuses(arch):
    twin = "_wmma" * (arch in RDNA3)
    ours = f"rocm.tiled{twin}"
    for problem, wanted in (
        (plain_problem(128, 16, 14336), f"rocm.split_k{twin}"),
        (plain_problem(1024, 4096, 4096), ours if arch == "gfx90a" else f"torch.hipblaslt{twin}"),
        (plain_problem(1024, 4096, 4096, FP8), f"torch.hipblaslt_w8a8{twin}"),
        (plain_problem(1024, 4096, 4096).replace(batch_invariant=True), ours),
    ):
        assert gemmcore.explain(problem, arch).kernel == wanted


@pytest.mark.parametrize(
    ("m", "n", "kernel"),
    [
        (16, 28672, "rocm.mxfp4"),
        (64, 128256, "rocm.mxfp4"),
        (256, 512, "rocm.mxfp4"),
        (256, 14336, "rocm.mxfp4_tiled"),
    ],
)
def test_large_tiles_are_chosen_where_they_fill_the_chip(m, n, kernel):
    for arch in CDNA:
        assert gemmcore.explain(plain_problem(m, n, 4096, MXFP4), arch).kernel == kernel


def test_no_estimate_beats_the_rated_peaks():
    target, rates = Target.preset("mi300x"), ARCHITECTURES["gfx942"].rates
    for m, own in ((1, "rocm.gemv"), (128, "rocm.split_k"), (8192, "rocm.tiled")):
        problem = plain_problem(m, n := 8192, k := 8192)
        floor = max(2 * n * k / rates.memory, m * n * k / (rates.matrix * target.multiprocessors))
        chosen, ours = (gemmcore.kernels()[each] for each in (gemmcore.explain(problem, target).kernel, own))
        assert floor < chosen.estimate(problem, target) < 3 * floor and floor < ours.estimate(problem, target)


@pytest.mark.parametrize(("priority", "factor", "chosen"), [(1, 0.9, "acme.gemm"), (100, 1.1, "rocm.gemv")])
def test_a_plugin_competes_on_its_estimate(add_kernels, priority, factor, chosen):
    ours = gemmcore.kernels()["rocm.gemv"].estimate
    options = {"estimate": lambda problem, target: factor * ours(problem, target)}
    add_kernels(cpu_kernel(priority=priority, options=options, archs=("gfx942",)))
    assert gemmcore.explain(plain_problem(1, 4096, 4096), "gfx942").kernel == chosen
