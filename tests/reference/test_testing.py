"""The makers of test inputs, the oracle and the bound."""

from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gemmcore import GemmSpec, Operand, Problem
from gemmcore._problem.problem import plain_problem
from gemmcore.testing import ConformanceError, check_result, error_bound, make_spec, oracle

operands = st.builds(
    Operand,
    layout=st.sampled_from(["packed", "row", "column", "strided"]),
    alignment=st.sampled_from([2, 4, 8, 16]),
)
sizes = st.integers(2, 20)


@given(
    st.builds(
        Problem,
        m=sizes,
        n=sizes,
        k=sizes,
        batch=st.sampled_from([(), (3,)]),
        a=operands,
        b=operands,
        out=operands,
        bias=st.none() | operands | st.just(Operand(layout="vector", alignment=4)),
    )
)
def test_a_spec_has_the_problem_that_it_was_made_from(problem):
    spec = make_spec(problem)
    assert spec.problem == problem
    assert spec.out.isnan().all()
    assert spec.a.isfinite().all()


def test_the_seed_fixes_the_values():
    first, again, other = (make_spec(plain_problem(3, 4, 5), "cpu", seed) for seed in (1, 1, 2))
    assert torch.equal(first.b, again.b)
    assert not torch.equal(first.b, other.b)


def test_the_oracle_agrees_with_rational_arithmetic():
    spec = make_spec(Problem(m=2, n=3, k=50, bias=Operand(layout="vector")))
    for (i, j), found in zip(
        torch.ones(2, 3).nonzero().tolist(), oracle(spec).flatten().tolist(), strict=True
    ):
        terms = zip(spec.a[i].tolist(), spec.b[j].tolist(), strict=True)
        exact = sum(Fraction(x) * Fraction(y) for x, y in terms) + Fraction(spec.bias[j].item())
        assert found == pytest.approx(float(exact), abs=1e-13)


@pytest.mark.parametrize("name", ["fp16", "bf16", "fp32"])
def test_the_bound_passes_one_rounding_but_not_one_missing_product(name):
    spec = make_spec(plain_problem(4, 64, 4096, (name, name, name)))
    assert 0 < check_result(oracle(spec).to(spec.a.dtype), spec) <= 1
    short = oracle(GemmSpec(spec.a[:, 1:], spec.b[:, 1:]))
    assert ((short - oracle(spec)).abs() > error_bound(spec)).float().mean() > 0.4
    with pytest.raises(ConformanceError):
        check_result(short.to(spec.a.dtype), spec)


def test_infinity_passes_only_where_the_result_overflows():
    spec = GemmSpec(torch.tensor([[300.0], [1.0]]).half(), torch.tensor([[300.0]]).half())
    check_result(torch.tensor([[torch.inf], [300]]).half(), spec)
    for wrong in ([[-torch.inf], [300]], [[torch.inf], [torch.inf]], [[torch.nan], [300]]):
        with pytest.raises(ConformanceError):
            check_result(torch.tensor(wrong).half(), spec)
