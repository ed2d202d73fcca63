"""The bound holds for bit-level models of the worst accumulators, and the judge rejects wrong results."""

import functools

import pytest
import torch
import torch.nn.functional as F
from helpers import cpu_kernel

import gemmcore
from gemmcore import GemmSpec, Quantized, SpecError
from gemmcore._problem.problem import plain_problem
from gemmcore.testing import ConformanceError, check_result, conformance_cases, error_bound, make_spec, oracle

FP8 = ("fp8_e4m3", "fp8_e4m3", "fp16")
ALLOWED = ("fp8_accumulation",)


def exponents(values, dtype=torch.float32):
    """Their exponent fields. Zeros take no part in the alignment."""
    found = values.abs().clamp(min=torch.finfo(dtype).smallest_normal).log2().floor()
    return found.where(values != 0, -400)


def cut(values, exponent, bits):
    unit = (exponent - bits).exp2()
    return (values / unit).trunc() * unit


def tensor_core(a, b, step, term_bits, rounded):
    """Each step aligns its products and the accumulator to the largest exponent, and truncates them."""
    total = torch.zeros(len(a), len(b), dtype=torch.float64)
    for x, y in zip(a.double().split(step, 1), b.double().split(step, 1), strict=True):
        largest = (exponents(x, a.dtype)[:, None] + exponents(y, b.dtype)).amax(-1).maximum(exponents(total))
        total = rounded(
            cut(x[:, None] * y, largest[..., None], term_bits).sum(-1) + cut(total, largest, term_bits)
        )
    return total.float()


def truncated(bits):
    return lambda total: cut(total, exponents(total), bits)


def hopper_sums(a, b):
    """wgmma on FP8 codes: 32 products a step, 13 bits after the point, and into fp32 after 128."""
    spans = zip(a.split(128, 1), b.split(128, 1), strict=True)
    return sum(tensor_core(x, y, 32, 13, truncated(13)) for x, y in spans)


def hopper_fp8(spec):
    a = gemmcore.quantize(spec.a, spec.quantize_a) if spec.quantize_a else spec.a
    return hopper_sums(a.data, spec.b.data) * a.scale * spec.b.scale.T


def ampere(spec):
    to_nearest_fp16 = spec.acc_dtype and (lambda total: total.half().double())
    return tensor_core(spec.a, spec.b, 8, 24, to_nearest_fp16 or truncated(23))


def one_by_one(spec):
    return functools.reduce(torch.add, (spec.a.float()[:, None] * spec.b.float()).unbind(-1))


def model_kernel(model, formats, **support):
    if FP8 in formats:
        support |= {"a_scales": ("row",), "b_scales": ("row",), "quantizes": ("bf16",)}
    return cpu_kernel(launch=lambda spec, out: out.copy_(model(spec)), formats=formats, **support)


def worst_inputs():
    cases = conformance_cases("acme.gemm", "cpu")
    outcomes = (case.run() for case in cases if case.name.startswith("rounding"))
    return [outcome for outcome in outcomes if outcome.status != "skipped"]


@pytest.mark.parametrize(
    ("model", "formats", "support"),
    [
        (hopper_fp8, (FP8,), {"allowances": ALLOWED}),
        (ampere, (("fp16", "fp16", "fp32"), ("bf16", "bf16", "fp32")), {"fp16_sums": True}),
        (one_by_one, (("fp32",) * 3, ("bf16", "bf16", "fp32")), {}),
    ],
)
def test_each_accumulator_keeps_its_bound_on_the_worst_inputs(add_kernels, model, formats, support):
    add_kernels(model_kernel(model, formats, **support))
    assert {(outcome.status, outcome.detail) for outcome in worst_inputs()} == {("passed", "")}


def test_only_a_kernel_that_declares_the_allowance_gets_it(add_kernels):
    add_kernels(model_kernel(hopper_fp8, (FP8,)))
    assert {outcome.status for outcome in worst_inputs()} == {"failed"}


