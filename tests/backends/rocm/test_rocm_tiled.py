"""The ROCm tiled kernel's LDS, grid and repacked weights, in the simulator."""

import pytest
import torch
from helpers import EXHAUSTIVE, integers, sampled
from rocm_runs import OWN_RUNS, distinct

import gemmcore
from gemmcore import GemmSpec, Target
from gemmcore._problem.problem import plain_problem
from gemmcore._reference.problems import nearest_problem
from gemmcore.backends.rocm.kernels import tiled
from gemmcore.testing import check_result, conformance_cases, make_spec, simulate

ANY_LAYOUT = ("rocm.tiled", "rocm.tiled_wmma", "rocm.tiled_fp8", "rocm.tiled_fnuz")


@pytest.mark.parametrize(
    ("name", "arch"),
    sampled(distinct(run for run in OWN_RUNS if run[0] in ANY_LAYOUT), ("rocm.tiled_fp8", "gfx950")),
)
def test_there_are_no_bank_conflicts(name, arch):
    kernel, target = gemmcore.kernels()[name], Target.preset(arch).replace(multiprocessors=2)
    tiles = set()
    for formats in {each[0]: each for each in kernel.support.formats if each[0] != "fp16"}.values():
        for m, layout in ((32, "packed"), (32, "column"), (128, "packed"), (128, "column")):
            plain = nearest_problem(kernel.support, m, 128, 288, formats)
            problem = plain.replace(a=plain.a.replace(layout=layout), b=plain.b.replace(layout=layout))
            spec = make_spec(problem).replace(kernel=name)
            tiles.add(kernel.config(spec.problem, target).tile)
            with simulate(target) as simulation:
                step = gemmcore.plan(spec)
                simulation.counts_banks = True
                check_result(step(spec.a), spec)
            assert [each.bank_conflicts for each in simulation.launches if each.entry == "tiled"][-1] == 0
    assert tiles == {tiled.SMALL, tiled.LARGE}


@EXHAUSTIVE
@pytest.mark.parametrize("name, arch", [("rocm.tiled", "gfx942"), ("rocm.tiled_wmma", "gfx1100")])
def test_fusion_and_streaming_where_a_workgroup_takes_many_large_tiles(name, arch):
    with simulate(Target.preset(arch).replace(multiprocessors=2)):
        wanted = ("fusion: epilogue at each size", "fusion: fused operands", "ready")
        outcomes = [case.run() for case in conformance_cases(name, "cpu") if case.name.startswith(wanted)]
    assert sum(each.status == "passed" for each in outcomes) >= 5
    assert not [each for each in outcomes if each.status == "failed"]


def test_a_batch_with_a_forced_split_and_an_epilogue():
    a, b, residual = integers(3, 70, 200), integers(3, 75, 200), integers(3, 70, 75)
    epilogue = gemmcore.elementwise(lambda total, other: total + other).bind(residual)
    spec = GemmSpec(a, b, integers(75), split_k=2, epilogue=epilogue, out_dtype=torch.float32)
    with simulate(Target.preset("gfx942").replace(multiprocessors=2)) as simulation:
        check_result(gemmcore.run(spec), spec, exact=True)
    assert [each.entry for each in simulation.launches[-2:]] == ["tiled", "finish"]


def test_streamed_input_with_a_pivot_reaches_every_tile():
    ready = gemmcore.Ready(torch.ones(4, dtype=torch.int32), 64, pivot=3)
    spec = GemmSpec(integers(200, 64), integers(40, 64), ready=ready, kernel="rocm.tiled")
    with simulate("gfx942"):
        check_result(gemmcore.run(spec), spec, exact=True)


def test_the_grid_fills_the_chip_unless_a_producer_needs_room():
    target = Target.preset("gfx942")
    large, small = plain_problem(16384, 16384, 4096), plain_problem(32, 200_000, 4096)
    assert tiled.workgroups(large, target) == 2 * target.multiprocessors  # 32 KB of LDS each
    assert tiled.workgroups(small, target) == 5 * target.multiprocessors  # 12 KB
    streamed = large.replace(ready_rows=4096)
    assert target.multiprocessors * 0.9 < tiled.workgroups(streamed, target) < target.multiprocessors


def test_weights_for_many_tokens_are_shuffled_unless_the_library_takes_them_and_work_at_any_m():
    weight = integers(80, 256)
    with simulate(Target.preset("gfx942").replace(multiprocessors=2)):
        assert (
            GemmSpec(integers(1, 256), gemmcore.prepare(weight, many_tokens=True)).problem.b.layout
            == "packed"
        )
    with simulate(Target.preset("gfx90a").replace(multiprocessors=2)):
        assert GemmSpec(integers(1, 256), gemmcore.prepare(weight)).problem.b.layout != "shuffled"
        prepared = gemmcore.prepare(weight, many_tokens=True)
        for m in (1, 150):
            x = integers(m, 256)
            spec = GemmSpec(x, prepared)
            assert (spec.problem.b.layout, gemmcore.explain(spec).kernel) == ("shuffled", "rocm.tiled")
            check_result(gemmcore.run(spec), GemmSpec(x, weight), exact=True)
    check_result(gemmcore.run(spec), GemmSpec(x, weight), exact=True)
