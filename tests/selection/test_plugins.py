"""The plugin contract, and what happens when a plugin is broken."""

import sys
import warnings

import pytest
import torch
from helpers import cpu_kernel, integers, multiply

import gemmcore
from gemmcore import (
    BackendUnavailableError,
    CompileError,
    Dim,
    GemmSpec,
    GemmWarning,
    LaunchError,
    SpecError,
    Target,
    UnsupportedError,
    hookimpl,
)
from gemmcore._dispatch import routes as _dispatch
from gemmcore.testing import check_result

SPEC = GemmSpec(integers(4, 8), integers(6, 8))


def fail(*arguments):
    raise RuntimeError("it broke")


def unavailable():
    raise BackendUnavailableError("Run `pip install acme`.")


def test_the_highest_priority_that_admits_wins(add_kernels):
    calls = []

    def build(problem, target):
        calls.append("build")
        return lambda spec, out: (calls.append("launch"), multiply(spec, out))

    gemmcore.run(SPEC)
    plugin = add_kernels(cpu_kernel("acme.low", fail, 1), cpu_kernel("acme.high", build=build, m=Dim(max=4)))
    for _ in range(2):
        check_result(gemmcore.run(SPEC), SPEC, exact=True)
    assert calls == ["build", "launch", "launch"]
    assert gemmcore.explain(SPEC.replace(a=integers(5, 8))).kernel == "acme.low"
    assert gemmcore.explain(SPEC.replace(bias=integers(6))).kernel == "torch.matmul"
    gemmcore.unregister(plugin)
    gemmcore.run(SPEC)
    assert len(calls) == 3


def test_a_kernel_is_handed_plain_matrices(add_kernels):
    seen = []
    add_kernels(cpu_kernel(launch=lambda spec, out: seen.append((spec.a.shape, spec.b.shape, out.shape))))
    gemmcore.linear(integers(2, 3, 8), gemmcore.prepare(SPEC.b))
    gemmcore.linear(integers(8), SPEC.b)
    assert seen == [((6, 8), (6, 8), (6, 6)), ((1, 8), (6, 8), (1, 6))]


def test_an_empty_result_launches_nothing(add_kernels):
    add_kernels(cpu_kernel(launch=fail, m=Dim(min=0)))
    assert gemmcore.run(SPEC.replace(a=integers(0, 8), kernel="acme.gemm")).shape == (0, 6)


def test_a_pinned_kernel_that_refuses_carries_the_explanation():
    with pytest.raises(UnsupportedError, match="the architecture is cpu") as error:
        gemmcore.run(SPEC.replace(kernel="cuda.decode"))
    assert error.value.explanation.kernel is None


@pytest.mark.parametrize(
    ("broken", "error", "cause"),
    [
        ({"build": fail}, CompileError, "it broke"),
        ({"build": lambda problem, target: None}, CompileError, "not a launch function"),
        ({"launch": fail}, LaunchError, "it broke"),
        ({"launch": fail, "options": {"verified": ()}}, LaunchError, "it broke"),
        ({"options": {"config": fail, "verified": ()}}, CompileError, "it broke"),
        ({"build": lambda problem, target: unavailable()}, BackendUnavailableError, "pip install acme"),
        ({"options": {"check_available": unavailable}}, BackendUnavailableError, "pip install acme"),
    ],
)
def test_a_broken_kernel_warns_once_unless_pinned(add_kernels, broken, error, cause):
    add_kernels(cpu_kernel(**broken))
    with pytest.warns(GemmWarning, match=cause) as caught:
        for m in (1, 2, 2):
            spec = SPEC.replace(a=integers(m, 8))
            check_result(gemmcore.run(spec), spec, exact=True)
    assert len(caught) == 1
    assert gemmcore.explain(spec).kernel == "torch.matmul"
    with pytest.raises(error, match=cause):
        gemmcore.run(spec.replace(kernel="acme.gemm"))


