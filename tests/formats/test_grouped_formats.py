"""int4, int8 in groups, NVFP4 and MXFP8: their bytes, beside torchao's and compressed-tensors' own."""

import io

import ml_dtypes
import numpy as np
import pytest
import torch
from test_formats import FLOATS, as_bytes, assert_same_bytes, varied

import gemmcore
from gemmcore import GemmSpec, Quantized, SpecError, dequantize, quantize

KINDS = [
    *(("int4", {"group_size": size, "zero_point": zero}) for size in (32, 128, -1) for zero in (False, True)),
    ("int4", {"scale": "group64_fp32_zero_ordered"}),
    ("int8", {"group_size": 64}),
    ("int8", {"zero_point": True}),
    ("nvfp4", {}),
    ("nvfp4", {"scale": "tensor"}),
    *(("mxfp8", {"rounding": rule}) for rule in ("even", "floor", "rceil")),
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("rounding", ["floor", "rceil"])
def test_mxfp8_bytes_are_torchaos(rounding, dtype):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = varied(300, 512, dtype, spread=100)
    scale, data = mx.to_mx(x, torch.float8_e4m3fn, 32, mx.ScaleCalculationMode[rounding.upper()])
    assert_same_bytes(quantize(x, "mxfp8", rounding=rounding), data, scale)


def test_the_default_mxfp8_scales_are_those_of_compressed_tensors():
    theirs = pytest.importorskip("compressed_tensors.quantization.utils")
    x = varied(300, 512, torch.bfloat16, spread=100)
    expected = theirs.generate_mx_scales(x.float().unflatten(-1, (-1, 32)).abs().amax(-1), num_bits=8)
    assert torch.equal(quantize(x, "mxfp8").scale.float(), expected)


def test_nvfp4_bytes_are_torchaos():
    nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = varied(300, 512, torch.float32, spread=3)
    outer = nv.per_tensor_amax_to_scale(x.abs().amax())
    scale, data = nv.nvfp4_quantize(x, 16, outer)
    ours = quantize(x, "nvfp4", scale="tensor")
    assert ours.parts["global_scale"] == outer
    assert_same_bytes(ours, data, scale)


def test_every_nvfp4_byte_and_scale_means_what_ml_dtypes_says():
    data = torch.arange(256, dtype=torch.uint8).repeat(256, 1)
    scale = torch.arange(256, dtype=torch.uint8).unsqueeze(1).repeat(1, 32)
    values = torch.stack([data % 16, data // 16], -1).flatten(1).numpy().view(ml_dtypes.float4_e2m1fn)
    expected = values.astype(float) * scale[:, :1].numpy().view(ml_dtypes.float8_e4m3fn).astype(float) * 3
    q = Quantized(data, scale.view(torch.float8_e4m3fn), "nvfp4", global_scale=torch.tensor(3.0))
    np.testing.assert_array_equal(dequantize(q, torch.float64), expected)


@pytest.mark.parametrize("zero_point", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_integer_codes_are_those_of_compressed_tensors_for_the_same_scales(bits, zero_point):
    theirs = pytest.importorskip("compressed_tensors.quantization")
    x = varied(32, 256, torch.float32)  # which has no ties: they add the zero point before they round
    ours = quantize(x, f"int{bits}", group_size=64, zero_point=zero_point)
    arguments = theirs.QuantizationArgs(
        num_bits=bits, strategy="group", group_size=64, symmetric=not zero_point
    )
    zero = ours.parts["zero"].int() - 8 * (bits == 4) if zero_point else torch.zeros_like(ours.scale)
    assert torch.equal(theirs.fake_quantize(x, ours.scale.float(), zero, arguments), dequantize(ours))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("name", "options"), KINDS[:9], ids=str)
def test_no_value_is_more_than_half_a_step_off(name, options, dtype):
    """With a short last group, a row of zeros, rows of one sign, and fp16's smallest and largest values."""
    x = varied(40, 200, dtype)
    x[0], x[1], x[2], x[3], x[4, :2] = 0, x[1].abs() + 5, -x[2].abs(), 2.0**-24, torch.tensor([6e4, -6e4])
    q = quantize(x, name, **options)
    step = q.scale.double().repeat_interleave(gemmcore.formats.named(name).parts(q.scaling)[0].k or 200, -1)
    assert ((dequantize(q, torch.float64) - x).abs() <= 0.5001 * step[:, :200]).all()
    assert not dequantize(q)[0].any() and (q.scale > 0).all()


def test_the_defaults():
    x = torch.ones(4, 256)
    assert [quantize(x.to(each), "int4").scaling for each in FLOATS] == [
        f"group128_{t}" for t in ("bf16", "fp16", "bf16")
    ]
    assert quantize(x, "int4", group_size=256).scaling == "row_bf16"
    assert (quantize(x, "int8").scaling, quantize(x, "nvfp4").scaling) == ("row", "row")


def test_negative_scales_zero_points_and_act_order():
    data = torch.full((1, 32), 0x3A, dtype=torch.uint8)  # the codes 10, 3, 10, 3, ...
    scale, zero = torch.tensor([[-2, 0.5]]).half(), torch.tensor([[0, 15]], dtype=torch.uint8)
    order = torch.arange(64, dtype=torch.int32).roll(-1).unsqueeze(0)  # stored column j is real column j + 1
    values = dequantize(Quantized(data, scale, "int4", zero=zero, order=order))[0]
    assert values[[1, 2, 33, 0]].tolist() == [-20, -6, -2.5, -6]
    assert dequantize(Quantized(data, scale, "int4"))[0, [0, 33]].tolist() == [-4, -2.5]


def test_nvfp4_does_not_overflow_on_the_way(device):
    scale = torch.full((16, 2), 448.0).to(torch.float8_e4m3fn)
    q = Quantized(
        torch.full((16, 16), 0x77, dtype=torch.uint8), scale, "nvfp4", global_scale=torch.tensor(1e-3)
    )
    result = gemmcore.linear(
        torch.ones(1, 32, dtype=torch.float16, device=device), gemmcore.prepare(q.to(device))
    )
    assert (result == torch.tensor(86.016).half()).all()


def reloaded(weight):
    torch.save(weight, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(("name", "options"), KINDS, ids=str)
def test_experts_are_quantised_prepared_and_stored_like_matrices(name, options, device):
    x = varied(3 * 48, 256, torch.bfloat16, spread=1).view(3, 48, 256).to(device)
    q = quantize(x, name, **options)
    values, prepared = dequantize(q), gemmcore.prepare(q)
    assert (values - x).norm() < 0.16 * x.norm()
    for same in (prepared, reloaded(prepared), reloaded(q)):
        assert torch.equal(dequantize(same), values) and torch.equal(dequantize(same[2]), values[2])
    if options.get("scale") != "tensor":
        assert torch.equal(dequantize(quantize(x[1], name, **options)), values[1])


@pytest.mark.parametrize(("name", "options"), KINDS[1::3], ids=str)
def test_quantising_and_multiplying_under_the_compiler(name, options):
    torch.compiler.reset()

    def call(x, weight):
        q = quantize(weight, name, **options)
        return gemmcore.linear(x, q), dequantize(q)

    inputs = varied(5, 256, torch.bfloat16), varied(48, 256, torch.bfloat16)
    assert all(
        map(torch.equal, torch.compile(call, fullgraph=True, backend="aot_eager")(*inputs), call(*inputs))
    )


@pytest.mark.parametrize(
    ("name", "a_scale"),
    [
        ("nvfp4", None),
        ("nvfp4", "tensor"),
        ("mxfp8", None),
        ("fp8", "group"),
        ("fp8", "tensor"),
        ("int8", "group"),
    ],
)
def test_quantize_a_gives_the_numbers_of_quantize(name, a_scale):
    x, weight = (
        varied(10, 256, torch.bfloat16).view(2, 5, 256),
        quantize(varied(48, 256, torch.bfloat16), name),
    )
    expected = gemmcore.linear(quantize(x, name, scale=a_scale), weight)
    assert torch.equal(gemmcore.run(GemmSpec(x, weight, quantize_a=name, a_scale=a_scale)), expected)


def test_a_static_scale_saturates_and_is_read_at_each_call(device):
    x, weight = torch.tensor([[1.0, 1000] + [0] * 14], device=device).bfloat16(), torch.eye(16, device=device)
    scale = torch.ones(1, device=device)
    weight = Quantized(weight.to(torch.float8_e4m3fn), torch.ones((), device=device), "fp8")
    step = gemmcore.plan(GemmSpec(x, weight, quantize_a="fp8", a_scale=scale))
    fast = torch.compile(step, fullgraph=True, backend="aot_eager")
    for value, expected in ((1, [1, 448]), (0.5, [1, 224])):
        scale.fill_(value)
        assert step(x)[0, :2].tolist() == fast(x)[0, :2].tolist() == expected


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: quantize(x, "int4", group_size=48), "group_size is 48; it must be 128 or 64 or 32 or -1"),
        (lambda x: quantize(x, "int4", group_size=32.0), "group_size is 32.0"),
        (lambda x: quantize(x, "int4", zero_point="yes"), "zero_point is 'yes'"),
        (lambda x: quantize(x, "nvfp4", group_size=32), "nvfp4 has no choice of group_size"),
        (lambda x: quantize(x, "int8", scale="row", group_size=32), "leaves no choice"),
        (lambda x: quantize(x[:, :33], "int4"), "K = 33.*multiple of 2"),
        (lambda x: quantize(x[:, :24], "nvfp4"), "K = 24.*multiple of 16"),
        (lambda x: Quantized(*quantize(x, "nvfp4").tensors[:2], "nvfp4"), "needs .*global_scale"),
        (lambda x: gemmcore.run(GemmSpec(x, x, quantize_a="mxfp8", a_scale="group")), "takes only row"),
        (
            lambda x: gemmcore.run(GemmSpec(x, x, quantize_a="fp8", a_scale=0.5)),
            "a_scale is 0.5.*or a tensor",
        ),
        (lambda x: gemmcore.run(GemmSpec(x, x, quantize_a="fp8", a_scale=x[0])), "one fp32 value"),
    ],
)
def test_an_error_says_what_was_expected(make, message):
    with pytest.raises(SpecError, match=message):
        make(torch.ones(4, 256))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "options"), KINDS, ids=str)
def test_a_gpu_gives_the_cpus_bytes(name, options):
    every_bf16 = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    for x in (
        every_bf16.view(-1, 32),
        every_bf16.view(torch.float16).view(-1, 256),
        varied(1300, 2080, torch.float32, spread=140),
        varied(520, 384, torch.bfloat16, spread=1).view(4, 130, 384),
    ):
        expected, found = (quantize(each, name, **options) for each in (x, x.cuda()))
        assert torch.equal(as_bytes(found.data), as_bytes(expected.data)), x.shape
        for ours, theirs in zip(found.tensors[1:], expected.tensors[1:], strict=True):
            torch.testing.assert_close(ours.cpu().double(), theirs.double(), rtol=0, atol=0, equal_nan=True)


def test_an_order_may_be_a_vector():
    weight, order = gemmcore.quantize(torch.randn(4, 256), "int4"), torch.randperm(256).int()
    ordered = gemmcore.Quantized(weight.data, weight.scale, "int4", order=order)
    assert torch.equal(gemmcore.dequantize(ordered)[:, order], gemmcore.dequantize(weight))
