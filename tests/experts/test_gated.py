"""`gemmcore.gated`, as users call it."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from expert_layers import RECIPES, normal, real, relative_error, swiglu
from helpers import cpu_kernel, integers

import gemmcore
from gemmcore import GemmSpec, SpecError, gated, run
from gemmcore._functions.elementwise import SWIGLU
from gemmcore.jit import Functions

SCALED = gated(lambda gate, up, scale: (gate - up) * scale, interleaved=True)


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_weight_format(device, recipe):
    x, bias = normal(2, 5, 128, device=device), normal(144, device=device)
    weight = RECIPES[recipe](normal(144, 128, scale=0.1, device=device))
    result = run(GemmSpec(x, weight, bias, epilogue=SWIGLU))
    assert relative_error(result, swiglu(x.double() @ real(weight).T + bias)) < 0.004


@pytest.mark.parametrize("rows", [(), (3,), (2, 3)])
def test_interleaved_rows_with_a_tensor(device, rows):
    x, weight, bias = (integers(*shape, device=device) for shape in ((*rows, 16), (10, 16), (10,)))
    sums, scale = x.float() @ weight.float().T + bias, integers(5, device=device)
    spec = GemmSpec(x, weight, bias, epilogue=SCALED.bind(scale), out_dtype=torch.float32)
    assert torch.equal(run(spec), (sums[..., 0::2] - sums[..., 1::2]) * scale)


def test_the_default_of_moe_is_what_tracing_gives():
    assert gated(lambda gate, up: F.silu(gate) * up).function == SWIGLU.function


def test_large_results_go_in_steps(monkeypatch):
    x, weight, scale = integers(3, 9, 16), integers(3, 10, 16), integers(9, 5)
    whole = run(spec := GemmSpec(x, weight, integers(10), epilogue=SCALED.bind(scale)))
    monkeypatch.setattr("gemmcore.backends.pytorch.matmul.CPU_STEP", 24)
    gemmcore.load_tuning(None)  # which forgets the routes
    assert torch.equal(run(spec), whole)


def test_plans_pickles_and_the_compiler():
    torch.compiler.reset()
    x, weight = normal(5, 32), normal(16, 32)
    step = gemmcore.plan(spec := GemmSpec(x, weight, epilogue=SWIGLU))
    fast = torch.compile(
        lambda x: run(GemmSpec(x, weight, epilogue=SWIGLU)), fullgraph=True, backend="aot_eager"
    )
    for each in (step, pickle.loads(pickle.dumps(step)), fast):
        assert torch.equal(each(x), run(spec))


def test_gradients():
    x, weight = inputs = [normal(n, 32, dtype=torch.float32).requires_grad_() for n in (5, 16)]
    results = run(GemmSpec(x, weight, epilogue=SWIGLU)), swiglu(x @ weight.T)
    assert max(map(relative_error, *(torch.autograd.grad(each.sum(), inputs) for each in results))) < 1e-5


def test_a_kernel_for_plain_epilogues_is_not_handed_one(add_kernels):
    add_kernels(cpu_kernel(epilogues=True))
    found = gemmcore.explain(GemmSpec(normal(5, 32), normal(16, 32), epilogue=SWIGLU))
    assert found.refusals["acme.gemm"] == ("takes no gated epilogue (halves)",)


def test_device_code_counts_sums_apart_from_tensors():
    functions = Functions.of(GemmSpec(normal(5, 32), normal(16, 32), epilogue=SCALED.bind(normal(8))).problem)
    assert (functions.gated, functions.counts()) == ("interleaved", (1, 0, 0))
    assert "kSums = 2;\n  static constexpr bool kInterleaved = 1;" in functions.source()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"b": normal(15, 32)}, "N = 15 rows; a gated epilogue needs an even number"),
        ({"bias": normal(8)}, r"bias has shape \[8\], which does not broadcast to the sums' \[5, 16\]"),
        ({"out": normal(5, 16)}, r"the result has shape \[5, 8\]"),
        (
            {"epilogue": SCALED},
            "bound to 0 tensors; its function needs 1, as its first two arguments are sums",
        ),
        ({"epilogue": SCALED.bind(normal(16))}, r"does not broadcast to the result's \[5, 8\]"),
        ({"a": SWIGLU.bind(normal(5, 32), normal(5, 32))}, "a is a gated function"),
    ],
)
def test_a_wrong_argument_is_named(changes, cause):
    with pytest.raises(SpecError, match=cause):
        run(GemmSpec(normal(5, 32), normal(16, 32), epilogue=SWIGLU).replace(**changes))


def test_a_wrong_function_is_named():
    with pytest.raises(SpecError, match="takes gate and up"):
        gated(lambda gate: gate)
    with pytest.raises(SpecError, match="interleaved is 'yes'"):
        gated(lambda gate, up: gate * up, interleaved="yes")
