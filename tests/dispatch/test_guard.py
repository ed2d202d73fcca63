"""The first-use check, and GEMMCORE_DISABLE."""

import re

import pytest
import torch
from helpers import cpu_kernel, integers, multiply

import gemmcore
from gemmcore import GemmSpec, GemmWarning, Problem, UnsupportedError, Verified
from gemmcore._dispatch import building as _build
from gemmcore.testing import check_result

SPEC = GemmSpec(integers(4, 64), integers(6, 64))

PLUGIN = """
import gemmcore

def build(problem, target):
    def launch(spec, out):
        print("launch", end=" ")
        out.copy_(spec.a.float() @ spec.b.float().T + {error})
    return launch

@gemmcore.hookimpl
def gemmcore_kernels():
    support = gemmcore.Support(archs=("cpu",), formats=(("bf16",) * 3,))
    return [gemmcore.Kernel("acme.gemm", support, build, 100)]
"""


def unverified(launch=multiply, config=None, verified=(), **support):
    options = {"config": config, "verified": verified, "check_available": lambda: "cc 2"}
    return cpu_kernel(launch=launch, options=options, **support)


def drops_the_k_tail(spec, out):
    multiply(
        spec.replace(a=spec.a[:, : spec.a.shape[1] // 8 * 8], b=spec.b[:, : spec.b.shape[1] // 8 * 8]), out
    )


def ignores_the_bias(spec, out):
    multiply(spec.replace(bias=None), out)


def writes_past_the_end(spec, out):
    multiply(spec, out)
    out.as_strided((), (), out.storage_offset() + out.numel()).zero_()


@pytest.mark.parametrize(
    "launch", [lambda spec, out: None, drops_the_k_tail, ignores_the_bias, writes_past_the_end]
)
def test_a_wrong_kernel_is_switched_off_with_one_warning(add_kernels, launch):
    add_kernels(unverified(launch, bias=True))
    with pytest.warns(GemmWarning, match=r'acme.gemm is switched off.*"k":1157.*Please report') as caught:
        for m in (4, 4, 5):
            spec = SPEC.replace(a=integers(m, 64))
            check_result(gemmcore.run(spec), spec, exact=True)
    assert len(caught) == 1
    assert "failed its first-use check on cpu" in gemmcore.explain(SPEC).refusals["acme.gemm"][0]
    with pytest.raises(UnsupportedError, match="switched off"):
        gemmcore.plan(SPEC.replace(kernel="acme.gemm"))


def test_each_config_is_checked_once_on_small_inputs(add_kernels):
    seen = []

    def launch(spec, out):
        seen.append(tuple(spec.b.shape))
        multiply(spec, out)
        out += len(spec.b) > 3000

    add_kernels(unverified(launch, config=lambda problem, target: problem.n // 1500))
    state = torch.get_rng_state()
    for n in (6, 7, 2900, 2800):
        gemmcore.linear(integers(1, 4096), integers(n, 4096))
    probe = seen[3]
    assert seen == [(133, 1157), (6, 4096), (7, 4096), probe, (2900, 4096), (2800, 4096)]
    assert 1500 <= probe[0] < 2000 and probe[1] == 1157 and torch.equal(state, torch.get_rng_state())

    wrong = SPEC.replace(b=integers(4000, 64))
    with pytest.warns(GemmWarning, match="on cpu, with 2:"):
        check_result(gemmcore.run(wrong), wrong, exact=True)
    assert [gemmcore.explain(spec).kernel for spec in (wrong, SPEC)] == ["torch.matmul", "acme.gemm"]


@pytest.mark.parametrize(
    ("claim", "launches", "words"),
    [
        (Verified("cpu", "hardware"), 1, "run on hardware"),
        (Verified("cpu", "hardware", toolchain="cc 2"), 1, "run on hardware"),
        (Verified("cpu", "hardware", toolchain="cc 1"), 2, "run on hardware with another compiler, so"),
        (Verified("cpu", "simulated"), 2, "simulated, not yet run on hardware, so each config checks itself"),
        (Verified("sm_90", "hardware"), 2, "not verified here, so"),
    ],
)
def test_only_a_run_on_this_architecture_spares_the_check(add_kernels, claim, launches, words):
    seen = []
    add_kernels(unverified(lambda spec, out: seen.append(multiply(spec, out)), verified=(claim,)))
    assert f"chosen: {words}" in str(gemmcore.explain(SPEC)) and not seen
    gemmcore.run(SPEC)
    assert len(seen) == launches


def test_during_capture_the_check_waits(add_kernels, monkeypatch):
    """Against a mock of capture."""
    seen = []
    add_kernels(unverified(lambda spec, out: seen.append(len(spec.b)) or multiply(spec, out)))
    with monkeypatch.context() as patch:
        patch.setattr(_build, "is_capturing", lambda device: True)
        with pytest.warns(GemmWarning, match="Run each shape once before capturing"):
            check_result(gemmcore.run(SPEC), SPEC, exact=True)
        gemmcore.run(SPEC.replace(kernel="acme.gemm"))
    assert seen == [6]
    gemmcore.run(SPEC)
    assert seen == [6, 133, 6]


@pytest.mark.gpu
def test_a_wrong_kernel_stays_out_of_a_real_graph(add_kernels):
    add_kernels(unverified(lambda spec, out: out.zero_(), archs=("sm_80+",)))
    spec, graph = GemmSpec(SPEC.a.cuda(), SPEC.b.cuda()), torch.cuda.CUDAGraph()
    with pytest.warns(GemmWarning, match="during graph capture"), torch.cuda.graph(graph):
        result = gemmcore.run(spec.replace(a=spec.a[:1]))
    graph.replay()
    check_result(result, spec.replace(a=spec.a[:1]), exact=True)
    with pytest.warns(GemmWarning, match="switched off"):
        check_result(gemmcore.run(spec), spec, exact=True)


def test_the_outcome_outlives_the_process_until_the_code_changes(python, tmp_path):
    script = """
import acme, gemmcore, torch
gemmcore.register(acme)
x = torch.ones(1, 8, dtype=torch.bfloat16)
print(gemmcore.linear(x, x).item())
"""

    def twice(error):
        (tmp_path / "acme.py").write_text(PLUGIN.format(error=error))
        env = {"GEMMCORE_CACHE_DIR": str(tmp_path / "cache")}
        runs = [python("-B", "-c", script, path=[tmp_path], env=env) for _ in range(2)]
        return [(done.stdout.strip(), "switched off" in done.stderr) for done in runs]

    assert twice(error=100) == [("launch 8.0", True), ("8.0", True)]
    assert twice(error=0) == [("launch launch 8.0", False), ("launch 8.0", False)]


def test_kernels_are_switched_off_by_name(add_kernels, monkeypatch, cli):
    monkeypatch.setenv("GEMMCORE_DISABLE", " acme.gemm, rocm.s* ")
    add_kernels(cpu_kernel(launch=lambda spec, out: None))
    check_result(gemmcore.run(SPEC), SPEC, exact=True)
    assert gemmcore.explain(SPEC).refusals["acme.gemm"] == ("GEMMCORE_DISABLE switches it off",)
    chosen = [gemmcore.explain(Problem(m=m, n=8, k=8), "gfx942").kernel for m in (1, 2)]
    assert chosen == ["rocm.gemv", "rocm.tiled"]
    with pytest.raises(UnsupportedError, match="GEMMCORE_DISABLE"):
        gemmcore.run(SPEC.replace(kernel="acme.gemm"))
    assert re.search(r"acme.gemm .*GEMMCORE_DISABLE switches it off", cli("doctor")[1])
    assert "not tested" in cli("test", "--kernel", "acme.gemm")[1]


def test_a_misspelt_name_is_not_ignored(monkeypatch):
    monkeypatch.setenv("GEMMCORE_DISABLE", "rocm.skiny")
    with pytest.warns(GemmWarning, match=r"'rocm.skiny', which names no kernel"):
        gemmcore.run(SPEC)
