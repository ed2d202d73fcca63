"""The ROCm kernels for FP8 and MXFP4, in the simulator. None of this runs on AMD hardware."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import EXHAUSTIVE, padded, sampled

import gemmcore
from gemmcore import GemmSpec, Quantized, dequantize, prepare, quantize, run
from gemmcore._problem.problem import plain_problem
from gemmcore._spec.prepared import unwrap
from gemmcore.backends.rocm import Program, launcher, quantizing
from gemmcore.backends.rocm.archs import CDNA
from gemmcore.bench.suites import GPU_MODE, GPU_MODE_TESTS
from gemmcore.formats.mxfp4 import ROUNDING_CARRY
from gemmcore.testing import check_result, make_spec, simulate

FP8, MXFP4 = ("fp8_e4m3", "fp8_e4m3", "bf16"), ("bf16", "mxfp4", "bf16")
# The FP8 shapes of vLLM's tests, as (M, K, N).
VLLM_FP8 = ((1, 16, 16), (4, 80, 80), (3, 512, 528), (4, 16400, 2064), (2, 24576, 2048))
EVERY_16_BITS = torch.arange(2**16, dtype=torch.int32).to(torch.int16)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def launches_of(simulation, spec):
    """Without those of the first-use check."""
    step = gemmcore.plan(spec)
    simulation.launches.clear()
    assert step.kernel.startswith("rocm.")
    return step(spec.a), list(simulation.launches)


def gpu_mode_runs():
    for arch, sizes in itertools.product(CDNA, GPU_MODE + GPU_MODE_TESTS):
        slow = arch != "gfx950" and np.prod(sizes) > 2**27
        yield pytest.param(arch, sizes, marks=[pytest.mark.large] * int(slow), id=f"{arch}-{sizes}")


@EXHAUSTIVE
@pytest.mark.parametrize(("arch", "sizes"), list(gpu_mode_runs()))
def test_the_gpu_mode_task(arch, sizes):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    m, n, k = sizes
    a, b = normal(m, k), normal(n, k)
    x, w = (
        mx.MXTensor.to_mx(each, torch.float4_e2m1fn_x2, 32, mx.ScaleCalculationMode.EVEN) for each in (a, b)
    )
    wanted = (x.dequantize(torch.float32) @ w.dequantize(torch.float32).T).bfloat16()
    with simulate(arch) as simulation:
        weight = gemmcore.prepare_aiter(*gemmcore.to_aiter(Quantized(w.qdata, w.scale, "mxfp4")))
        found, launches = launches_of(simulation, GemmSpec(a, weight, quantize_a="mxfp4"))
    torch.testing.assert_close(found, wanted, rtol=0.01, atol=0.01)
    quantises_in_the_product = arch == "gfx950" and m <= 16
    assert [each.entry for each in launches[:-1]] == ([] if quantises_in_the_product else ["quantize"])


@EXHAUSTIVE
@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_vllms_fp8_shapes(arch):
    with simulate(arch):
        for index, ((m, k, n), pad) in enumerate(zip(VLLM_FP8 * 2, [False] * 5 + [True] * 5, strict=True)):
            formats = (*FP8[:2], ("bf16", "fp16")[index % 2])
            spec = make_spec(plain_problem(m, n, k, formats, ("tensor", "row")[index // 2 % 2]), seed=index)
            if pad:
                a, b = (Quantized(padded(each.data), each.scale, each.format) for each in (spec.a, spec.b))
                spec = spec.replace(a=a, b=b)
            assert gemmcore.explain(spec).kernel == "rocm.skinny_fp8"
            check_result(run(spec), spec)


@pytest.mark.parametrize("m", [3, 16])
def test_negative_zero_is_no_nan_on_gfx942(m):
    spec = make_spec(plain_problem(m, 40, 272, FP8), data="integers")
    for operand in (spec.a, spec.b):
        operand.data.view(torch.uint8)[:, ::3] = 0x80
    before, wanted = spec.b.data.view(torch.uint8).clone(), run(spec.replace(out=None))
    with simulate("gfx942"):
        assert torch.equal(run(spec.replace(kernel="rocm.skinny_fp8")), wanted)
    assert torch.equal(spec.b.data.view(torch.uint8), before)


@pytest.mark.parametrize("arch", sampled(CDNA, "gfx950"))
@pytest.mark.parametrize("k", sampled([1664, 1824, 2880], 1824))
def test_the_scales_padding_never_reaches_a_sum(arch, k):
    weight = quantize(normal(48, k), "mxfp4")
    with simulate(arch):
        prepared = prepare(weight)
        marker = unwrap(prepare(Quantized(weight.data, torch.ones_like(weight.scale), "mxfp4")))
        assert unwrap(prepared).scale.masked_fill_(marker.scale == 0, 0xFF).max() == 0xFF
        for kernel, rule in itertools.product(("rocm.mxfp4", "rocm.mxfp4_tiled"), (None, "mxfp4")):
            spec = GemmSpec(normal(5, k), weight, quantize_a=rule, kernel=kernel)
            check_result(run(spec.replace(b=prepared)), spec)


def test_weights_from_aiter_are_used_where_they_lie():
    weight, x = quantize(normal(48, 2880), "mxfp4"), normal(3, 2880)
    data, scale = gemmcore.to_aiter(weight)
    scale[gemmcore.to_aiter(Quantized(weight.data, torch.ones_like(weight.scale), "mxfp4"))[1] == 0] = 0xFF
    with simulate("gfx950") as simulation:
        prepared = gemmcore.prepare_aiter(data.view(torch.float4_e2m1fn_x2), scale)
        found, (launch, *_) = launches_of(simulation, GemmSpec(x, prepared))
        assert torch.equal(unwrap(prepare(weight)).data.flatten(), data.flatten())
    assert {data.data_ptr(), scale.data_ptr()} <= {each.address for each in launch.traffic if each.read}
    check_result(found, GemmSpec(x, weight))
    for elsewhere in (prepared, gemmcore.prepare_aiter(data, scale)):
        assert torch.equal(dequantize(elsewhere), dequantize(weight))
        check_result(run(GemmSpec(x, elsewhere)), GemmSpec(x, weight))


@EXHAUSTIVE
@pytest.mark.parametrize("kernel", ["rocm.mxfp4", "rocm.mxfp4_tiled"])
def test_every_architecture_gives_the_same_numbers(kernel):
    spec = make_spec(plain_problem(37, 150, 416, MXFP4).replace(quantize_a="mxfp4"), data="integers")
    wanted = run(spec.replace(out=None))
    for arch in CDNA:
        with simulate(arch):
            assert torch.equal(run(spec.replace(kernel=kernel, out=None)), wanted)


@pytest.mark.parametrize("kernel", sampled(["rocm.mxfp4", "rocm.mxfp4_tiled"], "rocm.mxfp4"))
def test_gfx90a_keeps_subnormal_activations_and_sums(kernel):
    spec = make_spec(plain_problem(5, 20, 4352, (*MXFP4[:2], "fp32")), data="integers").replace(kernel=kernel)
    spec.a.mul_(2.0**-126).mul_(2.0**-4)[:, 256:] = 0
    with simulate("gfx90a"):
        check_result(run(spec), spec, exact=True)


@pytest.mark.parametrize(("m", "n"), [(705, 130), (64, 1281), (1100, 1)])
def test_the_tile_order_reaches_every_tile(m, n):
    spec = make_spec(plain_problem(m, n, 32, MXFP4), data="integers").replace(kernel="rocm.mxfp4_tiled")
    with simulate("gfx942"):
        check_result(run(spec), spec, exact=True)


@pytest.mark.parametrize("arch", sampled(CDNA, "gfx950"))
@pytest.mark.parametrize(
    ("m", "n", "k"),
    sampled([(1, 4096, 1024), (4, 640, 2880), (16, 10000, 512), (16, 128, 7168)], (16, 128, 7168)),
)
def test_each_weight_byte_is_read_once(arch, m, n, k):
    kinds = [(MXFP4, None), (MXFP4, "mxfp4"), *[(FP8, None)] * (arch != "gfx90a")]
    with simulate(arch) as simulation:
        for formats, rule in kinds:
            plain = make_spec(plain_problem(m, n, k, formats).replace(quantize_a=rule)).replace(out=None)
            held = unwrap(prepared := prepare(plain.b))
            traffic = [
                each
                for launch in launches_of(simulation, plain.replace(b=prepared))[1]
                for each in launch.traffic
            ]
            for tensor, wanted in [
                (held.data, plain.b.data),
                *[(held.scale, held.scale)] * (formats == MXFP4),  # four to a load, so their padding too
            ]:
                own = [each for each in traffic if each.address == tensor.data_ptr() and each.read]
                assert [(each.read, each.read_again) for each in own] == [(wanted.nbytes, 0)]


def quantized_in_a_launch(arch, x, name, rounding=None):
    spec, given = GemmSpec(x, quantize(x[:1], name), quantize_a=name, rounding=rounding), []
    with simulate(arch) as simulation:
        quantizing(lambda own, out: given.append(own.a), spec.problem, simulation.target)(spec, None)
    assert [each.entry for each in simulation.launches] == ["quantize"]
    return given[0]


def run_in_lanes(arch, body, *tensors, header="isa/types.h"):
    """A lane for each row, i, of the first tensor. The body sees them as Vector* x, y and so on."""
    parameters = ", ".join(f"Vector* {name}" for name in "xyzw"[: len(tensors)])
    kernel = (
        f'extern "C" __global__ void kernel({parameters}) {{ int i = blockIdx.x * 64 + threadIdx.x; {body} }}'
    )
    with simulate(arch) as simulation:
        program = Program(f"#include <gemmcore/{header}>\n{kernel}", "kernel", 64, "P" * len(tensors))
        launcher(program, simulation.target, [len(tensors[0]) // 64])(*tensors)


@pytest.mark.parametrize("arch", sampled(["gfx942", "gfx950"], "gfx950"))
@pytest.mark.parametrize("dtype", sampled([torch.bfloat16, torch.float16], torch.bfloat16))
def test_the_kernels_quantiser_gives_the_bytes_of_quantize(arch, dtype):
    """Each value as a block's largest, and under a largest from 1 to 32 times its size."""
    values = EVERY_16_BITS.view(dtype)
    leading = values[:, None] * torch.linspace(1, -0.97, 32).to(dtype)
    led = (
        torch.cat([run := values.view(-1, 16), -run[:, 1:], run[:, -1:] * 1.5**power], 1)
        for power in range(9)
    )
    x = torch.cat([leading, *led])
    for rule, carry in ROUNDING_CARRY.items():
        wanted, found = (
            quantize(x, "mxfp4", rounding=rule),
            quantized_in_a_launch(arch, x.view(-1, 2048), "mxfp4", rule),
        )
        assert torch.equal(found.scale.view(-1, 1), wanted.scale) and torch.equal(
            found.data.view(-1, 16), wanted.data
        )
        if (arch, dtype) == ("gfx950", torch.bfloat16):  # where the decode kernel quantises too
            data, scale = torch.empty_like(wanted.data), torch.empty_like(wanted.scale)
            body = """const Vector values[] = {x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]};
                u32 scale;
                y[i] = Mxfp4::encode_block(values, *(u32*)w, scale), ((u8*)z)[i] = scale;"""
            rounding = torch.tensor([carry], dtype=torch.int32)
            run_in_lanes(arch, body, x, data, scale, rounding, header="formats/microscaled.h")
            assert torch.equal(scale, wanted.scale) and torch.equal(data, wanted.data)
    assert {0, 255} <= set(wanted.scale.flatten().tolist())


