"""Quantised operands through the public calls."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gemmcore
from gemmcore import GemmSpec, Problem, SpecError, dequantize, prepare, quantize, run
from gemmcore.testing import check_result


def normal(*shape, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16().to(device)


@pytest.mark.parametrize("name", ["mxfp4", "fp8_e4m3", "fp8_e4m3fnuz", "int8"])
def test_quantize_a_means_quantize_and_never_16_bit_activations(name, device):
    x, weight = normal(2, 5, 256, device=device), quantize(normal(48, 256, device=device), name)
    step = gemmcore.plan(GemmSpec(x, prepare(weight), quantize_a=name))
    check_result(step(x), GemmSpec(quantize(x, name), weight))
    check_result(step(x[0, 0]), GemmSpec(quantize(x[0, 0], name), weight))
    assert not torch.equal(step(x), gemmcore.linear(x, weight))


@pytest.mark.parametrize(
    ("name", "a_scale", "b_scale"),
    [
        ("mxfp4", None, None),
        ("int8", "row", "tensor"),
        ("fp8_e4m3", "group", "block"),
        ("fp8_e4m3", "block", "row"),
    ],
)
@pytest.mark.parametrize(("a_batch", "b_batch"), [((3,), ()), ((3,), (3,)), ((), (3,)), ((2, 1), (3,))])
def test_batches_keep_their_own_scales(name, a_scale, b_scale, a_batch, b_batch, device):
    a = quantize(normal(*a_batch, 130, 288, device=device), name, scale=a_scale)
    spec = GemmSpec(a, quantize(normal(*b_batch, 136, 288, device=device), name, scale=b_scale))
    assert run(spec).dtype == torch.bfloat16
    check_result(run(spec), spec)
    assert Problem.model_validate_json(spec.problem.model_dump_json()) == spec.problem


def test_activations_and_bias_get_gradients_through_a_quantised_weight():
    x, bias, weight = (
        normal(3, 64).float().requires_grad_(),
        torch.ones(8, requires_grad=True),
        quantize(normal(8, 64), "mxfp4"),
    )
    gemmcore.linear(x, weight, bias).sum().backward()
    torch.testing.assert_close(x.grad, dequantize(weight).sum(0).expand(3, 64))
    assert bias.grad.tolist() == [3] * 8
    with pytest.raises(SpecError, match="quantize_a"):
        run(GemmSpec(x, weight, quantize_a="mxfp4"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"a": normal(2, 32)}, "K = 32.*K = 64"),
        ({"a": torch.ones(2, 64, dtype=torch.int8)}, "a is int8"),
        ({"a": quantize(normal(2, 64), "int8"), "quantize_a": "int8"}, "for quantize_a"),
        ({"quantize_a": "fp4"}, "'fp4'.*mxfp4"),
        ({"rounding": "floor"}, "must be None with no quantize_a"),
        ({"out_dtype": torch.int32}, "the result is int32"),
        ({"bias": quantize(normal(32), "int8")}, "bias is a Quantized"),
    ],
)
def test_a_bad_quantised_spec_names_its_cause(options, message):
    with pytest.raises(SpecError, match=message):
        run(GemmSpec(**{"a": normal(2, 64), "b": quantize(normal(32, 64), "mxfp4")} | options))


def test_out_must_not_overlap_a_scale():
    weight = quantize(normal(8, 64), "int8")
    with pytest.raises(SpecError, match=r"b\.scale"):
        run(GemmSpec(normal(1, 64), weight, out=weight.scale.view(1, 8)))


@pytest.mark.parametrize(("name", "dtype"), [("mxfp4", torch.uint8), ("fp8_e4m3", torch.float8_e4m3fn)])
def test_the_torch_backend_converts_a_large_weight_in_slices(name, dtype):
    class Largest(TorchDispatchMode):
        nbytes = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if isinstance(result, torch.Tensor) and not function.is_view:
                self.nbytes = max(self.nbytes, result.nbytes)
            return result

    scale = torch.ones(8192, 256, dtype=torch.uint8) if name == "mxfp4" else torch.ones(())
    weight = gemmcore.Quantized(torch.zeros(8192, 4096, dtype=dtype), scale, name)
    with Largest() as largest:
        run(GemmSpec(normal(1, weight.shape[1]), weight))
    assert 0 < largest.nbytes <= 2**24


@pytest.mark.parametrize("name", ["mxfp4", "fp8_e4m3", "int8"])
def test_a_prepared_weight_is_no_larger(name, device):
    weight = quantize(normal(2880, 2880, device=device), name)
    held = gemmcore._spec.prepared.unwrap(prepare(weight))
    assert held.data.nbytes + held.scale.nbytes <= 1.05 * (weight.data.nbytes + weight.scale.nbytes)
