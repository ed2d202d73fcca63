"""Calls that once crashed, hung, or gave a wrong answer in silence."""

import dataclasses
import inspect
import math
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, cpu_kernel, integers, multiply

import gemmcore
from gemmcore import Access, Dim, GemmSpec, GemmWarning, LaunchError, Problem, SpecError, Target, elementwise
from gemmcore.plugin import LaunchRefused
from gemmcore.testing import check_result

X, WEIGHT = integers(3, 16), integers(8, 16)


def register(**hooks):
    gemmcore.register(
        type("Plugin", (), {name: staticmethod(gemmcore.hookimpl(hook)) for name, hook in hooks.items()})()
    )


def doubled_in_place(total):
    alias = total
    total *= 2
    return total + alias


def relu_in_place(total):
    return F.relu(total, inplace=True) + total


@pytest.mark.parametrize("function", [doubled_in_place, relu_in_place])
def test_an_in_place_function_gives_torchs_value_or_is_refused(function):
    try:
        found = gemmcore.run(
            GemmSpec(X, WEIGHT, epilogue=elementwise(function).bind(), out_dtype=torch.float32)
        )
    except SpecError as error:
        assert re.search("in.?place", str(error))
    else:
        assert torch.equal(found, function(X.float() @ WEIGHT.float().T))


@pytest.mark.parametrize(
    "function",
    [
        F.relu,
        torch.abs,
        lambda t: t.clamp(min=0),
        lambda t: t.clamp(-1, 0),
        lambda t: torch.maximum(t, -t),
    ],
)
def test_the_gradient_at_a_kink_is_torchs(function):
    x = torch.tensor([[-1.0], [0.0], [1.0]], requires_grad=True)
    fused = gemmcore.run(GemmSpec(x, torch.ones(1, 1), epilogue=elementwise(lambda t: function(t)).bind()))
    assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in (fused, function(x))))


def test_no_fallback_repeats_an_epilogue_that_may_have_been_written(add_kernels):
    def launch(spec, out):
        out.add_(F.linear(spec.a, spec.b))
        raise RuntimeError("too late")

    kernel = cpu_kernel(launch=launch, epilogues=True)
    add_kernels(kernel)
    c, add = torch.ones(3, 8).bfloat16(), elementwise(lambda total, c: total + c)
    spec = GemmSpec(X, WEIGHT, out=c, epilogue=add.bind(c))
    gemmcore._selection.trust.remember(kernel, spec.problem, Target.preset("cpu"), "", durable=False)
    with pytest.raises(LaunchError, match="may already have overwritten out"):
        gemmcore.run(spec)
    assert torch.equal(c, F.linear(X, WEIGHT) + 1)


@pytest.mark.parametrize("a", [X, X.view(1, 3, 16)])
@pytest.mark.parametrize("prepare", [lambda b: b, gemmcore.prepare])
@pytest.mark.parametrize("planned", [False, True])
def test_a_launch_is_handed_every_field(add_kernels, a, prepare, planned):
    seen = []
    scales = {"a_scales": ("row",), "b_scales": ("row",), "quantizes": ("bf16",), "split_k": Dim()}
    add_kernels(
        cpu_kernel(launch=lambda spec, out: seen.append(spec), formats=(("fp8", "fp8", "bf16"),), **scales)
    )
    options = {"quantize_a": "fp8_e4m3", "split_k": 2, "kernel": "acme.gemm", "out_dtype": torch.bfloat16}
    spec = GemmSpec(a, prepare(gemmcore.quantize(WEIGHT, "fp8")), **options)
    gemmcore.plan(spec)(a) if planned else gemmcore.run(spec)
    assert [{name: getattr(each, name) for name in options} for each in seen] == [options]


def test_replace_keeps_every_field():
    fields = {name: object() for name in inspect.signature(GemmSpec).parameters}
    copy = GemmSpec(**fields).replace(a=X)
    assert all(getattr(copy, name) is value for name, value in (fields | {"a": X}).items())


def test_a_kernel_written_in_torch_is_not_under_autocast(add_kernels):
    add_kernels(cpu_kernel(formats=(("fp32",) * 3,)))
    x = X.float() + 2.0**-12
    with torch.autocast("cpu"):
        found = gemmcore.linear(x, WEIGHT.float())
    assert torch.equal(found, F.linear(x, WEIGHT.float()))


