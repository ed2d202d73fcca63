"""The ROCm kernels' source, executed in the wavefront simulator. None of this runs on AMD hardware."""

import itertools

import pytest
import torch
from helpers import EXHAUSTIVE, integers, padded, sampled

import gemmcore
from gemmcore import GemmSpec, Target
from gemmcore._problem.problem import Operand, plain_problem
from gemmcore._selection.trust import Unchecked
from gemmcore.backends.rocm.archs import CDNA
from gemmcore.backends.rocm.kernels import skinny
from gemmcore.bench.suites import SUITES
from gemmcore.testing import check_result, make_spec, simulate

KERNELS = ("rocm.gemv", "rocm.skinny", "rocm.split_k")

# The shapes of vLLM's tests of its own skinny kernels, as (M, K, N).
VLLM_SKINNY = [
    *((1, 8, 16), (1, 32, 16), (2, 256, 256), (3, 1024, 1024)),
    *((4, 4112, 4097), (1, 9216, 512), (2, 10240, 1024), (4, 256, 8)),
]
VLLM_LARGEST = [(4, 16384, 8192), (4, 32784, 8193)]
VLLM_SPLIT_K = list(itertools.product((13, 17, 32, 51, 103, 128), (2880, 2888, 3072), (128, 144, 640, 656)))


@EXHAUSTIVE
def test_the_mxfp4_kernel_at_its_largest_m():
    """The suite leaves it to --large."""
    m = gemmcore.kernels()["rocm.mxfp4"].support.m.max
    spec = make_spec(plain_problem(m, 1, 32, ("mxfp4", "mxfp4", "bf16")), data="integers")
    with simulate("gfx950"):
        check_result(gemmcore.run(spec.replace(kernel="rocm.mxfp4")), spec, exact=True)


@EXHAUSTIVE
@pytest.mark.parametrize("arch", CDNA)
@pytest.mark.parametrize(
    "shapes",
    [VLLM_SKINNY, VLLM_SPLIT_K, pytest.param(VLLM_LARGEST, marks=pytest.mark.large)],
    ids=["skinny", "split_k", "largest"],
)
def test_vllms_shapes(shapes, arch):
    with simulate(arch):
        for index, ((m, k, n), pad) in enumerate(itertools.product(shapes, (False, True))):
            name = ("bf16", "fp16")[(index // 2 + pad) % 2]
            bias = (None, Operand(format=name, layout="vector"), Operand(format=name))[index % 3]
            spec = make_spec(plain_problem(m, n, k, (name,) * 3).replace(bias=bias), seed=index)
            if pad:
                spec = spec.replace(a=padded(spec.a), b=padded(spec.b))
            assert gemmcore.explain(spec).kernel in KERNELS
            check_result(gemmcore.run(spec), spec)


@pytest.mark.parametrize("arch", sampled(CDNA, "gfx942"))
@pytest.mark.parametrize(("fill", "regime"), [(0.3, "fits"), (1.1, "overflows"), (2.1, "chunked")])
def test_the_skinny_kernel_over_several_rounds(arch, fill, regime):
    target = Target.preset(arch).replace(multiprocessors=2)
    problem = plain_problem(3, 279, int(fill * target.shared_memory / 6) // 8 * 8)
    config = skinny.choose_config(problem, target)
    work = skinny.schedule(config, problem, target)
    assert config.regime == regime and problem.n > 2 * work.workgroups * work.active_waves * config.rows
    with simulate(target):
        spec = make_spec(problem, data="integers").replace(kernel="rocm.skinny")
        check_result(gemmcore.run(spec), spec, exact=True)


@pytest.mark.parametrize("name", sampled(["rocm.decode_int8", "rocm.tiled"], "rocm.decode_int8"))
def test_int32_rows_past_the_last_group_are_zero(name):
    a, b = integers(20, 32, dtype=torch.int8), integers(2, 17, 32, dtype=torch.int8)
    out, ends = torch.full((20, 17), -1, dtype=torch.int32), torch.tensor([3, 11], dtype=torch.int32)
    spec = GemmSpec(a, b, offsets=ends, out=out, kernel=Unchecked(name))
    with simulate("gfx942"):
        check_result(gemmcore.run(spec), spec, exact=True)
    assert not out[11:].any()


def test_the_bits_do_not_depend_on_the_order_of_waves_and_workgroups():
    for sizes in ((1, 70, 4104), (4, 70, 4104), (17, 70, 4104)):
        spec, results = make_spec(plain_problem(*sizes, ("bf16", "bf16", "fp32"))), []
        for seed in range(3):
            with simulate("gfx942", seed=seed):
                results.append(gemmcore.run(spec).clone())
        assert all(torch.equal(results[0], other) for other in results)


@EXHAUSTIVE
@pytest.mark.parametrize("arch", CDNA)
@pytest.mark.parametrize("problem", SUITES["decode"], ids=lambda p: f"{p.m}x{p.n}x{p.k}")
def test_traffic_on_the_decode_shapes(problem, arch):
    a, b = (torch.zeros(rows, problem.k, dtype=torch.bfloat16) for rows in (problem.m, problem.n))
    with simulate(arch) as simulation:
        step = gemmcore.plan(GemmSpec(a, gemmcore.prepare(b)))
        simulation.launches.clear()  # of the first-use check
        out = step(a)
    traffic = [
        each for launch in simulation.launches for each in launch.traffic if each.address != a.data_ptr()
    ]
    weights = [(each.read, each.read_again) for each in traffic if each.address == b.data_ptr() and each.read]
    assert step.kernel in KERNELS and weights == [(b.nbytes, 0)]
    assert sum(each.read + each.written for each in traffic) <= 1.05 * (b.nbytes + out.nbytes)
