"""Joining, stacking and cutting quantised weights changes no value."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gemmcore
from gemmcore import Operand, Problem, Quantized, SpecError, dequantize, join, quantize, stack
from gemmcore._weights.prepare import prepare_as
from gemmcore.formats import registered
from gemmcore.testing import check_result, make_spec

KINDS = [
    Operand(format=name, scale=scaling)
    for name, own in registered().items()
    for scaling in own.scalings
    if "fp16" not in (scaling or "")
]
UNORDERED = [each for each in KINDS if "ordered" not in (each.scale or "")]


def sample(kind, n, k, seed=0, batch=()):
    return make_spec(Problem(m=1, n=n, k=k, b=kind, batch=batch), seed=seed).b


def rebuilt(matrix):
    """Through the constructor, which checks that the parts fit."""
    return dequantize(Quantized(matrix.data, format=matrix.format, **matrix.parts))


@given(
    st.sampled_from(UNORDERED),
    st.lists(st.sampled_from([1, 40, 128, 256]), min_size=1, max_size=3),
    st.booleans(),
)
def test_joined_rows_keep_their_values(kind, sizes, batched):
    weights = [sample(kind, n, 160, seed, (2,) * batched) for seed, n in enumerate(sizes)]
    assert torch.equal(rebuilt(join(weights)), torch.cat([dequantize(each) for each in weights], -2))


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_stacked_experts_keep_their_values(kind):
    weights = [sample(kind, 130, 160, seed) for seed in range(3)]
    assert torch.equal(rebuilt(stack(weights)), torch.stack([dequantize(each) for each in weights]))


def test_gate_and_up_keep_their_own_global_scales():
    gate = quantize(torch.randn(8, 32), "nvfp4", scale="tensor")
    weights = [Quantized(*gate.tensors[:2], "nvfp4", global_scale=torch.tensor(each)) for each in (1.0, 10.0)]
    assert join(weights).parts["global_scale"].flatten().tolist() == [1] * 8 + [10] * 8


@pytest.mark.parametrize(
    ("name", "scalings", "n", "expected"),
    [
        ("fp8", ("block", "block"), 128, "block"),
        ("fp8", ("block", "block"), 64, "group"),
        ("fp8", ("tensor", "row"), 64, "row"),
        ("fp8", ("tensor", "block"), 128, "block"),
        ("int4", ("group128_bf16", "group32_bf16"), 8, "group32_bf16"),
        ("int4", ("group64_bf16_ordered",) * 2, 8, "group64_bf16_ordered"),
    ],
)
def test_the_nearest_scaling_that_holds_them_all(name, scalings, n, expected):
    weights = [quantize(torch.randn(n, 256), name, scale=each) for each in scalings]
    joined = join(map(gemmcore.prepare, weights))
    assert joined.scaling == expected and torch.equal(rebuilt(joined), torch.cat([*map(dequantize, weights)]))


ORDERED = Operand(format="int4", scale="group32_bf16_ordered")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda q: join([]), "empty"),
        (lambda q: join(q), "must be a list"),
        (lambda q: join([q, dequantize(q)]), "weight 1 is not a Quantized"),
        (lambda q: join([q, q[:, :128]]), "one format, device and shape but for N"),
        (lambda q: stack([q, q[:4]]), "one format, device and shape$"),
        (lambda q: join([q, quantize(dequantize(q), "mxfp4")]), "one format"),
        (
            lambda q: join([q, quantize(dequantize(q), "int4", zero_point=True)]),
            "has none that holds them all",
        ),
        (lambda q: join([sample(ORDERED, 8, 64, seed) for seed in (0, 1)]), "differ in their order"),
        (lambda q: sample(ORDERED, 8, 64)[:, :32], "act-order"),
        (lambda q: q[:, 16:144], "would split a group of 128"),
        (lambda q: q[:, ::2], "a step of 1"),
        (lambda q: q[:, 3], "a slice for K"),
    ],
)
def test_what_cannot_be_exact_is_refused(make, cause):
    with pytest.raises(SpecError, match=cause):
        make(quantize(torch.randn(8, 256), "int4"))


@given(st.sampled_from(UNORDERED), st.integers(0, 140), st.integers(0, 47), st.integers(1, 48), st.booleans())
def test_a_cut_is_right_or_refused(kind, row, start, length, batched):
    weight, index = (
        sample(kind, 150, 384, batch=(2,) * batched),
        (..., slice(row, None), slice(8 * start, 8 * (start + length))),
    )
    try:
        cut = weight[index]
    except SpecError:
        group = gemmcore.formats.named(kind.format).parts(kind.scale)[0].k
        assert group and (8 * start % group or 8 * length % group)
        return
    assert torch.equal(dequantize(cut), dequantize(weight)[index])
    spec = gemmcore.GemmSpec(torch.ones(2, cut.shape[-1]), cut)
    check_result(gemmcore.run(spec), spec)


def test_1856_columns_over_eight_ranks():
    """232 is no multiple of NVFP4's 16. Over two ranks, int4's groups of 64 become groups of 32."""
    weight = torch.randn(8, 1856)
    with pytest.raises(SpecError, match=r"from 232 to 464; nvfp4 needs .* multiples of 16"):
        quantize(weight, "nvfp4")[:, 232:464]
    q = quantize(weight, "int4", group_size=64)
    assert q[:, 928:].scaling == "group32_bf16" and torch.equal(
        dequantize(q[:, 928:]), dequantize(q)[:, 928:]
    )


def test_many_experts_are_repacked_one_by_one(monkeypatch):
    experts = quantize(torch.randn(3, 40, 96), "mxfp4")
    whole = prepare_as(experts, "shuffled")
    monkeypatch.setattr("gemmcore.formats._repacked.PIECE_VALUES", 100)
    assert all(map(torch.equal, prepare_as(experts, "shuffled")._matrix.tensors, whole._matrix.tensors))
