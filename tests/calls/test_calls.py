"""run, linear, matmul, plan and prepare on valid input."""

import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import integers
from hypothesis import given
from hypothesis import strategies as st

import gemmcore
from gemmcore import GemmSpec, SpecError
from gemmcore._base import caches as _caches
from gemmcore._dispatch import routes as _dispatch
from gemmcore._problem.problem import Operand, Problem, plain_problem
from gemmcore.testing import check_result, make_spec


@st.composite
def views(draw, shape, dtype, writable=False):
    """A tensor of that shape, its dimensions in any order in memory, with gaps and maybe broadcasts."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2])) for _ in shape]
    margins = [draw(st.sampled_from([0, 0, 1])) for _ in shape]
    whole = integers(*(shape[dim] * steps[dim] + margins[dim] for dim in order), dtype=dtype)
    whole = whole.permute([order.index(dim) for dim in range(len(shape))])
    view = whole[tuple(slice(margin, None, step) for margin, step in zip(margins, steps, strict=True))]
    if shape and not writable and shape[0] and draw(st.integers(0, 5)) == 0:
        view = view[:1].expand(shape)
    return view


@st.composite
def specs(draw):
    def broadcastable(shape):
        return [draw(st.sampled_from([size, size, 1])) for size in shape[draw(st.integers(0, len(shape))) :]]

    dtype = draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.int8]))
    out_dtype = draw(st.sampled_from([torch.int32 if dtype == torch.int8 else dtype, torch.float32]))
    batch = draw(st.lists(st.integers(1, 3), max_size=3))
    m, n, k = (draw(st.sampled_from([0, 1, 1, 2, 3, 5, 8])) for _ in range(3))
    a = draw(views(draw(st.sampled_from([[*broadcastable(batch), m, k]] * 4 + [[k]])), dtype))
    b = draw(views([*broadcastable(batch), n, k], dtype))
    shape = list((a.float() @ b.float().mT).shape)
    bias = draw(st.none() | views(broadcastable(shape), out_dtype))
    out = draw(st.none() | views(shape, out_dtype, writable=True))
    return GemmSpec(a, b, bias, out=out, out_dtype=out_dtype)


@given(specs())
def test_any_valid_spec(spec):
    result = gemmcore.run(spec)
    check_result(result, spec, exact=True)
    assert spec.out is None or result is spec.out
    assert Problem.model_validate_json(spec.problem.model_dump_json()) == spec.problem


def test_linear(device):
    x, weight, bias = (integers(*shape, device=device) for shape in ((2, 3, 16), (24, 16), (24,)))
    expected = F.linear(x.double(), weight.double(), bias.double()).bfloat16()
    assert torch.equal(gemmcore.linear(x, weight, bias), expected)


@pytest.mark.parametrize(
    ("a", "b"), [((3, 8), (8, 5)), ((8,), (8, 5)), ((3, 8), (8,)), ((8,), (8,)), ((2, 1, 3, 8), (4, 8, 5))]
)
def test_matmul(device, a, b):
    a, b = integers(*a, device=device), integers(*b, device=device)
    assert torch.equal(gemmcore.matmul(a, b), (a.double() @ b.double()).bfloat16())


def test_leading_dimensions_fold_into_m():
    problem = GemmSpec(integers(2, 1, 4, 64), integers(8, 64), integers(8)).problem
    assert (problem.m, problem.batch, problem.bias.layout) == (8, (), "vector")


def test_a_plan_takes_any_m_and_an_out(device):
    weight, bias = integers(24, 64, device=device), integers(24, device=device)
    spec = GemmSpec(integers(1, 64, device=device), gemmcore.prepare(weight), bias)
    step = gemmcore.plan(spec)
    assert step.kernel == gemmcore.explain(spec).kernel
    for m in (1, 0, 16, 17, 100):
        a, out = integers(m, 64, device=device), weight.new_empty(m, 24)
        check_result(step(a), spec.replace(a=a), exact=True)
        assert step(a, out=out) is out
        check_result(out, spec.replace(a=a), exact=True)
    with pytest.raises(SpecError, match="a has K = 32"):
        step(integers(1, 32, device=device))


def test_a_plan_sees_new_values_and_survives_a_reshaped_weight():
    x, weight = integers(2, 8), integers(4, 8)
    step = gemmcore.plan(GemmSpec(x, weight))
    expected = gemmcore.linear(x, weight.neg_())
    weight.t_()
    assert torch.equal(step(x), expected)


def test_prepare_leaves_its_argument_alone(device):
    weight = integers(64, 24, device=device).T
    before, x = weight.clone(), integers(3, 64, device=device)
    prepared = pickle.loads(pickle.dumps(gemmcore.prepare(weight)))
    assert torch.equal(gemmcore.linear(x, prepared), gemmcore.linear(x, before))
    assert torch.equal(weight, before)
    assert (prepared.shape, prepared.device) == (weight.shape, device)
    assert gemmcore.prepare(prepared) is prepared


@pytest.mark.parametrize("name", ["fp16", "bf16", "fp32"])
def test_torch_settings_do_not_change_the_numbers(device, name):
    spec = make_spec(plain_problem(40, 64, 136, (name, name, name)), device).replace(out=None)
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type, dtype=torch.bfloat16):
            result = gemmcore.run(spec)
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
    check_result(result, spec)


def test_the_torch_backend_works_in_bounded_steps(monkeypatch):
    monkeypatch.setattr("gemmcore.backends.pytorch.matmul.CPU_STEP", 50)
    spec = make_spec(Problem(m=7, n=9, k=11, batch=(3,), bias=Operand()), data="integers")
    check_result(gemmcore.run(spec), spec, exact=True)


def test_meta_tensors_give_a_meta_result():
    result = gemmcore.linear(integers(2, 3, 8, device="meta"), integers(5, 8, device="meta"))
    assert (result.shape, result.is_meta) == ((2, 3, 5), True)


def test_the_cache_is_bounded_and_keeps_no_tensor(monkeypatch):
    monkeypatch.setattr(_caches, "CAPACITY", 8)
    weight = integers(4, 8)
    for m in range(1, 30):
        gemmcore.linear(integers(m, 8), weight)
    assert len(_dispatch._routes) == 8
    alive = weakref.ref(weight)
    del weight
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("split_k", [1, 3, 16, 1024])
def test_split_k_is_kept_by_a_plan_and_by_every_backend(device, split_k):
    """Random values in fp32 show the order of the sum."""
    torch.manual_seed(0)
    a, b = (torch.randn(rows, 2080).to(device, torch.bfloat16) for rows in (20, 40))
    spec = GemmSpec(a, b, split_k=split_k, out_dtype=torch.float32)
    check_result(planned := gemmcore.plan(spec)(a), spec)
    assert torch.equal(planned, gemmcore.run(spec))
    assert not torch.equal(planned, gemmcore.run(spec.replace(split_k=2)))


def test_fp16_sums_only_on_request(device):
    a = torch.full((1024, 4096), 1 / 3, dtype=torch.float16, device=device)[
        : 1024 if device.type == "cuda" else 8
    ]
    strict = GemmSpec(a, a, kernel="cuda.tiled" if device.type == "cuda" else None).replace(b=a.repeat(4, 1))
    loose = strict.replace(acc_dtype=torch.float16)
    results = [gemmcore.plan(spec)(a) for spec in (strict, loose)]
    check_result(results[0], strict), check_result(results[1], loose)
    assert torch.equal(*results) == (device.type == "cpu")  # the torch backend has no use for the permission
