"""Support, Problem and explain."""

import pytest
from helpers import BF16, integers
from hypothesis import assume, given
from hypothesis import strategies as st
from pydantic import ValidationError

import gemmcore
from gemmcore import Dim, GemmSpec, Operand, Problem, Support

PROBLEM = Problem(m=4, n=64, k=64)

# As the first release writes it. Every later one must read it.
STORED_V1 = """{"version": 1, "m": 4, "n": 64, "k": 72, "batch": [3],
"a": {"format": "fp16", "layout": "row", "alignment": 8},
"b": {"format": "fp16", "layout": "column", "alignment": 16},
"out": {"format": "fp32", "layout": "packed", "alignment": 16},
"bias": {"format": "fp16", "layout": "vector", "alignment": 2}, "prepared": true}"""


def test_a_stored_problem_opens_whole():
    assert str(Problem.model_validate_json(STORED_V1)) == (
        "batch 3, M=4 N=64 K=72 (a fp16 row 8-byte aligned, b fp16 column, out fp32, "
        "bias fp16 vector 2-byte aligned, prepared)"
    )
    assert {"m", "n", "k"} == set(Problem.model_json_schema()["required"])


@given(st.integers(0, 50), st.none() | st.integers(0, 200), st.integers(1, 16))
def test_a_dim_finds_both_sides_of_its_limits(low, high, step):
    admitted = [size for size in range(low, (300 if high is None else high) + 1) if size % step == 0]
    assume(admitted)
    dim = Dim(min=low, max=high, multiple_of=step)
    assert [size for size in range(301) if dim.admits(size)] == admitted
    assert set(dim.inside()) <= set(admitted)
    assert not set(dim.outside()) & set(admitted)
    assert admitted[0] in dim.inside()
    assert high is None or (admitted[-1] in dim.inside() and admitted[-1] + 1 in dim.outside())


@pytest.mark.parametrize(
    "changes",
    [
        {"bias": Operand(layout="vector")},
        {"batch": (2,)},
        {"a": Operand(layout="row")},
        {"b": Operand(layout="column")},
        {"out": Operand(alignment=2)},
        {"out": Operand(format="fp32")},
        {"k": 0},
    ],
)
def test_by_default_no_feature_is_admitted(changes):
    support = Support(archs=("cpu",), formats=(BF16,))
    assert not support.refusals(PROBLEM, "cpu")
    assert len(support.refusals(PROBLEM.replace(**changes), "cpu")) == 1


@pytest.mark.parametrize(
    ("target", "kernel"),
    [
        ("sm_90", "cuda.hopper"),
        ("sm_80", "cuda.decode_sm80"),
        ("sm_120", "cuda.decode_sm80"),
        ("cpu", "torch.matmul"),
    ],
)
def test_explain_for_a_target(target, kernel):
    found = gemmcore.explain(GemmSpec(integers(4, 4096), integers(4096, 4096)), target)
    assert found.kernel == kernel
    assert set(found.refusals) == set(gemmcore.kernels()) - {kernel}


def test_explain_gives_every_reason():
    found = gemmcore.explain(Problem(m=17, n=8, k=133, b=Operand(layout="column")), "sm_80")
    reasons = found.refusals["cuda.decode"]
    assert [reason.split()[:2] for reason in reasons] == [
        ["the", "architecture"],
        ["M", "is"],
        ["K", "is"],
        ["b", "has"],
    ]
    assert all(reason in found.describe(all_kernels=True) for reason in reasons)


def test_impossible_declarations_are_refused():
    with pytest.raises(ValidationError, match="no size is"):
        Dim(min=3, max=7, multiple_of=8)
    with pytest.raises(ValidationError, match="no spec has the formats"):
        Support(archs=("cpu",), formats=(("bf16", "fp16", "bf16"),))
