"""Tracing element-wise functions, and using them as epilogues and operands."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import cpu_kernel, integers
from pydantic import ValidationError

import gemmcore
from gemmcore import GemmSpec, Problem, SpecError, elementwise, run
from gemmcore.jit.functions import Functions
from gemmcore.testing import ConformanceError, check_result

GATED = elementwise(lambda acc, gate, residual: F.silu(acc) * gate + residual)
SUMMED = elementwise(lambda p, q: p + q)
X, W = integers(3, 16), integers(8, 16)
LAYER = torch.nn.GELU("tanh")


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: 2 - x / 3 * -y + 1 / y,
        lambda x, y: torch.add(x, y, alpha=2).sub(y, alpha=0.5).mul(x).div(4),
        lambda x, y: (
            torch.max(x, y) - x.minimum(y) + x.clamp(-1, 2) + torch.clip(y, min=x) + y.clamp(0, math.inf)
        ),
        lambda x, y: F.relu(x) + y.relu() + F.gelu(x) + LAYER(y) + F.silu(y, inplace=False),
        lambda x, y: torch.sigmoid(x) * F.tanh(y) + x.exp() + F.sigmoid(y),
        lambda x, y, scale=0.25: scale * x**3 + y.square().float() + x.abs().clamp_min(1),
        lambda x, y: x,
        lambda x, y: y,
    ],
)
def test_a_traced_function_is_the_function(function):
    x, y = torch.linspace(-4, 4, 50), torch.linspace(3, -5, 50)
    torch.testing.assert_close(elementwise(function).expression.evaluate([x, y]), function(x, y))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: torch.sin(x), "cannot fuse sin"),
        (lambda x: x.softmax(-1), "cannot fuse softmax"),
        (lambda x: x.max(-1), "max of a tensor and a number"),
        (lambda x: x.max(), "this use of max"),
        (lambda x: x[0], "cannot fuse getitem"),
        (lambda x: x * x.shape[0], r"cannot fuse \.shape"),
        (lambda x: x.relu_(), "cannot fuse relu_"),
        (lambda x: F.relu(x, inplace=True), "inplace"),
        (lambda x: torch.div(x, 2, rounding_mode="floor"), "rounding_mode"),
        (lambda x: x.to(torch.float16), "cannot fuse to"),
        (lambda x: x**0.5, "pow takes"),
        (lambda x: x * math.nan, "not a finite"),
        (lambda x: x * 1e39, "not a finite"),
        (lambda x: x + "); evil(", "not a finite"),
        (lambda x: F.gelu(x, approximate="); evil("), "approximate"),
        (lambda x: getattr(x, "_step")("evil"), "cannot fuse _step"),  # noqa: B009
        (lambda x: x + X, "only by bind"),
        (lambda x: max(x, 0), "must not branch"),
        (lambda x: (x, x), "returns a tuple"),
        (lambda x: sum([x] * 300), "too long"),
        (lambda *xs: xs[0], "name each"),
        (torch.sigmoid, "pass a lambda"),
        (None, "pass a lambda"),
    ],
)
def test_anything_else_is_refused_by_name(function, cause):
    with pytest.raises(SpecError, match=cause):
        elementwise(function)


def test_a_function_is_known_by_what_it_computes():
    def other_names(evil_name, q):
        return evil_name + q

    assert len({SUMMED, elementwise(other_names), GATED}) == 2
    assert "evil" not in Functions(elementwise(other_names).expression).source()


def test_a_problem_with_functions_survives_json():
    epilogue = GATED.bind(integers(8), integers(3, 8).float())
    problem = GemmSpec(SUMMED.bind(X, X[0]), SUMMED.bind(W, W), epilogue=epilogue).problem
    assert Problem.model_validate_json(problem.model_dump_json()) == problem
    for step in (
        {"op": "evil()", "of": [0]},
        {"op": "add", "of": [0, 9]},
        {"op": "exp"},
        {"op": "constant", "value": "x"},
    ):
        fields = json.loads(problem.model_dump_json())
        fields["epilogue"]["expression"]["steps"][0] = step
        with pytest.raises(ValidationError):
            Problem.model_validate(fields)


def test_the_epilogue_sees_the_unrounded_sum_with_its_bias(device):
    x, w, bias, gate = (integers(*shape, device=device) for shape in ((2, 5, 256), (24, 256), (24,), (5, 1)))
    residual = integers(2, 5, 24, device=device).float()
    function = elementwise(lambda acc, gate, residual: (acc - 1000) * gate + residual)
    wanted = (F.linear(x.float(), w.float(), bias.float()) - 1000) * gate + residual
    assert torch.equal(run(GemmSpec(x, w, bias, epilogue=function.bind(gate, residual))), wanted.bfloat16())


def test_alpha_ab_plus_beta_c_in_place(device):
    x, w, c = (integers(*shape, device=device) for shape in ((5, 64), (24, 64), (5, 24)))
    wanted = torch.addmm(c.float(), x.float(), w.float().T, beta=-2, alpha=0.5).bfloat16()
    assert run(GemmSpec(x, w, out=c, epilogue=elementwise(lambda ab, c: 0.5 * ab - 2 * c).bind(c))) is c
    assert torch.equal(c, wanted)


def test_a_fused_operand_is_rounded_once_to_its_type(device):
    p, q, w = (torch.randn(shape, device=device).bfloat16() for shape in ((2, 5, 64), (64,), (24, 64)))
    a = elementwise(lambda p, q: p * q + p).bind(p, q)
    check_result(run(GemmSpec(a, w)), GemmSpec((p.float() * q + p).bfloat16(), w))


def test_the_oracle_notices_a_wrong_epilogue():
    spec = GemmSpec(X / 16, W, epilogue=GATED.bind(integers(8), integers(3, 8)), out_dtype=torch.float32)
    check_result(found := run(spec), spec)
    with pytest.raises(ConformanceError):
        check_result(found * 1.0002, spec)


def test_a_plan_keeps_its_epilogue_or_takes_another():
    step = gemmcore.plan(GemmSpec(X, W, epilogue=SUMMED.bind(integers(8))))
    assert torch.equal(step(X[:2]), gemmcore.linear(X[:2], W, integers(8)))
    assert torch.equal(step(X, epilogue=SUMMED.bind(integers(3, 8))), gemmcore.linear(X, W, integers(3, 8)))


def test_every_tensor_gets_its_gradient():
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((3, 16), (16,), (8, 16), (8,), (3, 8))]
    p, q, w, gate, residual = tensors
    found = run(GemmSpec(SUMMED.bind(p, q), w, epilogue=GATED.bind(gate, residual)))
    wanted = F.silu(F.linear(p + q, w)) * gate + residual
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), tensors) for each in (found, wanted)))


OUT = torch.empty(4, 8, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"epilogue": SUMMED}, r"\.bind"),
        ({"epilogue": F.silu}, r"\.bind"),
        ({"epilogue": GATED.bind(X)}, "bound to 1 tensors; its function needs 2"),
        ({"epilogue": SUMMED.bind(2.0)}, "tensor 0 of epilogue is a float"),
        ({"epilogue": SUMMED.bind(X)}, "does not broadcast"),
        ({"epilogue": SUMMED.bind(torch.ones(8, dtype=torch.int32))}, "int32"),
        ({"epilogue": SUMMED.bind(torch.ones(8, device="meta"))}, "on meta"),
        ({"epilogue": SUMMED.bind(OUT[1:]), "out": OUT[:3]}, "overlaps epilogue"),
        ({"epilogue": SUMMED.bind(OUT[0]), "out": OUT[:3]}, "overlaps epilogue"),
        ({"a": X.char(), "b": W.char(), "epilogue": SUMMED.bind(OUT[0])}, "give out_dtype"),
        ({"a": SUMMED.bind(X)}, "its function needs 2"),
        ({"a": SUMMED.bind(X, X.half())}, "one type"),
        ({"a": SUMMED.bind(X, W)}, "do not broadcast"),
        ({"a": SUMMED.bind(X[:, :8], OUT[:3]), "b": W[:, :8], "out": OUT[:3]}, "overlaps a.1"),
        ({"bias": SUMMED.bind(OUT[0], OUT[0])}, "bias is a Bound"),
    ],
)
def test_a_bad_use_names_its_cause(options, cause):
    with pytest.raises(SpecError, match=cause):
        run(GemmSpec(**{"a": X, "b": W} | options))


def test_a_kernel_is_not_handed_what_it_did_not_declare(add_kernels):
    add_kernels(cpu_kernel())
    flags = torch.ones(1, dtype=torch.int32)
    assert gemmcore.explain(spec := GemmSpec(X, W)).kernel == "acme.gemm"
    for options in ({"epilogue": SUMMED.bind(OUT[0])}, {"b": SUMMED.bind(W, W)}, {"ready": (flags, 3)}):
        assert gemmcore.explain(spec.replace(**options)).kernel == "torch.matmul"


def test_a_trusted_kernel_is_still_checked_with_a_new_function(add_kernels):
    add_kernels(cpu_kernel(epilogues=True))  # which it ignores
    spec = GemmSpec(X, W, epilogue=SUMMED.bind(integers(8)))
    with pytest.warns(gemmcore.GemmWarning, match="switched off"):
        check_result(run(spec), spec, exact=True)


@pytest.mark.gpu
def test_fused_operands_take_no_memory():
    a, b = (SUMMED.bind(*integers(2, 2048, 2048, device="cuda")) for _ in range(2))
    spec = GemmSpec(a, b, out=integers(2048, 2048, device="cuda"), epilogue=SUMMED.bind(a.tensors[0]))
    run(spec)
    torch.cuda.reset_peak_memory_stats()
    run(spec)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert gemmcore.explain(spec).kernel == "cuda.tiled"
