"""Calls under torch.compile and torch.export, and the operators that stand for them."""

import pytest
import torch
import torch.nn.functional as F
from helpers import integers
from torch._dynamo.testing import CompileCounterWithBackend

import gemmcore
from gemmcore import GemmSpec, Quantized, SpecError, dequantize, prepare, quantize
from gemmcore._torch.operators import OPTIONS
from gemmcore._weights.flat import flattened
from gemmcore._weights.prepare import prepare_as

GATED = gemmcore.elementwise(lambda total, gate: F.relu(total) * gate + 0.5)
SUMMED = gemmcore.elementwise(lambda p, q: p + q)

WEIGHTS = {
    "dense": lambda w: w,
    "prepared": prepare,
    "fp8": lambda w: quantize(w, "fp8_e4m3"),
    "fp8 blocks": lambda w: prepare(quantize(w, "fp8_e4m3", scale="block")),
    "int8": lambda w: quantize(w, "int8", scale="tensor"),
    "mxfp4": lambda w: quantize(w, "mxfp4"),
    "fragments": lambda w: prepare_as(quantize(w, "mxfp4"), "fragments"),
    "shuffled": lambda w: prepare_as(w, "shuffled"),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


@pytest.mark.parametrize("kind", WEIGHTS)
def test_one_graph_serves_every_m(device, kind):
    weight, bias = WEIGHTS[kind](integers(40, 160, device=device)), integers(40, device=device)

    def layer(x, weight):
        return gemmcore.linear(x + 1, weight, bias) * 2

    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(layer, counter)
    for m in (7, 16, 33):
        x = integers(2, m, 160, device=device)
        assert torch.equal(fast(x, weight), layer(x, weight))
    assert counter.frame_count == 1


def test_every_spelling_and_option_through_inductor(device):
    weight = integers(32, 64, device=device)
    w8, step = (
        quantize(weight, "fp8_e4m3"),
        gemmcore.plan(GemmSpec(weight[:1], prepare(quantize(weight, "mxfp4")))),
    )

    def calls(x, gate, out):
        return [
            gemmcore.matmul(x, weight.T),
            gemmcore.matmul(x, weight[0]),
            step(x),
            gemmcore.run(GemmSpec(x, weight, out_dtype=torch.float32, split_k=2, kernel="torch.matmul")),
            gemmcore.run(
                GemmSpec(SUMMED.bind(x, x), weight, epilogue=GATED.bind(gate), batch_invariant=True)
            ),
            gemmcore.run(GemmSpec(x, w8, quantize_a="mxfp4", rounding="floor", out=out)) + 0,
            gemmcore.linear(quantize(x, "fp8_e4m3", scale="group"), Quantized(w8.data, w8.scale, w8.format)),
            gemmcore.linear(x.to(torch.int8), weight.to(torch.int8)),
            dequantize(w8),
        ]

    fast = compiled(calls, "inductor")
    for m in (5, 20):
        x, gate = integers(m, 64, device=device), integers(m, 32, device=device)
        outs = [torch.zeros_like(gate) for _ in range(2)]
        torch.testing.assert_close(fast(x, gate, outs[0]), calls(x, gate, outs[1]), rtol=0, atol=0)
        assert torch.equal(*outs)


@pytest.mark.parametrize("kind", ["dense", "prepared", "fragments", "fused"])
def test_gradients_are_the_eager_ones(device, kind):
    x, weight, bias, gate = leaves = [
        integers(*shape, device=device).requires_grad_() for shape in ((2, 3, 64), (16, 64), (16,), (3, 16))
    ]
    b = SUMMED.bind(weight, weight) if kind == "fused" else WEIGHTS[kind](weight)

    def layer(x):
        return gemmcore.run(GemmSpec(x, b, bias, epilogue=GATED.bind(gate) if kind == "fused" else None))

    found, expected = (
        torch.autograd.grad(each(x), leaves, integers(2, 3, 16, device=device), allow_unused=True)
        for each in (compiled(layer), layer)
    )
    assert found[0] is not None and (found[1] is None) == (kind == "fragments")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["dense", "int8", "fragments"])
def test_the_operators_pass_opcheck(device, kind):
    x, weight, bias = (
        integers(*shape, device=device).requires_grad_() for shape in ((2, 3, 64), (16, 64), (16,))
    )
    b, operators = flattened(WEIGHTS[kind](weight)), torch.ops.gemmcore
    options = [getattr(GemmSpec(x, weight), name) for name in OPTIONS]
    torch.library.opcheck(operators.gemm.default, (*flattened(x), *b, bias, *flattened(None), *options))
    if kind == "int8":
        torch.library.opcheck(operators.quantize.default, (x.detach(), "mxfp4", None, "even"))
        torch.library.opcheck(operators.dequantize.default, (*b, torch.float32))


def test_eager_calls_use_no_operator():
    x, weight = integers(2, 8).requires_grad_(), integers(4, 8)
    with torch.profiler.profile() as profile:
        gemmcore.linear(x, weight), gemmcore.linear(weight, weight)
    names = {event.name for event in profile.events()}
    assert "aten::mm" in names and not any(name.startswith("gemmcore") for name in names)


def test_export():
    model = gemmcore.nn.convert(torch.nn.Linear(64, 8))
    program = torch.export.export(model, (x := torch.randn(3, 64),))
    assert "gemmcore.gemm" in program.graph_module.code and torch.equal(program.module()(x), model(x))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"b": integers(4, 9)}, "a has K = 8"),
        ({"b": [1]}, "b is a list"),
        ({"a": integers(2, 8).double()}, "a is torch.float64"),
        ({"out": integers(3, 2, 4)}, "out has shape"),
        ({"a": integers(2, 8).requires_grad_(), "quantize_a": "int8"}, "quantize_a has no gradient"),
    ],
)
def test_a_bad_spec_gives_the_same_error(changes, cause):
    spec = GemmSpec(integers(2, 8), integers(4, 8)).replace(**changes)
    with pytest.raises(SpecError, match=cause):
        torch.compile(lambda: gemmcore.run(spec) + 1, backend="aot_eager")()


def test_what_no_graph_can_hold_runs_as_it_is():
    x, weight, flags = integers(4, 32), integers(8, 32), torch.ones(2, dtype=torch.int32)

    def layer(x):
        return gemmcore.run(GemmSpec(x + 1, prepare(weight), ready=gemmcore.Ready(flags, 2))) * 2

    assert torch.equal(torch.compile(layer, backend="aot_eager")(x), layer(x))
