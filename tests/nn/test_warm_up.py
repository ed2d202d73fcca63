"""Compiling ahead for every number of tokens."""

import pytest
import torch
from helpers import cpu_kernel, integers
from torch import nn

from gemmcore import GemmSpec, SpecError, dequantize, explain
from gemmcore._dispatch.warm_up import _token_counts
from gemmcore.jit import ahead
from gemmcore.nn import convert, warm_up
from gemmcore.plugin import token_bucket, token_buckets


def test_every_m_rounds_up_to_one_of_few_buckets():
    buckets = token_buckets(8192)
    assert buckets == sorted({token_bucket(m) for m in range(1, 8193)}) and len(buckets) == 78
    assert all(token_bucket(m) == min(each for each in buckets if each >= m) for m in range(1, 8193))
    given = 0, 16, 17, 65, 257, 1025, 2049
    assert [token_bucket(m) for m in given] == [0, 16, 24, 80, 320, 1152, 2304]
    assert (token_buckets(0), token_buckets(17)[-2:]) == ([], [16, 24])


@pytest.fixture
def compiling_kernel(add_kernels):
    """A kernel with a program for each bucket of M. The value holds those that have been compiled."""
    compiled = set()

    def config(problem, target):
        return token_bucket(problem.m)

    def launch(spec, out):
        out.copy_(spec.a.float() @ dequantize(spec.b).T)

    def build(problem, target):
        program = config(problem, target)
        if (jobs := ahead.jobs.get()) is not None:
            jobs[program] = lambda: compiled.add(program)
            return ahead.no_launch
        assert program in compiled, "it was compiled on the spot"
        return launch

    options = {"config": config, "precompiles": True, "verified": ()}
    add_kernels(cpu_kernel(build=build, options=options, formats=(("bf16", "mxfp4", "bf16"),)))
    return compiled


def test_after_warm_up_no_number_of_tokens_compiles_or_checks(compiling_kernel, monkeypatch):
    model = convert(nn.Sequential(nn.Linear(64, 32, False), nn.Linear(32, 32, False)).bfloat16(), "mxfp4")
    warm_up(model, max_tokens=100)
    assert compiling_kernel == set(token_buckets(100))
    monkeypatch.setattr("gemmcore._dispatch.building.try_out", None)
    for m in (1, 17, 63, 97, 100):
        assert explain(GemmSpec(integers(1, m, 64), model[0].weight.prepared)).kernel == "acme.gemm"
        model(integers(1, m, 64))


def test_warm_up_loads_each_program_once(add_kernels):
    loaded = []

    def build(problem, target):
        program = "few" if problem.m <= 16 else "many"
        if (jobs := ahead.jobs.get()) is not None:
            jobs[program] = lambda: None
        elif problem.k == 4096:  # and so not the small problem of the first-use check
            loaded.append(program)
        return lambda spec, out: out.copy_(spec.a.float() @ dequantize(spec.b).T)

    options = {"precompiles": True, "verified": ()}
    add_kernels(cpu_kernel(build=build, options=options, formats=(("bf16", "mxfp4", "bf16"),)))
    warm_up(convert(nn.Linear(4096, 32, False).bfloat16(), "mxfp4"), max_tokens=100)
    assert loaded == ["few", "many"]


def test_experts_are_warmed_for_every_bucket_of_their_rows():
    counts = _token_counts(300, top_k=6)
    assert {(token_bucket(m), token_bucket(6 * m)) for m in counts} == {
        (token_bucket(m), token_bucket(6 * m)) for m in range(1, 301)
    }


def test_warm_up_refuses_what_it_cannot_warm():
    with pytest.raises(SpecError, match="convert it first"):
        warm_up(nn.Linear(8, 8))
    with pytest.raises(SpecError, match="max_tokens is 0"):
        warm_up(convert(nn.Linear(8, 8)), 0)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"format": "int4"}, {"format": "fp8", "quantize_a": "fp8"}])
@torch.no_grad()
def test_no_number_of_tokens_compiles_on_a_gpu(options, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMCORE_CACHE_DIR", str(tmp_path))
    layer = convert(nn.Linear(1024, 1536, device="cuda", dtype=torch.bfloat16), **options)
    warm_up(layer, max_tokens=400)
    before = set(tmp_path.iterdir())
    for m in range(1, 401):
        layer(integers(1, m, 1024, device="cuda"))
    assert set(tmp_path.iterdir()) == before
