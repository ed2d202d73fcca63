"""`gemmcore.moe`, as users call it."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from expert_layers import RECIPES, WIDTH, E, H, by_a_loop, layer, normal, relative_error
from helpers import cpu_kernel
from torch._dynamo.testing import CompileCounterWithBackend

import gemmcore
from gemmcore import MoeSpec, Problem, SpecError, moe
from gemmcore.plugin import by_grouped_gemms
from gemmcore.testing import check_result, error_bound, make_spec, oracle, simulate

BF16_NOISE = 0.006  # three roundings to bf16


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_weight_format(device, recipe):
    x, gate_up, down, ids, weights = layer(device=device)
    arguments = x, RECIPES[recipe](gate_up), RECIPES[recipe](down), ids, weights
    result, expected = moe(*arguments), by_a_loop(*arguments)
    assert result.dtype == x.dtype and relative_error(result, expected) < BF16_NOISE
    assert relative_error(oracle(MoeSpec(*arguments)), expected) < BF16_NOISE / 2
    assert torch.equal(result, moe(*arguments))


def test_the_clamped_gate_of_gpt_oss_with_biases(device):
    def function(gate, up):
        gate = gate.clamp(max=1.5)
        return (up.clamp(-1.5, 1.5) + 1) * gate * torch.sigmoid(1.702 * gate)

    arguments, biases = (
        layer(device=device),
        (normal(E, 2 * WIDTH, device=device), normal(E, H, device=device)),
    )
    activation = gemmcore.gated(function, interleaved=True)
    result = moe(*arguments, activation=activation, gate_up_bias=biases[0], down_bias=biases[1])
    expected = by_a_loop(*arguments, lambda sums: function(sums[0::2], sums[1::2]), biases)
    assert relative_error(result, expected) < BF16_NOISE


def test_experts_with_no_gate(device):
    x, gate_up, *rest = layer(device=device)
    arguments, function = (x, gate_up[:, :WIDTH], *rest), lambda up: F.relu(up) ** 2
    result = moe(*arguments, activation=gemmcore.elementwise(function))
    assert relative_error(result, by_a_loop(*arguments, function)) < BF16_NOISE


@pytest.mark.parametrize(
    ("name", "a_scale"),
    [
        ("fp8_e4m3", None),
        ("fp8_e4m3", "group"),
        ("fp8_e4m3", "tensor"),
        ("int8", "row"),
        ("nvfp4", None),
        ("mxfp8", None),
    ],
)
def test_quantize_a_applies_to_both_gemms(name, a_scale):
    x, gate_up, down, *_ = layer()
    gate_up, down = gemmcore.quantize(gate_up, name), gemmcore.quantize(down, name)
    options = {"quantize_a": name, "a_scale": a_scale}
    swiglu = gemmcore.gated(lambda gate, up: F.silu(gate) * up)
    hidden = gemmcore.run(gemmcore.GemmSpec(x, gate_up[4], epilogue=swiglu, **options))
    expected = gemmcore.run(gemmcore.GemmSpec(hidden, down[4], **options))
    assert torch.equal(moe(x, gate_up, down, torch.full((9, 1), 4), torch.ones(9, 1), **options), expected)


def test_a_static_scale_has_one_value_or_two(device):
    x, gate_up, down, *routing = layer(device=device)
    arguments = x, gemmcore.quantize(gate_up, "fp8"), gemmcore.quantize(down, "fp8"), *routing
    results = [
        moe(*arguments, quantize_a="fp8", a_scale=torch.tensor(values, device=device))
        for values in (0.02, [0.02, 0.02], [0.02, 1e-4])
    ]
    errors = [relative_error(each, by_a_loop(*arguments)) for each in results]
    assert torch.equal(results[0], results[1]) and errors[0] < 0.08 and errors[2] > 0.5  # which saturates


def test_ids_outside_add_nothing(device):
    x, gate_up, down, *_ = layer(3, device=device)
    ids = torch.tensor([[0, -1], [-1, -1], [E, 2**32]], device=device)
    weights = torch.tensor([[1, math.nan], [math.inf, 1], [1, 1]], device=device)
    result = moe(x, gate_up, down, ids, weights)
    assert (
        not result[1:].any()
        and relative_error(result, by_a_loop(x, gate_up, down, ids, weights)) < BF16_NOISE
    )


def test_no_tokens(device):
    x, gate_up, down, ids, weights = layer(device=device)
    assert moe(x[:0], gate_up, down, ids[:0], weights[:0]).shape == (0, H)


def test_the_limits_themselves_run():
    x, gate_up, down = normal(3, 8), normal(1024, 8, 8), normal(1024, 8, 4)
    ids, weights = torch.arange(1024 - 48, 1024).view(3, 16), normal(3, 16)
    assert (
        relative_error(moe(x, gate_up, down, ids, weights), by_a_loop(x, gate_up, down, ids, weights)) < 0.01
    )


def test_tokens_go_in_steps(monkeypatch):
    arguments = layer(23)
    whole = moe(*arguments, batch_invariant=True)
    monkeypatch.setattr("gemmcore.plugin._moe.STEP_ELEMENTS", 5 * 3 * H)
    gemmcore.load_tuning(None)  # which forgets the routes
    assert torch.equal(moe(*arguments, batch_invariant=True), whole)


@pytest.mark.parametrize("recipe", RECIPES)
def test_nothing_is_read_on_the_host(recipe):
    """A meta tensor has no values to read."""
    x, gate_up, down, *routing = layer(device="meta")
    result = moe(x, RECIPES[recipe](gate_up), RECIPES[recipe](down), *routing)
    assert result.is_meta and result.shape == x.shape


def changed(**changes):
    names = "x", "gate_up", "down", "expert_ids", "expert_weights"
    given = dict(zip(names, layer(), strict=True))
    return given | {name: each(given[name]) if name in names else each for name, each in changes.items()}


def times(count):
    return lambda tensor: tensor[:1].expand(count, *tensor.shape[1:])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"x": lambda x: x[None]}, r"x has shape \[1, 9, 128\]; it must be \[T, H\]"),
        ({"x": lambda x: x.tolist()}, "x is a list"),
        ({"x": lambda x: x.double()}, "x is torch.float64"),
        ({"x": lambda x: x.half()}, "gate_up is torch.bfloat16 but x is torch.float16"),
        ({"x": lambda x: x.to("meta")}, "gate_up is on cpu but x is on meta"),
        ({"gate_up": lambda w: w[0]}, r"gate_up has shape \[128, 128\]; it must be \[E, 2I, H\]"),
        ({"gate_up": lambda w: w[:, 1:]}, r"gate_up has shape \[6, 127, 128\]"),
        ({"down": lambda w: w.mT}, r"down has shape \[6, 64, 128\]; it must be \[E, H, I\] = \[6, 128, 64\]"),
        ({"down": lambda w: None}, "down is a NoneType"),
        ({"expert_ids": lambda ids: ids.float()}, "expert_ids is torch.float32"),
        ({"expert_ids": lambda ids: ids[:, 0]}, r"expert_ids has shape \[9\]"),
        ({"expert_weights": lambda w: w[:, :2]}, r"expert_weights has shape \[9, 2\]"),
        ({"expert_weights": lambda w: w.long()}, "expert_weights is torch.int64"),
        ({"gate_up_bias": normal(2 * WIDTH)}, r"gate_up_bias has shape \[128\]"),
        ({"down_bias": normal(E, WIDTH)}, r"down_bias has shape \[6, 64\]"),
        ({"activation": F.silu}, "activation is <function silu.*gated or from elementwise"),
        ({"activation": None}, "activation is None"),
        ({"activation": gemmcore.gated(lambda g, u, y: g * u * y)}, "activation is bound to 0 tensors"),
        ({"activation": gemmcore.gated(lambda g, u, y: g * u * y).bind(normal(1))}, "bound to no tensors"),
        ({"gate_up": times(1025), "down": times(1025)}, "E is 1025; moe takes 1 to 1024"),
        ({"gate_up": times(0), "down": times(0)}, "E is 0"),
        (
            dict.fromkeys(["expert_ids", "expert_weights"], lambda t: t[:, :1].expand(9, 17)),
            "17 experts.*1 to 16",
        ),
        (dict.fromkeys(["x", "expert_ids", "expert_weights"], times(2**30)), "at most 2147483647"),
        ({"quantize_a": "fp8", "a_scale": torch.ones(3)}, "one fp32 value, or two"),
        ({"a_scale": "group"}, "a_scale is group"),
        ({"quantize_a": "fp8", "a_scale": "tensor", "batch_invariant": True}, "depends on every row"),
        (
            {"gate_up": lambda w: w[:, :16], "down": lambda w: w[..., :8], "quantize_a": "mxfp8"},
            "with down, K is 8",
        ),
    ],
)
def test_a_wrong_argument_is_named(changes, cause):
    with pytest.raises(SpecError, match=cause):
        moe(**changed(**changes))


@pytest.mark.parametrize(
    ("recipe", "backend"), [("dense", "inductor"), ("int4", "aot_eager"), ("mxfp4", "aot_eager")]
)
def test_one_graph_serves_any_tokens(device, recipe, backend):
    torch.compiler.reset()
    gate_up, down = map(RECIPES[recipe], layer(device=device)[1:3])

    def block(x, ids, weights):
        return moe(x * 2, gate_up, down, ids, weights)

    counter = CompileCounterWithBackend(backend)
    fast = torch.compile(block, fullgraph=True, dynamic=True, backend=counter)
    for tokens in (5, 9, 33):
        x, _, _, ids, weights = layer(tokens, device=device)
        assert torch.equal(fast(x, ids, weights), block(x, ids, weights))
    assert counter.frame_count == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients(device, compiled):
    torch.compiler.reset()
    arguments = layer(dtype=torch.float32, device=device)
    arguments[3][0, 1] = -1
    biases = [normal(E, n, dtype=torch.float32, device=device) for n in (2 * WIDTH, H)]
    inputs = [each.requires_grad_() for each in (*arguments, *biases) if each.is_floating_point()]
    call = torch.compile(moe, fullgraph=True, backend="aot_eager") if compiled else moe
    results = (
        call(*arguments, gate_up_bias=biases[0], down_bias=biases[1]),
        by_a_loop(*arguments, biases=biases),
    )
    found, expected = (torch.autograd.grad(each.square().sum(), inputs) for each in results)
    assert max(map(relative_error, found, expected)) < 1e-5


def test_a_gradient_is_never_dropped():
    x, gate_up, *rest = layer()
    with pytest.raises(SpecError, match="quantize_a has no gradient"):
        moe(x, gate_up.requires_grad_(), *rest, quantize_a="fp8")


def test_it_is_a_problem_like_any_other():
    x, gate_up, down, ids, weights = layer()
    spec = MoeSpec(x, gate_up, RECIPES["int4"](down), ids, weights, down_bias=normal(E, H))
    problem = spec.problem
    assert Problem.model_validate_json(problem.model_dump_json()) == problem == make_spec(problem).problem
    assert pickle.loads(pickle.dumps(spec)).problem == problem
    assert [(each.m, each.n, each.k) for each in problem.stages] == [(27, 2 * WIDTH, H), (27, H, WIDTH)]
    assert "top 3 of 6 experts" in str(found := gemmcore.explain(spec)) and found.scratch_bytes
    assert ((gemmcore.run(spec) - oracle(spec)).abs() <= error_bound(spec)).all()
    with pytest.raises(SpecError, match="plan takes no MoeSpec"):
        gemmcore.plan(spec)


def test_a_plugin_takes_the_whole_layer_and_only_what_it_declares(add_kernels):
    seen = []

    def build(problem, target):
        launch = by_grouped_gemms(gemmcore.run, problem)
        return lambda spec, out: (seen.append(spec), launch(spec, out))

    support = {"kinds": ("moe",), "gated": ("halves",), "top_k": gemmcore.Dim(max=3)}
    add_kernels(cpu_kernel("acme.moe", build=build, k=gemmcore.Dim(multiple_of=64), **support), cpu_kernel())
    x, gate_up, down, ids, weights = layer()
    arguments = x, gemmcore.prepare(gate_up), gemmcore.prepare(down), ids.mT.contiguous().mT, weights
    check_result(moe(*arguments), MoeSpec(*arguments))
    assert seen[-1].b.data_ptr() == gate_up.data_ptr() and seen[-1].down.data_ptr() == down.data_ptr()
    assert seen[-1].expert_ids.is_contiguous()

    refusals = gemmcore.explain(
        MoeSpec(x, gate_up[:, :64], down[..., :32].clone(), *layer(top_k=4)[3:])
    ).refusals
    assert {"top_k is 4; needs 1 to 3", "for down, K is 32; needs 1 or more, a multiple of 64"} < set(
        refusals["acme.moe"]
    )
    assert "this is a MoE layer; takes a plain GEMM" in refusals["acme.gemm"]


@pytest.mark.parametrize("arch", [None, "gfx942"])
def test_the_stated_scratch_holds(arch):
    """With a simulated GPU the torch backend goes by tiles, as it does on a real one."""
    x, gate_up, down, *routing = layer(200)
    spec = MoeSpec(x, RECIPES["int4"](gate_up), RECIPES["mxfp8"](down), *routing, kernel="torch.matmul")
    with simulate(arch) if arch else torch.no_grad():
        stated = gemmcore.explain(spec).scratch_bytes
        with torch.profiler.profile(profile_memory=True) as profile:
            gemmcore.run(spec)
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = torch.tensor([each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())])
    assert stated / 20 < changes.cumsum(0).max() - x.nbytes <= stated


def share_of_a_rank(rank, store):
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    x, gate_up, down, ids, weights = layer(17, dtype=torch.float32)
    gate_up, down = RECIPES["mxfp4"](gate_up), RECIPES["int4"](down)
    own = slice(0, 2) if rank == 0 else slice(2, E)
    result = moe(x, gate_up[own], down[own], ids - own.start, weights)
    whole = moe(x, gate_up, down, ids, weights)
    assert relative_error(result, whole) > 0.1
    torch.distributed.all_reduce(result)
    assert relative_error(result, whole) < 1e-6
    torch.distributed.destroy_process_group()


def test_expert_parallelism_on_two_ranks(tmp_path):
    torch.multiprocessing.spawn(share_of_a_rank, (tmp_path / "store",), nprocs=2)
