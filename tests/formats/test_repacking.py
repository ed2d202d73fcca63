"""Weights that `prepare` repacks."""

import copy
import pickle

import pytest
import torch
from helpers import PACKINGS, cpu_kernel
from hypothesis import given
from hypothesis import strategies as st

import gemmcore
from gemmcore import Access, GemmSpec, Quantized, dequantize, prepare, quantize, run
from gemmcore._spec.prepared import unwrap
from gemmcore._weights.prepare import prepare_as
from gemmcore.bench.suites import GPU_MODE, GPU_MODE_TESTS
from gemmcore.testing import check_result, oracle

MXFP4 = (("bf16", "mxfp4", "bf16"),)


def any_bytes(*shape):
    *rows, k = shape
    generator = torch.Generator().manual_seed(sum(shape))
    data, scale = (torch.randint(256, (*rows, k // each), generator=generator).byte() for each in (2, 32))
    return Quantized(data, scale, "mxfp4")


def same(left, right):
    return torch.equal(left.data, right.data) and torch.equal(left.scale, right.scale)


def layout_of(weight):
    return GemmSpec(torch.empty(1, weight.shape[-1], device=weight.device), weight).problem.b.layout


@given(
    st.sampled_from(PACKINGS), st.sampled_from([(), (2,)]), st.integers(1, 70), st.integers(1, 20), st.data()
)
def test_any_rows_come_back_with_their_bytes(layout, batch, n, blocks, data):
    weight, start = any_bytes(*batch, n, 32 * blocks), data.draw(st.integers(0, n - 1))
    index = (*map(slice, batch), slice(start, data.draw(st.integers(start + 1, n))))
    assert same(unwrap(prepare_as(weight, layout))[index]._plain(), weight[index])


def test_a_single_column_of_scales_may_have_any_stride():
    """As it has where a checkpoint's [1, N] scales were transposed."""
    codes = torch.randint(256, (32, 64), generator=torch.Generator().manual_seed(0)).byte()
    weight = Quantized(codes, torch.arange(1, 33).bfloat16().view(1, 32).T, "int4")
    assert torch.equal(dequantize(prepare_as(weight, "fragments")), dequantize(weight))


def test_fragments_are_where_the_docs_say():
    weight = any_bytes(32, 256)
    held = unwrap(prepare_as(weight, "fragments")).data.flatten().tolist()
    for n in range(32):
        for k in range(256):
            unit = (n // 16 * 2 + k // 128) * 1088
            word = k % 128 // 64 * 128 + n % 8 * 16 + k % 8 // 2 * 4 + k % 64 // 16
            nibble = k % 2 * 4 + k % 16 // 8 * 2 + n % 16 // 8
            code = held[unit + 4 * word + nibble // 2] >> nibble % 2 * 4 & 15
            assert code == weight.data[n, k // 2] >> k % 2 * 4 & 15
            assert held[unit + 1024 + n % 8 * 8 + k % 128 // 32 * 2 + n % 16 // 8] == weight.scale[n, k // 32]


@pytest.mark.parametrize("layout", PACKINGS)
def test_what_leaves_a_repacked_weight_is_plain(layout, tmp_path):
    weight = quantize(torch.randn(48, 192), "mxfp4")
    prepared = prepare_as(weight, layout)
    gemmcore.save_weights(tmp_path / "w.safetensors", {"w": prepared})
    assert same(gemmcore.load_weight(tmp_path / "w.safetensors", "w"), weight)
    assert same(gemmcore.from_aiter(*gemmcore.to_aiter(prepared)), weight)
    for other in (pickle.loads(pickle.dumps(prepared)), copy.deepcopy(prepared), prepared.to("cpu")):
        assert same(unwrap(other), weight)
    assert prepared.shape == weight.shape and torch.equal(dequantize(prepared), dequantize(weight))

    x = torch.ones(3, 192, requires_grad=True)
    gemmcore.linear(x, prepared).sum().backward()
    torch.testing.assert_close(x.grad[0], dequantize(weight).sum(0))


@pytest.mark.parametrize("layout", PACKINGS)
def test_weights_that_pad_to_one_size_are_not_confused(layout):
    for n, k in ((47, 96), (48, 96), (48, 128)):
        weight = quantize(torch.randn(n, k), "mxfp4")
        x = torch.randn(2, 3, k).transpose(0, 1)
        check_result(run(GemmSpec(x, prepare_as(weight, layout))), GemmSpec(x, weight))


def test_prepare_follows_the_kernel_that_would_run(add_kernels):
    weight = any_bytes(64, 256)
    assert layout_of(prepare(weight)) == "packed"
    add_kernels(cpu_kernel(formats=MXFP4, b=Access(layouts=("packed", "fragments"))))
    assert layout_of(prepare(weight)) == "fragments"
    assert layout_of(prepare(any_bytes(8192, 160))) == "packed"  # padding would add 60%
    add_kernels(cpu_kernel("acme.plain", priority=101, formats=MXFP4))
    assert layout_of(prepare(weight)) == "packed"


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", GPU_MODE + GPU_MODE_TESTS)
def test_the_gpu_mode_task_is_within_its_tolerance(sizes):
    m, n, k = sizes
    torch.manual_seed(m + n + k)
    a, weight = torch.randn(m, k).bfloat16(), quantize(torch.randn(n, k).bfloat16(), "mxfp4")
    wanted = oracle(GemmSpec(quantize(a, "mxfp4"), weight))
    for b in (weight.to("cuda"), prepare(weight.to("cuda"))):
        spec = GemmSpec(a.cuda(), b, quantize_a="mxfp4")
        assert gemmcore.explain(spec).kernel.startswith("cuda.")
        torch.testing.assert_close(run(spec).cpu().double(), wanted, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("layout", PACKINGS)
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (2880, 2880), (4100, 1056), (8192, 160), (1, 2**20)])
def test_a_prepared_weight_is_hardly_larger_than_the_plain_one(add_kernels, layout, n, k):
    add_kernels(cpu_kernel(formats=MXFP4, b=Access(layouts=("packed", layout))))
    weight = any_bytes(n, k)
    held, plain = (
        sum(each.untyped_storage().nbytes() for each in w.tensors) for w in (unwrap(prepare(weight)), weight)
    )
    assert held <= 1.05 * plain and (n != 4096 or layout_of(prepare(weight)) == layout)


@pytest.mark.gpu
def test_a_graph_outlives_a_reload_with_far_larger_values():
    layer = gemmcore.nn.Linear(512, 256, False, "cuda", torch.bfloat16, format="mxfp4")
    large = gemmcore.nn.Linear(512, 256, False, "cuda", torch.bfloat16, format="mxfp4")
    with torch.no_grad():
        large.weight.copy_(1000 * torch.randn(256, 512))
        inputs, graph = (
            [torch.randn(m, 512, device="cuda").bfloat16() for m in (1, 64)],
            torch.cuda.CUDAGraph(),
        )
        expected = [large(x) for x in inputs]
        with torch.cuda.graph(graph):
            results = [layer(x) for x in inputs]
        layer.load_state_dict(large.state_dict())
    graph.replay()
    assert all(map(torch.equal, results, expected)) and all(each.isfinite().all() for each in results)