@pytest.mark.parametrize(
    "answer", [fail, lambda: ["a name"], lambda: 3, lambda: [cpu_kernel("torch.matmul", fail)]]
)
def test_a_broken_hook_costs_only_its_own_kernels(add_kernels, answer):
    class Broken:
        @hookimpl
        def gemmcore_kernels(self):
            return answer()

    gemmcore.register(Broken())
    add_kernels(cpu_kernel())
    with pytest.warns(GemmWarning, match="Broken.*Update or uninstall") as caught:
        assert gemmcore.explain(SPEC).kernel == "acme.gemm"
        check_result(gemmcore.run(SPEC.replace(kernel="torch.matmul")), SPEC, exact=True)
    assert len(caught) == 1


def test_select_and_target_hooks(add_kernels):
    class Policy:
        @hookimpl
        def gemmcore_target(self, device):
            return Target(vendor="acme", arch="acme1")

        @hookimpl
        def gemmcore_select(self, problem, candidates):
            return candidates[-1] if problem.m == 1 else "cuda.decode" if problem.m == 2 else None

    add_kernels(cpu_kernel(archs=("acme1",)))
    gemmcore.register(Policy())
    assert gemmcore.explain(SPEC).kernel == "acme.gemm"
    assert gemmcore.explain(SPEC.replace(a=integers(1, 8))).kernel == "torch.matmul"
    with pytest.warns(GemmWarning, match="not a candidate"):
        assert gemmcore.explain(SPEC.replace(a=integers(2, 8))).kernel == "acme.gemm"


def test_register_refuses_what_is_no_plugin():
    class Misspelt:
        @hookimpl
        def gemmcore_kernel(self):
            return []

    for plugin, message in ((Misspelt(), "gemmcore_kernel"), (object(), "no function marked")):
        with pytest.raises(SpecError, match=message):
            gemmcore.register(plugin)
    check_result(gemmcore.run(SPEC), SPEC, exact=True)


def test_a_broken_entry_point_does_not_hide_the_next(tmp_path, monkeypatch, cli):
    sources = {
        "aaa_broken": "import a_missing_module",
        "zzz_working": "from helpers import cpu_kernel\nimport gemmcore\n"
        "gemmcore_kernels = gemmcore.hookimpl(lambda: [cpu_kernel()])",
    }
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
        info = tmp_path / f"{name}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[gemmcore]\n{name} = {name}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(GemmWarning, match="aaa_broken.*a_missing_module") as caught:
        assert gemmcore.explain(SPEC).kernel == "acme.gemm"
        gemmcore.run(SPEC)
    assert len(caught) == 1
    assert "No module named 'a_missing_module'" in cli("doctor")[1]


def test_without_cupy_one_warning_says_what_to_install(monkeypatch):
    class AsHopper:
        @hookimpl
        def gemmcore_target(self, device):
            return Target.preset("sm_90")

    monkeypatch.setitem(sys.modules, "cupy", None)
    gemmcore.register(AsHopper())
    with warnings.catch_warnings(record=True, action="always") as caught:
        for m in (1, 9):
            spec = SPEC.replace(a=integers(m, 8))
            check_result(gemmcore.run(spec), spec, exact=True)
    assert ["pip install cupy-cuda1" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(BackendUnavailableError, match="pip install cupy"):
        gemmcore.run(SPEC.replace(kernel="cuda.decode"))


def test_a_launch_switches_to_the_operands_device(monkeypatch, add_kernels):
    """Against a mock: it needs two GPUs otherwise."""
    current = [0]

    class Switch:
        def __init__(self, index):
            self.index = index

        def __enter__(self):
            current.append(self.index)

        def __exit__(self, *error):
            current.pop()

    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: current[-1])
    monkeypatch.setattr(torch.accelerator, "device_index", Switch)
    seen = []
    add_kernels(cpu_kernel(launch=lambda spec, out: seen.append(current[-1])))
    spec = GemmSpec(integers(1, 8), integers(8, 8))
    _dispatch.route_for(spec).device_index = 1
    seen.clear()
    gemmcore.run(spec)
    assert (seen, current) == ([1], [0])