@pytest.mark.parametrize("name", ["fp8_e4m3", "fp8_e4m3fnuz", "int8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_row_quantiser_gives_the_bytes_of_quantize(name, dtype):
    values = EVERY_16_BITS.view(dtype)
    # The last rows have each of the smallest values as their largest, where the scale is not rounded.
    smallest = values[:1536:5, None] * torch.linspace(1, -0.97, 1024).to(dtype)
    x = torch.cat([values.view(-1, 1024), values.roll(333).view(-1, 1024), smallest])
    wanted, found = quantize(x, name), quantized_in_a_launch("gfx942", x, name)
    torch.testing.assert_close(found.scale, wanted.scale, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found.data.view(torch.uint8), wanted.data.view(torch.uint8))


def test_a_row_whose_scale_would_be_an_fp16_subnormal_keeps_its_precision():
    x = (3.9e-5 * torch.linspace(0.5, 1, 32)).half()[None]
    spec = GemmSpec(x, quantize(2**14 * torch.eye(32), "fp8_e4m3"), quantize_a="fp8_e4m3")
    with simulate("gfx942") as simulation:
        found, launches = launches_of(simulation, spec)
    assert launches[0].entry == "quantize"
    torch.testing.assert_close(found.float(), 2**14 * x.float(), rtol=1 / 16, atol=0)


@pytest.mark.parametrize("arch", sampled(["gfx942", "gfx950"], "gfx942"))
def test_pairs_are_rounded_to_bf16_as_torch_rounds_them(arch):
    """Every upper half, over the lower halves at which the rounding changes."""
    lower = torch.tensor([0, 1, 0x7FFE, 0x7FFF, 0x8000, 0x8001, 0x8002, 0xFFFF], dtype=torch.int32)
    values = (EVERY_16_BITS.int()[:, None] << 16 | lower).view(torch.float32) * 1  # which makes NaNs quiet
    found = torch.empty(values.shape, dtype=torch.bfloat16)
    body = "for (int j = 0; j < 4; ++j) ((u32*)y)[4 * i + j] = Bf16::round(((Float2*)x)[4 * i + j]);"
    run_in_lanes(arch, body, values, found, header="formats/float16.h")
    torch.testing.assert_close(found, values.bfloat16(), rtol=0, atol=0, equal_nan=True)


def as_floats(codes, dtype):
    return np.asarray(codes, np.uint8).view(dtype).astype(np.float64)


def test_the_simulators_fp4_and_e8m0_are_ml_dtypes():
    """Row r of a has code r in one place, and column c of b a scale of its own. Then the other way round."""
    lanes = torch.arange(16 * 64)
    codes, scales, ones = (
        (lanes % 16) * (lanes % 64 < 16),
        lanes // 64 * 16 + lanes % 16,
        2 * (lanes % 64 < 16),
    )
    wanted = np.outer(
        as_floats(range(256), ml_dtypes.float8_e8m0fnu), as_floats(range(16), ml_dtypes.float4_e2m1fn)
    )
    inputs = torch.stack([codes, ones, scales, scales], 1).int()
    for operands, order in (
        ("code, one, zeros, 4, 4, 0, 127, 1, scale", (0, 2, 1)),
        ("one, code, zeros, 4, 4, 1, scale, 0, 127", (0, 1, 2)),
    ):
        sums = torch.empty(len(lanes), 4)
        body = f"""Vec<int, 8> code = {{int(x[i].x)}}, one = {{int(x[i].y)}}; int scale = x[i].z << 8;
            Vec<float, 4> zeros = {{}};
            y[i] = bit_cast<Vector>(__builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4({operands}));"""
        run_in_lanes("gfx950", body, inputs, sums)
        tiles = sums.view(16, 4, 16, 4).transpose(2, 3).reshape(16, 16, 16)
        assert torch.equal(
            tiles.permute(order).reshape(256, 16).nan_to_num(-7), torch.tensor(wanted).float().nan_to_num(-7)
        )


def test_the_simulators_conversion_to_fp4_is_ml_dtypes():
    values = EVERY_16_BITS.view(torch.bfloat16).nan_to_num(0)
    found = torch.empty(len(values), dtype=torch.int32)
    body = """Vec<__bf16, 2> pair = {((__bf16*)x)[i], __bf16(1)};
        ((u32*)y)[i] = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(0x11223344, pair, 2.5f, 2);"""
    run_in_lanes("gfx950", body, values, found)
    wanted = (values.float() / 2).clamp(-6, 6).numpy().astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    assert torch.equal(found, 0x11103344 | torch.tensor(wanted).int() << 16)


@pytest.mark.parametrize(
    ("arch", "dtype"), [("gfx942", ml_dtypes.float8_e4m3fnuz), ("gfx950", ml_dtypes.float8_e4m3fn)]
)
def test_the_simulators_fp8_is_ml_dtypes(arch, dtype):
    lanes, one = torch.arange(16 * 64), int(np.ones(1, dtype).view(np.uint8)[0])
    inputs = (
        torch.stack([lanes // 64 * 16 + lanes % 16, torch.full_like(lanes, one)], 1)
        * (lanes % 64 < 16)[:, None]
    )
    sums = torch.empty(len(lanes), 4)
    body = """long* in = (long*)x + 2 * i; Vec<float, 4> zeros = {};
        y[i] = bit_cast<Vector>(__builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(in[1], in[0], zeros, 0, 0, 0));"""
    run_in_lanes(arch, body, inputs, sums)
    np.testing.assert_array_equal(sums.view(16, 64, 4)[:, :16, 0].flatten(), as_floats(range(256), dtype))
