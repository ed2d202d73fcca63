"""`batch_invariant` through dispatch. The conformance suite has each kernel's part."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from helpers import ARCHS, cpu_kernel, multiply

import gemmcore
from gemmcore import Access, GemmSpec, LaunchError, Problem, SpecError, Support, Target, quantize
from gemmcore._problem.problem import MAX_INVARIANT_M, plain_problem
from gemmcore.testing import check_kernel, check_result, simulate

ANYTHING = {"batch_dims": None, "a": Access.any(), "out": Access.any(), "batch_invariant": True}
SMOOTH = gemmcore.elementwise(lambda total: F.silu(total)).bind()


# On two CUs the largest tiles are worth while, and on all of them K is split.
SIMULATED = {"2 CUs": Target.preset("gfx942").replace(multiprocessors=2), "304 CUs": "gfx942"}


@pytest.mark.parametrize("where", ["cpu", *SIMULATED, pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("format", "k"), [(None, 1024), (None, 1001), ("mxfp4", 4352), ("fp8_e4m3", 1024)])
def test_neither_m_nor_any_layout_changes_a_row(where, format, k):
    torch.manual_seed(0)
    device = "cuda" if where == "cuda" else "cpu"
    x, weight = (torch.randn(rows, k).to(device, torch.bfloat16) for rows in (24, 72))
    b = quantize(weight, format) if format else weight
    spec = GemmSpec(x, b, out_dtype=torch.float32, batch_invariant=True)
    spec = spec if format or where in SIMULATED else spec.replace(epilogue=SMOOTH)
    with simulate(SIMULATED[where]) if where in SIMULATED else contextlib.nullcontext():
        step = gemmcore.plan(spec)
        whole = step(x)
        check_result(whole, spec)
        for view in (lambda t: t[5], lambda t: t[3::4], lambda t: t.view(2, 3, 4, -1).permute(2, 1, 0, 3)):
            assert torch.equal(step(view(x)), view(whole))
        assert torch.equal(step(x.T.contiguous().T), whole)
        assert torch.equal(step(torch.cat([x.flatten()[:3], x.flatten()])[3:].view_as(x)), whole)
        assert torch.equal(step(x.repeat(17, 1).flip(0)).flip(0)[:24], whole)
        out = whole.new_empty(72, 4, 3, 2).permute(3, 2, 1, 0)
        assert torch.equal(step(x.view(2, 3, 4, -1), out).reshape(24, 72), whole)


def test_the_copy_of_a_is_described_as_it_lies():
    """A batch that shares it sees rows, which are no better aligned than K makes them."""
    spec = GemmSpec(torch.ones(133, 4).bfloat16().T, torch.ones(3, 8, 133).bfloat16(), batch_invariant=True)
    assert (spec.problem.a.layout, spec.problem.a.alignment) == ("row", 2)


@pytest.mark.parametrize("arch", ARCHS)
def test_one_kernel_takes_every_m(arch):
    for formats in (("fp16",) * 3, ("bf16", "mxfp4", "bf16"), ("fp8_e4m3", "fp8_e4m3", "bf16")):
        problems = (plain_problem(m, 6144, 4096, formats) for m in (1, 16, 17, 385, 5000, MAX_INVARIANT_M))
        (name,) = {gemmcore.explain(each.replace(batch_invariant=True), arch).kernel for each in problems}
        assert name.startswith(("cuda.", "rocm.")) or arch in ("cpu", "sm_75")


def test_no_hook_and_no_failure_changes_the_kernel(add_kernels):
    def launch(spec, out):
        assert len(out) == 1
        multiply(spec, out)

    class Policy:
        @gemmcore.hookimpl
        def gemmcore_select(self):
            return "torch.matmul"

    add_kernels(cpu_kernel(launch=launch, **ANYTHING)), gemmcore.register(Policy())
    x = torch.ones(2, 8, dtype=torch.bfloat16)
    assert gemmcore.explain(GemmSpec(x[:1], x, batch_invariant=True)).kernel == "acme.gemm"
    with pytest.raises(LaunchError, match=r"acme\.gemm failed"):
        gemmcore.run(GemmSpec(x, x, batch_invariant=True))


def test_a_false_claim_is_caught(add_kernels):
    def launch(spec, out):
        order = slice(None) if out.shape[-2] > 1 else torch.arange(spec.a.shape[-1]).flip(0)
        out.copy_(spec.a[..., order].float() @ spec.b[..., order].float().mT)

    add_kernels(cpu_kernel(launch=launch, formats=(("bf16", "bf16", "fp32"),), **ANYTHING))
    with pytest.raises(AssertionError, match=r"1 of \d+ cases failed\ninvariance: rows alone"):
        check_kernel("acme.gemm", "cpu")


def test_what_cannot_be_promised_is_refused():
    x = torch.ones(1, 8)
    for changes, cause in (
        ({"split_k": 2}, "takes no split_k"),
        ({"a": x.expand(MAX_INVARIANT_M + 1, 8)}, "at most 524288 rows"),
        ({"batch_invariant": "yes"}, "batch_invariant: Input should be a valid boolean"),
    ):
        with pytest.raises(SpecError, match=cause):
            gemmcore.run(GemmSpec(x, x, batch_invariant=True).replace(**changes))
    with pytest.raises(ValueError, match="batch_invariant needs M from 1"):
        Support(archs=("cpu",), formats=(Problem(m=1, n=1, k=1).formats,), batch_invariant=True)