@pytest.mark.parametrize("role", ["a", "b", "bias"])
def test_a_tensor_at_an_odd_address(role):
    spec = GemmSpec(X, WEIGHT, integers(8))
    tensor = getattr(spec, role)
    memory = bytearray(b"." + bytes(tensor.view(torch.uint8).flatten().tolist()))
    odd = torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)
    assert odd.data_ptr() % 2
    check_result(gemmcore.run(spec.replace(**{role: odd})), spec, exact=True)


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("freed", ["weight", "codes", "scale"])
def test_a_freed_storage_is_an_error_though_the_shape_has_run(device, freed, planned):
    dense = integers(8, 16, device=device)
    weight = dense if freed == "weight" else gemmcore.quantize(dense, "fp8")
    x = X.to(device)
    call = gemmcore.plan(GemmSpec(x, weight)) if planned else lambda x: gemmcore.linear(x, weight)
    call(x)
    (dense if freed == "weight" else weight.tensors[freed == "scale"]).untyped_storage().resize_(0)
    with pytest.raises(SpecError, match="storage"):
        call(x)


def test_a_child_forked_while_another_thread_builds_can_run(python):
    script = """
import os, signal, threading, time, torch, gemmcore
from helpers import cpu_kernel, multiply
building = threading.Event()

def build(problem, target):
    building.set()
    time.sleep(0.5)
    return multiply

class Plugin:
    @gemmcore.hookimpl
    def gemmcore_kernels(self):
        return [cpu_kernel(build=build)]

gemmcore.register(Plugin())
x = torch.ones(2, 8).bfloat16()
threading.Thread(target=gemmcore.linear, args=(x, x)).start()
building.wait()
if not (child := os.fork()):
    signal.alarm(30)
    os._exit(int(gemmcore.linear(x[:1], x).sum()))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert python("-W", "ignore", "-c", script, path=["tests"]).stdout.strip() == "16"


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_e4m3fnuz", "int8"])
@pytest.mark.parametrize(
    ("dtype", "largest"), [(torch.float16, 3.9e-5), (torch.float16, 6e-3), (torch.bfloat16, 1e-35)]
)
def test_a_tiny_row_keeps_its_digits(device, format, dtype, largest):
    x = (largest * torch.linspace(0.5, 1, 32)).to(device, dtype).unsqueeze(0)
    found = gemmcore.dequantize(gemmcore.quantize(x, format), torch.float64)
    assert ((found - x.double()).abs() <= x.double() / 16).all()


def test_a_quantizer_that_cannot_run_gives_way_to_the_same_bytes():
    def broken(x, into, rounding):
        raise gemmcore.BackendUnavailableError("this compiler does not know the GPU")

    expected = gemmcore.quantize(WEIGHT, "int8")
    register(gemmcore_quantizer=lambda target: broken)
    with pytest.warns(GemmWarning, match="does not know the GPU"):
        found = gemmcore.quantize(WEIGHT, "int8")
    assert all(map(torch.equal, found.tensors, expected.tensors))


def test_a_refused_launch_gets_the_next_kernel_for_that_call_alone(add_kernels):
    has_room, calls = iter([False, True, False]), []

    def launch(spec, out):
        if not next(has_room):
            raise LaunchRefused("no room for the cluster")
        calls.append(multiply(spec, out))

    add_kernels(cpu_kernel(launch=launch))
    assert (
        all(torch.equal(gemmcore.linear(X, WEIGHT), F.linear(X, WEIGHT)) for _ in range(2))
        and len(calls) == 1
    )
    with pytest.raises(LaunchError, match="no room"):
        gemmcore.run(GemmSpec(X, WEIGHT, kernel="acme.gemm"))


@pytest.mark.parametrize(("time_us", "wins"), [(0.1, True), (math.inf, False)])
def test_a_plugin_competes_on_its_estimate(add_kernels, time_us, wins):
    kernel = cpu_kernel(priority=1, archs=("sm_90",), formats=(BF16,), a=Access())
    add_kernels(dataclasses.replace(kernel, estimate=lambda problem, target: time_us))
    assert gemmcore.explain(Problem(m=4, n=4096, k=4096), "h100").kernel == (
        "acme.gemm" if wins else "cuda.hopper"
    )


def test_a_plugin_adds_presets_and_replaces_none():
    own = Target(vendor="acme", arch="npu1")
    register(gemmcore_presets=lambda: {"NPU-1": own, "h100": own})
    assert (Target.preset("npu1"), Target.preset("H100").arch) == (own, "sm_90")
