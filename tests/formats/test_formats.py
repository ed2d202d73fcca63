"""The quantised formats' bytes, against their published tables, torchao and ml_dtypes."""

import io
import math

import ml_dtypes
import numpy as np
import pytest
import torch

import gemmcore
from gemmcore import Quantized, SpecError, dequantize, quantize

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
KINDS = [
    *(("mxfp4", {"rounding": rule}) for rule in ("even", "floor", "rceil")),
    *(
        (name, {"scale": scale})
        for name in ("fp8_e4m3", "fp8_e4m3fnuz")
        for scale in ("tensor", "row", "block", "group")
    ),
    ("int8", {"scale": "tensor"}),
    ("int8", {"scale": "row"}),
]


def varied(rows, k, dtype, spread=6):
    generator = torch.Generator().manual_seed(rows + k)
    sizes = torch.randint(-spread, spread, (rows, 1), generator=generator).float().exp2()
    return (torch.randn(rows, k, generator=generator) * sizes).to(dtype)


def as_bytes(tensor):
    return tensor.cpu().contiguous().reshape(-1).view(torch.uint8)


def assert_same_bytes(found, data, scale):
    assert torch.equal(as_bytes(found.scale), as_bytes(scale))
    assert torch.equal(as_bytes(found.data), as_bytes(data))


def block(*values, device="cpu"):
    return torch.tensor([[*values, *[0.0] * (32 - len(values))]], device=device)


@pytest.mark.parametrize(
    ("rounding", "scales"),
    [(None, [127, 127, 127, 128]), ("floor", [127, 127, 127, 127]), ("rceil", [127, 127, 128, 128])],
)
def test_each_rule_chooses_its_scale(rounding, scales, device):
    x = torch.cat([block(largest, device=device) for largest in (4, 5, 6.5, 7, 0)])
    assert quantize(x, "mxfp4", rounding=rounding).scale.flatten().tolist() == [*scales, 0]


def test_mxfp4_elements_round_to_even_and_keep_their_sign(device):
    x = block(0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 2.500004, -6.5, -0.1, device=device)
    found = dequantize(quantize(x, "mxfp4"))[0, :10]
    assert found.tolist() == [0, 1, 1, 2, 2, 4, 4, 3, -6, 0] and found[-1].signbit()
    assert dequantize(quantize(block(2, -0.625, device=device), "mxfp4"))[0, 1] == -1 / 2
    halves = torch.tensor([0x3F000000, 0x3F000003], dtype=torch.int32).view(torch.float32).tolist()
    assert dequantize(quantize(block(8, *halves, device=device), "mxfp4"))[0, 1:3].tolist() == [0, 0.5 * 2]


