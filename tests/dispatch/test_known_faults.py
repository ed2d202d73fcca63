"""Inputs that have broken other libraries, as a user would give them, on the kernel that dispatch picks.

The conformance suite puts the same kinds of input to every kernel.
"""

import contextlib
import math

import pytest
import torch
from helpers import ROOT, integers

import gemmcore
from gemmcore import GemmSpec, Quantized, SpecError, dequantize, quantize
from gemmcore.testing import check_result, conformance_cases, simulate


@pytest.fixture(params=["cpu", "gfx942", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with simulate(request.param) if request.param == "gfx942" else contextlib.nullcontext():
        yield torch.device("cuda" if request.param == "cuda" else "cpu")


def check(*operands, exact=True, **options):
    spec = GemmSpec(*operands, **options)
    check_result(result := gemmcore.run(spec), spec, exact=exact)
    return result


def passes(case, problem, device, **options):
    """That case of the suite, for the kernel that the problem gets."""
    cases = conformance_cases(gemmcore.explain(problem).kernel, device, **options)
    (outcome,) = (each.run() for each in cases if each.name == case)
    if outcome.status == "skipped":
        pytest.skip(f"{outcome.detail}, so it proves nothing here")
    assert outcome.status == "passed", outcome.detail


def test_three_windows(device):
    a, b, out = (integers(1024, 1024, device=device).roll(shift) for shift in range(3))
    before = out.clone()
    before[256:768, 256:768] = check(a[:512, :512], b[128:640, 512:], out=out[256:768, 256:768])
    assert torch.equal(out, before)


def test_one_row_that_ends_with_its_allocation(device):
    check(integers(2048, device=device).as_strided((1, 2048), (6288, 1)), integers(40, 2048, device=device))


def test_operands_6_bytes_into_a_buffer_after_an_aligned_call(device):
    operands = [integers(*shape, device=device) for shape in ((4, 256), (64, 256), (64,))]
    check(*operands)
    for moved in ({0, 1, 2}, {2}):
        shifted = (torch.cat([each.new_zeros(3), each.flatten()])[3:].view_as(each) for each in operands)
        check(
            *(new if i in moved else old for i, (old, new) in enumerate(zip(operands, shifted, strict=True)))
        )


def test_empty_sizes(device, monkeypatch):
    x, bias = integers(5, 64, device=device), integers(5, device=device)
    assert torch.equal(check(x[:, :0], x[:, :0], bias, out=x.new_full((5, 5), math.nan)), bias.expand(5, 5))
    monkeypatch.setattr("gemmcore._dispatch.building._launches", None)  # so that building a kernel would fail
    assert check(x, x.expand(0, 5, 64)).shape == (0, 5, 5)
    assert (check(x[:0], x).shape, check(x, x[:0]).shape) == ((0, 5), (5, 0))


@pytest.mark.parametrize(("m", "n", "k"), [(128, 128, 133), (4, 64, 1368), (4, 5472, 64)])
def test_awkward_sizes(device, m, n, k):
    check(integers(m, k, device=device), integers(n, k, device=device))


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.large), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_last_row_past_32_bit_offsets(device):
    a, b = integers(65537, 64, device=device), integers(32768, 64, device=device)
    check_result(gemmcore.linear(a, b)[-2:], GemmSpec(a[-2:], b), exact=True)


def test_out_overlaps_an_operand(device):
    x = integers(9, 8, device=device)
    with pytest.raises(SpecError, match="out overlaps a"):
        gemmcore.run(GemmSpec(x[:8], x[:8].clone(), out=x[1:]))


def test_int8_with_8_rows(device):
    check(*(integers(rows, 64, dtype=torch.int8, device=device) for rows in (8, 64)))


@pytest.mark.parametrize("case", ["streams: graph replay", "streams: threads"])
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_graphs_and_threads_with_split_k(device, case):
    x = integers(13, 2880, device=device)
    passes(case, GemmSpec(x, integers(128, 2880, device=device), split_k=11), device)


def test_split_k_twice_with_nan_in_the_scratch_memory(device):
    torch.manual_seed(0)
    for k in (128, 4112):
        a, b = (torch.randn(rows, k).to(device, torch.bfloat16) for rows in (17, 72))
        results = []
        for _ in range(2):
            torch.full((4 * 17 * 72,), math.nan, device=device)
            results.append(check(a, b, exact=False, split_k=4, out_dtype=torch.float32))
        assert torch.equal(*results)


@pytest.mark.parametrize("k", [1664, 1824, 2880])
def test_mxfp4_tails_and_shuffled_scales_padded_with_nan(device, k):
    weight, x = quantize(integers(48, k, device=device), "mxfp4"), integers(5, k, device=device)
    expected = check(x, weight)
    assert torch.equal(check(x, gemmcore.prepare(weight)), expected)
    if k % 64 == 0:  # as AITER's layout needs
        data, scale = gemmcore.to_aiter(weight)
        scale[gemmcore.to_aiter(Quantized(weight.data, torch.ones_like(weight.scale), "mxfp4"))[1] == 0] = (
            0xFF
        )
        assert torch.equal(gemmcore.linear(x, gemmcore.prepare_aiter(data, scale)), expected)


def test_values_at_mxfp4s_ties_on_every_path(device):
    x = torch.zeros(2, 32, device=device)
    x[0, :2] = torch.tensor([2, -0.625])
    x[1, :3] = torch.tensor([0x41000000, 0x3F000000, 0x3F000003], dtype=torch.int32).view(torch.float32)
    q, identity = quantize(x, "mxfp4"), quantize(torch.eye(32, device=device), "mxfp4")
    elements = dequantize(q) / 2.0 ** (q.scale.float() - 127)
    assert (q.scale.tolist(), elements[0, 1].item(), elements[1, 1:3].tolist()) == (
        [[126], [128]],
        -1,
        [0, 0.5],
    )
    for a in (x, x.bfloat16()):
        assert torch.equal(check(a, identity, quantize_a="mxfp4"), dequantize(quantize(a, "mxfp4"), a.dtype))


def test_fp8_with_a_row_of_zeros(device):
    x, weight, bias = (integers(*shape, device=device) for shape in ((4, 64), (32, 64), (32,)))
    x[2] = 0
    assert torch.equal(
        check(x, quantize(weight, "fp8_e4m3"), bias, quantize_a="fp8_e4m3", exact=False)[2], bias
    )


def test_block_scaled_fp8_in_8_splits(device):
    ramp = torch.arange(12800, device=device) // 128 % 7 + 1  # so that neighbouring blocks have other scales
    a, b = (integers(rows, 12800, device=device) * ramp for rows in (3, 136))
    operands = quantize(a, "fp8_e4m3", scale="group"), quantize(b, "fp8_e4m3", scale="block")
    check(*operands, exact=False, split_k=8, out_dtype=torch.float32)


def test_8_processes_compile_into_one_empty_cache_and_one_is_killed(python, tmp_path):
    python(ROOT / "tests/dispatch/cache_race.py", env={"GEMMCORE_CACHE_DIR": str(tmp_path)})
