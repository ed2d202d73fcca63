"""A call on a GPU that only the torch backend takes says so, once, if that is far slower than torch."""

import warnings

import pytest
import torch
from helpers import BF16, cpu_kernel

import gemmcore
from gemmcore import GemmSpec, GemmWarning, MoeSpec, quantize

X = torch.ones(4, 128, dtype=torch.bfloat16)
W8, EXPERTS = quantize(X, "fp8"), torch.ones(2, 128, 128, dtype=torch.bfloat16)


def warned(*specs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for spec in specs:
            gemmcore.run(spec)
    return [str(each.message) for each in caught if each.category is GemmWarning]


@pytest.fixture
def with_a_gpu(add_kernels, monkeypatch):
    """The CPU counts as one, whose only kernel takes bf16 and FP8 weights."""
    monkeypatch.setattr("gemmcore._dispatch.slow_paths.is_accelerator", lambda device: True)
    formats = BF16, ("bf16", "fp8_e4m3", "bf16")
    add_kernels(cpu_kernel(launch=lambda spec, out: out.zero_(), formats=formats, b_scales=("row",)))


@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        (GemmSpec(X, W8, quantize_a="fp8"), "leave out quantize_a"),
        (GemmSpec(X.float(), W8), "give a, the bias and the result in bf16"),
        (GemmSpec(X, quantize(X.mT.contiguous().mT, "fp8")[::2]), "pass b through gemmcore.prepare"),
        (GemmSpec(X.mT.contiguous().mT, W8), "make a and out contiguous"),
        (GemmSpec(X, X, batch_invariant=True), "leave out batch_invariant"),
        (GemmSpec(X, quantize(X, "int4")), "use gemmcore.dequantize(b, a.dtype)"),
        (MoeSpec(X, EXPERTS, EXPERTS[..., :64], X[:, :1].int(), X[:, :1]), "use torch's own operations"),
    ],
)
def test_it_says_what_to_use(with_a_gpu, spec, advice):
    (message,) = warned(spec, spec)
    assert message.startswith("gemmcore has no fast kernel") and f"For speed, {advice}" in message


def test_once_for_all_sizes(with_a_gpu):
    assert len(warned(*(GemmSpec(X[:m], quantize(X[:m], "int4")) for m in (1, 2, 3)))) == 1


def test_not_for_what_is_fast_or_was_asked_for(with_a_gpu):
    pinned = GemmSpec(X, quantize(X, "int4"), kernel="torch.matmul")
    assert not warned(GemmSpec(X, W8), GemmSpec(X.float(), X.float()), pinned)


def test_not_on_a_cpu():
    assert not warned(GemmSpec(X, quantize(X, "int4")))


@pytest.mark.gpu
def test_on_a_real_gpu():
    assert len(warned(GemmSpec(X.float().cuda(), quantize(X.cuda(), "fp8_e4m3fnuz"), split_k=1000))) == 1