def test_every_mxfp4_byte_and_scale_means_what_ml_dtypes_says():
    data = torch.arange(256, dtype=torch.uint8).repeat(256, 1)
    scale = torch.arange(256, dtype=torch.uint8).unsqueeze(1).repeat(1, 16)
    codes = torch.stack([data % 16, data // 16], -1).flatten(1).numpy()
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    expected = values * scale[:, :1].numpy().view(ml_dtypes.float8_e8m0fnu).astype(np.float64)
    np.testing.assert_array_equal(dequantize(Quantized(data, scale, "mxfp4"), torch.float64), expected)


@pytest.mark.parametrize(
    ("name", "dtype", "theirs"),
    [
        ("fp8_e4m3", torch.float8_e4m3fn, ml_dtypes.float8_e4m3fn),
        ("fp8_e4m3fnuz", torch.float8_e4m3fnuz, ml_dtypes.float8_e4m3fnuz),
    ],
)
def test_every_fp8_code_means_what_ml_dtypes_says(name, dtype, theirs):
    codes = torch.arange(256, dtype=torch.uint8).unsqueeze(0)
    found = dequantize(Quantized(codes.view(dtype), torch.tensor(3.0), name))
    np.testing.assert_array_equal(found, 3 * codes.numpy().view(theirs).astype(np.float32))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("rounding", ["even", "floor", "rceil"])
def test_mxfp4_bytes_are_torchaos(rounding, dtype):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = varied(300, 512, dtype, spread=100)
    scale, data = mx.to_mx(x, torch.float4_e2m1fn_x2, 32, mx.ScaleCalculationMode[rounding.upper()])
    assert_same_bytes(quantize(x, "mxfp4", rounding=rounding), data, scale)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("name", "options"), KINDS[3:], ids=str)
def test_fp8_and_int8_bytes_are_torchaos(name, options, dtype):
    ao = pytest.importorskip("torchao.quantization")
    sharing = {
        "tensor": ao.PerTensor(),
        "row": ao.PerRow(),
        "block": ao.PerBlock([128, 128]),
        "group": ao.PerBlock([1, 128]),
    }[options["scale"]]
    x = varied(256, 384, dtype)
    ours = quantize(x, name, **options)
    if name == "int8":
        theirs = ao.Int8Tensor.from_hp(x, sharing)
    else:
        theirs = ao.Float8Tensor.from_hp(x, ours.data.dtype, sharing)
    assert_same_bytes(ours, theirs.qdata, theirs.scale.float())


@pytest.mark.parametrize(("name", "options"), KINDS, ids=str)
def test_a_round_trip_is_close_and_survives_zeros_and_partial_blocks(name, options):
    x = torch.stack([varied(130, 160, torch.float32, spread=1)] * 2)
    x[0, 1] = 0
    q = quantize(x, name, **options)
    assert (q.shape, q.format, q.scaling) == (x.shape, name, options.get("scale"))
    back = dequantize(q)
    assert (back - x).norm() < (0.15 if name == "mxfp4" else 0.04) * x.norm() and not back[0, 1].any()
    assert torch.equal(dequantize(q[1, 3:129]), back[1, 3:129])
    torch.save(gemmcore.prepare(q), file := io.BytesIO())
    for same in (
        gemmcore.prepare(q),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        q.to("cpu"),
    ):
        assert torch.equal(dequantize(same), back)


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", ["mxfp4", "fp8_e4m3", "int8", "int4", "nvfp4", "mxfp8"])
def test_what_is_not_finite_makes_all_that_shares_its_scale_nan(name, poison, device):
    x = torch.ones(3, 32, device=device)
    x[1, 7] = poison
    assert dequantize(quantize(x, name)).isnan().sum(1).tolist() == [0, 32, 0]


def test_torchs_fp4_types_are_taken_without_a_copy():
    q = quantize(varied(4, 64, torch.float32), "mxfp4")
    typed = Quantized(q.data.view(torch.float4_e2m1fn_x2), q.scale.view(torch.float8_e8m0fnu), "mxfp4")
    assert typed.data.data_ptr() == q.data.data_ptr() and torch.equal(dequantize(typed), dequantize(q))


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Quantized(zeros(4, 32), zeros(4, 1), "mxfp4"), r"\[4, 1\].*needs \[4, 2\]"),
        (lambda: Quantized(zeros(4, 8), zeros(4, 1), "mxfp4"), "K = 16.*multiple of 32"),
        (lambda: Quantized(zeros(4, 16), torch.ones(4, 1), "mxfp4"), "float32.*needs torch.uint8"),
        (lambda: Quantized(zeros(4, 16), torch.ones(()), "fp8_e4m3"), "needs torch.float8_e4m3fn"),
        (lambda: Quantized(zeros(4, 16, dtype=torch.int8), torch.ones(1, 16), "int8"), r"\[4, 1\] \(per row"),
        (lambda: Quantized(zeros(4, 16), zeros(4, 1), "nf4"), "'nf4'.*mxfp4"),
        (lambda: Quantized(zeros(4, 16), 1.0, "mxfp4"), "scale is a float"),
        (lambda: Quantized(zeros(4, 16), zeros(4, 1).to("meta"), "mxfp4"), "meta"),
        (lambda: quantize(torch.ones(4, 48), "mxfp4"), "K = 48"),
        (lambda: quantize(torch.ones(4, 32), "mxfp4", scale="row"), "'row'.*for mxfp4"),
        (lambda: quantize(torch.ones(4, 32), "mxfp4", rounding="up"), "'up'.*rceil"),
        (lambda: quantize(torch.ones(4, 32), "int8", scale="tile"), "'tile'.*for int8"),
        (lambda: quantize(torch.ones(4, 32), "fp8_e4m3", rounding="even"), "fp8_e4m3, which has no choice"),
        (lambda: quantize(zeros(4, 32), "int8"), "uint8.*must be float16"),
        (lambda: dequantize(torch.ones(4, 32)), "must be a Quantized"),
    ],
)
def test_an_error_says_what_was_expected(make, message):
    with pytest.raises(SpecError, match=message):
        make()


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "options"), KINDS, ids=str)
def test_a_gpu_gives_the_cpus_bytes_in_one_kernel(name, options):
    every_bf16 = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    inputs = [
        every_bf16.view(-1, 32),
        every_bf16.view(torch.float16).view(-1, 256),
        every_bf16.view(32, -1).T,
        varied(3, 32 * 4001, torch.float32),
        varied(1300, 2080, torch.float32, spread=140),
        varied(1300, 2080, torch.bfloat16, spread=1),
        varied(1, 96, torch.float16)[0],
        varied(520, 192, torch.float16).view(2, 2, 130, 192)[..., 1:161],
        *([] if name == "mxfp4" else [varied(5, 133, torch.bfloat16)]),
    ]
    for x in inputs:
        expected, there = (
            quantize(x, name, **options),
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda"),
        )
        found = quantize(there.copy_(x), name, **options)
        assert torch.equal(as_bytes(found.data), as_bytes(expected.data)), x.shape
        torch.testing.assert_close(found.scale.cpu(), expected.scale, rtol=0, atol=0, equal_nan=True)
    x = inputs[5].cuda()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        quantize(x, name, **options)
        torch.cuda.synchronize()
    launched = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert [each for each in launched if not each.startswith("Memset")] == ["gemmcore_kernel"] * (
        1 + (options.get("scale") == "tensor")
    )
