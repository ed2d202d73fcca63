"""Malformed input raises SpecError, which names the operand and the value, before anything is written."""

import pytest
import torch
from helpers import integers

import gemmcore
from gemmcore import GemmSpec, SpecError

A, B = integers(4, 8), integers(6, 8)


@pytest.mark.parametrize("call", [gemmcore.run, gemmcore.plan, gemmcore.explain])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": integers(4, 7)}, r"a has K = 7 .* b has K = 8"),
        ({"b": B.T}, "matmul takes"),
        ({"a": A[0, 0]}, r"a has shape \[\]"),
        ({"b": B[0]}, r"b has shape \[8\]"),
        ({"a": integers(2, 4, 8), "b": integers(3, 6, 8)}, r"batch dimensions of a, \[2\], and of b, \[3\]"),
        ({"a": A.half()}, "b is bf16"),
        ({"a": A.double()}, "a is torch.float64"),
        ({"a": A.int(), "b": B.int()}, "a is int32"),
        ({"a": [[1.0]]}, "a is a list"),
        ({"b": None}, "b is a NoneType"),
        ({"b": B.float().numpy()}, "b is a ndarray"),
        ({"b": B.to_sparse()}, "b is torch.sparse_coo"),
        ({"b": B.to("meta")}, "b is on meta but a is on cpu"),
        ({"bias": 1.0}, "bias is a float"),
        ({"bias": integers(5)}, r"bias has shape \[5\]"),
        ({"bias": integers(2, 4, 6)}, r"bias has shape \[2, 4, 6\]"),
        ({"bias": integers(6).int()}, "bias is int32"),
        ({"out": integers(6, 4)}, r"out has shape \[6, 4\]"),
        ({"out": integers(4, 6).int()}, "the result is int32"),
        ({"out": integers(4, 6), "out_dtype": torch.float32}, "out is torch.bfloat16 but out_dtype"),
        ({"out": integers(1, 6).expand(4, 6)}, "out overlaps itself"),
        ({"out": integers(24).as_strided((4, 6), (3, 1))}, "out overlaps itself"),
        ({"out": A[:, :6]}, "out overlaps a"),
        ({"out": B[1:5, 2:]}, "out overlaps b"),
        ({"out_dtype": "bf16"}, "out_dtype is 'bf16'"),
        ({"kernel": "cuda.decdoe"}, "kernel is 'cuda.decdoe'.*cuda.decode"),
        ({"kernel": ["torch.matmul"]}, "kernel is"),
    ],
)
def test_malformed(call, changes, message):
    with pytest.raises(SpecError, match=message):
        call(GemmSpec(A, B).replace(**changes))


def test_overlap_is_looked_at_on_every_call():
    buffer, weight = integers(8, 8), integers(8, 8)
    gemmcore.run(GemmSpec(buffer[:4], weight, out=buffer[4:]))
    before = buffer.clone()
    with pytest.raises(SpecError, match="out overlaps a"):
        gemmcore.run(GemmSpec(buffer[:4], weight, out=buffer[3:7]))
    with pytest.raises(SpecError, match="out overlaps bias"):
        gemmcore.run(GemmSpec(buffer[:4], weight, buffer[7], out=buffer[4:]))
    assert torch.equal(buffer, before)


def test_interleaved_windows_do_not_overlap():
    buffer = integers(4, 14)
    expected = gemmcore.linear(buffer[:, :8], B)
    assert torch.equal(gemmcore.run(GemmSpec(buffer[:, :8], B, out=buffer[:, 8:])), expected)


def test_other_entry_points():
    with pytest.raises(SpecError, match="spec is a Tensor"):
        gemmcore.run(A)
    with pytest.raises(SpecError, match=r"a has shape \[4, 8\] and b \[6, 8\]"):
        gemmcore.matmul(A, B)
    with pytest.raises(ValueError, match=r"weight has shape \[8\]"):
        gemmcore.prepare(B[0])
    with pytest.raises(SpecError, match=r"target is 'sm90'.*sm_90"):
        gemmcore.explain(GemmSpec(A, B), "sm90")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_k": 0}, "split_k: .* greater than or equal to 1"),
        ({"split_k": 1025}, "split_k: .* 1024"),
        ({"split_k": "2"}, "split_k: .* integer"),
        ({"split_k": [2]}, "split_k: .* integer"),
        ({"acc_dtype": torch.bfloat16}, "acc_dtype is torch.bfloat16; it must be torch.float32"),
        ({"acc_dtype": "fp16"}, "acc_dtype is 'fp16'"),
        ({"acc_dtype": torch.float16}, "a is bf16 .* must be fp16 to be summed in fp16"),
    ],
)
def test_a_malformed_option_is_named(options, message):
    with pytest.raises(SpecError, match=message):
        gemmcore.run(GemmSpec(integers(2, 8), integers(4, 8), **options))