def test_the_allowance_is_that_of_the_pinned_or_chosen_kernel(add_kernels):
    spec = make_spec(plain_problem(2, 3, 256, FP8))
    strict, loose = (error_bound(spec, allowances=each) for each in ((), ALLOWED))
    assert (loose > 2 * strict).all() and torch.equal(error_bound(spec), strict)
    add_kernels(model_kernel(hopper_fp8, (FP8,), allowances=ALLOWED))
    assert torch.equal(error_bound(spec), loose)
    assert torch.equal(error_bound(spec.replace(kernel="torch.matmul")), strict)
    wide = spec.replace(out=None, out_dtype=torch.float32)
    assert torch.equal(error_bound(wide, allowances=ALLOWED), error_bound(wide))
    with pytest.raises(SpecError, match="must list some of fp8_accumulation"):
        error_bound(spec, allowances=["fp8"])


def fp8_spec(a, b, **options):
    a, b = (Quantized(x.to(torch.float8_e4m3fn), x.new_ones(len(x), 1) / 64, "fp8_e4m3") for x in (a, b))
    return GemmSpec(a, b, out_dtype=torch.float16, **options)


def test_the_fp8_allowance_is_nearly_reached():
    """2^14, and then 127 products of 1.875, where the accumulator's last bit is 2."""
    a, b = torch.full((1, 128), 1.875), torch.ones(1, 128)
    a[0, 0] = b[0, 0] = 128
    spec = fp8_spec(a, b)
    assert 0.8 < check_result(hopper_fp8(spec).half(), spec, allowances=ALLOWED) <= 1


