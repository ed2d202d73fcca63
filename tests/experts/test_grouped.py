"""`GemmSpec(offsets=)`, as users call it."""

import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from expert_layers import RECIPES, normal, real, relative_error
from helpers import integers

import gemmcore
from gemmcore import GemmSpec, SpecError, run
from gemmcore._weights.prepare import prepare_as
from gemmcore.testing import conformance_cases, simulate

SWIGLU = gemmcore.gated(lambda gate, up: F.silu(gate) * up)


def ends_of(*sizes, device="cpu"):
    return torch.tensor(sizes, device=device).cumsum(0, dtype=torch.int32)


def by_a_loop(a, b, bias, ends, function=lambda sums: sums):
    pairs = itertools.pairwise([0, *ends.tolist()])
    parts = [function(a[i:j].double() @ w.T + c) for (i, j), w, c in zip(pairs, real(b), bias, strict=True)]
    return F.pad(torch.cat(parts), (0, 0, 0, len(a) - int(ends[-1])))


@pytest.fixture(params=["cpu", "simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Beside a simulated GPU the torch backend goes by tiles, as it does on a real one."""
    with simulate("gfx942") if request.param == "simulated" else torch.enable_grad():
        yield torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture
def pin(device):
    return None if device.type == "cuda" else "torch.matmul"


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_weight_format(device, pin, recipe):
    a, bias = normal(40, 128, device=device), normal(5, 48, device=device)
    b, ends = RECIPES[recipe](normal(5, 48, 128, device=device)), ends_of(7, 0, 22, 1, 4, device=device)
    result = run(GemmSpec(a, b, bias, offsets=ends, kernel=pin))
    assert relative_error(result, by_a_loop(a, b, bias, ends)) < 0.004 and not result[34:].any()


def test_it_agrees_with_torchs_grouped_mm():
    a, b, ends = integers(64, 32), integers(3, 16, 32), ends_of(16, 40, 8)
    assert torch.equal(run(GemmSpec(a, b, offsets=ends)), torch._grouped_mm(a, b.mT, ends))


def test_wild_ends_count_as_the_nearest_valid_ones(device):
    a, b = integers(16, 32, device=device), integers(4, 8, 32, device=device)
    wild, valid = (torch.tensor(each, device=device).int() for each in ([-3, 9, 2, 2**31 - 1], [0, 9, 9, 16]))
    assert torch.equal(*(run(GemmSpec(a, b, offsets=each, kernel="torch.matmul")) for each in (wild, valid)))


def test_the_way_by_tiles_passes_the_suite():
    with simulate("gfx942"):
        cases = [each for each in conformance_cases("torch.matmul", "cpu") if each.name.startswith("grouped")]
        outcomes = [each.run() for each in cases]
    assert not [each for each in outcomes if each.status == "failed"]
    assert sum(each.status == "passed" for each in outcomes) > 100


def test_a_plan_follows_its_offsets():
    a, b, ends = integers(16, 32), integers(2, 8, 32), ends_of(4, 4)
    step = gemmcore.plan(GemmSpec(a, b, offsets=ends))
    ends.copy_(ends_of(9, 7))
    for each in (step, pickle.loads(pickle.dumps(step))):
        assert torch.equal(each(a), run(GemmSpec(a, b, offsets=ends_of(9, 7))))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("epilogue", [None, SWIGLU])
def test_gradients(device, pin, epilogue, compiled):
    """The rows past the last end get zeros, and their NaN reaches no other gradient."""
    torch.compiler.reset()
    like = {"dtype": torch.float32, "device": device}
    inputs = normal(30, 24, **like), normal(4, 16, 24, **like), normal(4, 16, **like)
    inputs[0][27:], ends = torch.nan, ends_of(3, 0, 23, 1, device=device)
    for each in inputs:
        each.requires_grad_()

    def call(a, b, bias):
        return run(GemmSpec(a, b, bias, offsets=ends, epilogue=epilogue, kernel=pin))

    result = (torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call)(*inputs)
    expected = by_a_loop(*inputs, ends, epilogue.applied if epilogue else lambda sums: sums)
    gradients = (torch.autograd.grad((each + 1).square().sum(), inputs) for each in (result, expected))
    assert relative_error(result.detach(), expected.detach()) < 1e-5
    assert max(map(relative_error, *gradients)) < 1e-5


def test_quantised_experts_pass_a_gradient_on():
    a, b, ends = normal(9, 64).requires_grad_(), gemmcore.quantize(normal(2, 16, 64), "mxfp4"), ends_of(4, 5)
    results = run(GemmSpec(a, b, offsets=ends)), by_a_loop(a, b, [0, 0], ends)
    assert relative_error(*(torch.autograd.grad(each.sum(), a)[0].double() for each in results)) < 0.01


def test_one_graph_serves_any_rows_and_ends():
    torch.compiler.reset()
    b, bias = prepare_as(gemmcore.quantize(integers(3, 32, 64), "mxfp4"), "shuffled"), integers(3, 32)

    def call(a, ends):
        return run(GemmSpec(a, b, bias, offsets=ends, epilogue=SWIGLU))

    fast = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for m, ends in ((9, ends_of(2, 0, 7)), (20, ends_of(5, 6, 1))):
        assert torch.equal(fast(integers(m, 64), ends), call(integers(m, 64), ends))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"offsets": torch.tensor([4, 8])}, "offsets is torch.int64; it must be torch.int32"),
        ({"offsets": [4, 8]}, "offsets is a list"),
        ({"offsets": ends_of(0, 4, 4)}, r"offsets has shape \[3\]; it must be \[E\]"),
        ({"offsets": ends_of(4, 4).to("meta")}, "offsets is on meta"),
        ({"a": integers(2, 4, 32)}, r"must be \[M, K\] and \[E, N, K\]"),
        ({"b": integers(16, 32)}, r"must be \[M, K\] and \[E, N, K\]"),
        ({"b": integers(2, 32, 16)}, "a has K = 32 .* but b has K = 16"),
        ({"b": integers(1, 16, 32).expand(1025, -1, -1), "offsets": ends_of(*[0] * 1025)}, "1 to 1024"),
        ({"bias": integers(16)}, r"bias has shape \[16\]; it must be \[E, N\] = \[2, 16\]"),
        ({"out": integers(2, 8, 16)}, r"out has shape \[2, 8, 16\]"),
        ({"split_k": 2}, "no split_k"),
    ],
)
def test_a_wrong_argument_is_named(changes, cause):
    with pytest.raises(SpecError, match=cause):
        run(GemmSpec(integers(8, 32), integers(2, 16, 32), offsets=ends_of(4, 4)).replace(**changes))


def test_out_must_not_overlap_the_offsets():
    memory = torch.zeros(8 * 16)
    spec = GemmSpec(integers(8, 32), integers(2, 16, 32), offsets=ends_of(4, 4), out=memory.view(8, 16))
    run(spec)
    with pytest.raises(SpecError, match="out overlaps offsets"):
        run(spec.replace(offsets=memory.view(torch.int32)[:2]))


@pytest.mark.parametrize("layout", ["packed", "shuffled"])
@pytest.mark.parametrize("n", [3, 32])
def test_one_expert_of_a_prepared_weight(layout, n):
    experts = gemmcore.quantize(normal(3, n, 32), "mxfp4")
    prepared, x = prepare_as(experts, layout), normal(2, 32)
    for index in (1, -1, slice(1, 3)):
        assert torch.equal(gemmcore.linear(x, prepared[index]), gemmcore.linear(x, experts[index]))
        assert all(each.data_ptr() % 16 == 0 for each in prepared[index]._matrix.tensors)
    with pytest.raises(SpecError, match="only the E"):
        prepared[0][0]