def structured(generator, rows, k):
    """Random mixtures of what defeats a statistical test: outliers, constants, runs and skewed signs."""

    def draw(count):
        return int(torch.randint(count, (), generator=generator))

    x, place = torch.randn(rows, k, generator=generator), torch.arange(k)
    x = (x, x.sign(), x * (3 * x.roll(1, 1)).exp2(), x.where(x > 0, x / 8), x.sign() + 0.125)[draw(5)]
    span = (k, 128, 64, 1, 3)[draw(5)]
    x = (x, x.abs(), x.abs() * (-1) ** (place // span), x.abs().where(place < span, x))[draw(4)]
    x[:, :: (k, 128)[draw(2)]] *= 2 ** draw(9)
    return x.clamp(-448, 448)


@pytest.mark.parametrize("trials", [40, pytest.param(1500, marks=pytest.mark.exhaustive)])
def test_no_model_is_rejected_on_structured_data(trials):
    generator, shares = torch.Generator().manual_seed(trials), []
    for trial in range(trials):
        k = (8, 24, 128, 640, 2048)[trial % 5]
        a, b = structured(generator, 8, k), structured(generator, 16, k)
        spec = fp8_spec(a, b)
        shares.append(check_result(hopper_fp8(spec).half(), spec, allowances=ALLOWED))
        for model, acc_dtype in ((ampere, torch.float16), (ampere, None), (one_by_one, None)):
            spec = GemmSpec(a.half(), b.half(), out_dtype=torch.float32, acc_dtype=acc_dtype)
            shares.append(check_result(model(spec), spec))
    assert max(shares) <= 1


def without(spec, start, count):
    """The rounded result, less some products."""
    a = gemmcore.dequantize(spec.a, torch.float32) if isinstance(spec.a, Quantized) else spec.a
    b = gemmcore.dequantize(spec.b, torch.float32) if isinstance(spec.b, Quantized) else spec.b
    lost = a[..., start : start + count].double() @ b[..., start : start + count].double().mT
    return (oracle(spec) - lost).to(spec.out.dtype)


@pytest.mark.parametrize(
    ("formats", "options", "k", "dropped"),
    [
        (("fp16",) * 3, {"fp16_sums": True}, 4096, 4096),
        (("fp16",) * 3, {"fp16_sums": True}, 4096, 32),
        (("fp16",) * 3, {"fp16_sums": True}, 65536, 65536),
        (("fp8_e4m3", "fp8_e4m3", "bf16"), {}, 14336, 16),
        (("fp8_e4m3", "fp8_e4m3", "bf16"), {"batch": (2,)}, 14336, 4),
        (("fp8_e4m3", "fp8_e4m3", "bf16"), {}, 57344, 16),
        (("bf16", "mxfp4", "bf16"), {}, 14336, 1),
        (("bf16",) * 3, {}, 65536, 1),
    ],
)
def test_dropped_products_are_rejected(formats, options, k, dropped):
    spec = make_spec(plain_problem(4, 32, k, formats).replace(**options))
    check_result(without(spec, 0, 0), spec, allowances=ALLOWED)
    with pytest.raises(ConformanceError, match="wrong result"):
        check_result(without(spec, k - dropped, dropped), spec, allowances=ALLOWED)


def test_dropped_products_are_rejected_through_an_epilogue():
    spec = make_spec(plain_problem(4, 32, 14336, FP8))
    fused = spec.replace(epilogue=gemmcore.elementwise(lambda total: F.relu(total) / 2).bind())
    check_result(without(spec, 0, 0).relu() / 2, fused, allowances=ALLOWED)
    with pytest.raises(ConformanceError, match="more than rounding explains"):
        check_result(without(spec, 0, 16).relu() / 2, fused, allowances=ALLOWED)


@pytest.mark.parametrize(("a", "b"), [((), (9,)), ((), (2, 9)), ((2, 1, 3), (4, 9)), ((2, 3), (9,))])
def test_each_element_is_judged_by_its_own_products(a, b):
    """All rows but one are so large that their tolerance would hide its error."""
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(*shape, 8192, generator=generator).half() for shape in (a, b))
    b.view(-1, 8192)[:-1] *= 64
    spec = GemmSpec(a, b, out_dtype=torch.float32, acc_dtype=torch.float16)
    result = oracle(spec).float()
    result.view(-1)[0] += 64
    check_result(result, spec)
    result.view(-1)[-1] += 64
    with pytest.raises(ConformanceError, match="more than rounding explains"):
        check_result(result, spec)


def test_unwritten_results_are_rejected_where_only_the_worst_case_overflows_fp16():
    spec = make_spec(plain_problem(2, 4, 2**17, ("fp16",) * 3).replace(fp16_sums=True))
    assert error_bound(spec).isinf().all()
    with pytest.raises(ConformanceError, match="it is nan"):
        check_result(spec.out, spec)


def test_torch_keeps_the_bound_at_the_ends_of_fp32():
    """A partial sum overflows; a sum overflows before its scale; one scale underflows before the other."""
    large, ones = torch.tensor([[3e38, 3e38, -3e38, -3e38] * 64]), torch.ones(1, 256)
    codes = (448 * ones).to(torch.float8_e4m3fn)
    tiny, huge = (Quantized(codes, torch.tensor(x), "fp8_e4m3") for x in (1e-45, 1e33))
    small = Quantized((ones * 3 / 512).to(torch.float8_e4m3fn), huge.scale, "fp8_e4m3")
    for a, b in ((large.sort().values, ones), (1e36 * ones, tiny), (tiny, small), (huge, tiny)):
        spec = GemmSpec(a, b, out_dtype=torch.float32)
        assert oracle(spec).abs() < 1e38 and check_result(gemmcore.run(spec), spec) <= 1


@pytest.mark.gpu
def test_the_fp8_model_has_the_bits_of_hoppers_tensor_cores():
    """The bias takes the model's sums away, in fp32, before the result is rounded."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the model is Hopper's")
    generator = torch.Generator().manual_seed(0)
    for trial in range(24):
        a, b = (structured(generator, rows, 128) / 2 ** (trial % 3 * 4) for rows in (64, 128))
        bias = -hopper_fp8(fp8_spec(a, b)).cuda()
        spec = fp8_spec(a.cuda(), b.cuda(), bias=bias, kernel="cuda.hopper_quant")
        assert not gemmcore.run(spec.replace(out_dtype=torch.bfloat16)).any()
