"""gemmcore.nn on one device."""

import copy
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import integers
from safetensors.torch import load_file, save_file
from torch import nn

import gemmcore
from gemmcore import GemmSpec, SpecError, dequantize, quantize
from gemmcore._spec.prepared import unwrap
from gemmcore.nn import Linear, convert
from gemmcore.testing import check_result, simulate

FORMATS = [None, "mxfp4", "fp8_e4m3", "int8", "int4", "nvfp4", "mxfp8"]


def mlp(device="cpu", seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 40, bias=False)).to(
        device, torch.bfloat16
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_layer_computes_what_its_spec_means(device, format, mode):
    model, x = mlp(device), integers(2, 3, 64, device=device)
    old = model[0]
    with mode():
        assert convert(model, format) is model
        found = model[0](x)
    assert [type(each) for each in model] == [Linear, nn.ReLU, Linear] and model[0].format == format
    assert type(old) is nn.Linear and type(old.weight) is nn.Parameter
    check_result(found, GemmSpec(x, quantize(old.weight, format) if format else old.weight, old.bias))


def test_options_reach_the_call():
    layer = Linear(256, 8, format="fp8_e4m3", scale="block", quantize_a="fp8_e4m3", batch_invariant=True)
    x = torch.randn(3, 256)
    spec = GemmSpec(x, layer.weight.prepared, layer.bias, quantize_a="fp8_e4m3", batch_invariant=True)
    assert spec.problem.b.scale == "block" and torch.equal(layer(x), gemmcore.run(spec))
    assert "format='fp8_e4m3', quantize_a='fp8_e4m3', batch_invariant=True" in repr(layer)


@pytest.mark.parametrize("a_scale", ["group", "tensor", torch.tensor(0.013)])
def test_the_activations_scale_reaches_the_call_and_survives_a_cast(a_scale):
    options = {"quantize_a": "fp8_e4m3", "a_scale": a_scale}
    layer = Linear(256, 8, format="int4", group_size=32, zero_point=True, **options).bfloat16()
    x = torch.randn(3, 256).bfloat16()
    spec = GemmSpec(x, layer.weight.prepared, layer.bias, **options)
    assert spec.problem.b.scale == "group32_bf16_zero"
    with torch.no_grad():
        assert torch.equal(layer(x), gemmcore.run(spec)) and layer.a_scale == a_scale
        assert ("input_scale" in layer.state_dict()) == torch.is_tensor(a_scale)
        layer.a_scale = "row"
        assert torch.equal(layer(x), gemmcore.run(spec.replace(a_scale=None)))


def test_the_filter_hooks_and_layers_that_do_something_else():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model, seen = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), Doubling(32, 32)).eval(), []
    model[0].register_forward_hook(lambda layer, *_: seen.append(layer))
    convert(model, "mxfp4", filter=lambda name, layer: name != "1")(torch.ones(32))
    assert [type(each) for each in model] == [Linear, nn.Linear, Doubling]
    assert seen == [model[0]] and not model[0].training


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"format": "mxfp4"}, "cannot convert 1: x has K = 40"),
        ({"format": "int4", "group_size": 48}, "group_size is 48"),
        ({"a_scale": "group"}, "with no quantize_a"),
        ({"quantize_a": "mxfp4"}, "cannot convert 1: K is 40"),
        ({"format": "fp4"}, "format is 'fp4'"),
        ({"format": "int8", "scale": "tile"}, "scale is 'tile'"),
        ({"scale": "row"}, "with no format"),
        ({"filter": "lm_head"}, "filter is 'lm_head'"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(arguments, cause):
    model = nn.Sequential(nn.Linear(32, 40), nn.Linear(40, 32), nn.Linear(32, 8))
    with pytest.raises(SpecError, match=cause):
        convert(model, **arguments)
    assert all(type(each) is nn.Linear for each in model)


def test_converting_twice():
    model, x = convert(convert(mlp()), "int8"), integers(2, 64)
    assert torch.equal(convert(model, "int8")(x), convert(mlp(), "int8")(x))
    with pytest.raises(SpecError, match="already int8 per row"):
        convert(model, "mxfp4")


@pytest.mark.parametrize("format", FORMATS)
def test_moves_casts_and_copies(device, format):
    model, x = convert(mlp(), format), integers(5, 64, device=device)
    expected = convert(mlp(device), format)(x)
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False), model.float().bfloat16()):
        assert torch.equal(other.to(device)(x), expected)
    codes = model.state_dict()["0.weight"]
    assert model.half()(x.half()).dtype == model[0].weight.dtype == torch.float16
    assert not format or torch.equal(
        model.state_dict()["0.weight"].view(torch.uint8), codes.view(torch.uint8)
    )
    assert model.to("meta")(x.half().to("meta")).shape == (5, 40)


@pytest.mark.parametrize("format", FORMATS)
def test_ties_hold(device, format):
    model = nn.ModuleDict(
        {name: nn.Linear(32, 32) for name in ("one", "two", "head")} | {"embedding": nn.Embedding(32, 32)}
    )
    model.two.weight, model.head.weight, model.again = model.one.weight, model.embedding.weight, model.one
    convert(model, format)
    for each in (model, copy.deepcopy(model).to(device, torch.bfloat16)):
        each.load_state_dict(model.state_dict())
        assert each.one.weight is each.two.weight and each.head.weight is each.embedding.weight
        assert each.again is each.one and (each.one.format, each.head.format) == (format, None)
        assert type(each.head) is Linear


@pytest.mark.parametrize("format", FORMATS[1:])
def test_a_state_dict_is_plain_and_loads_on_another_vendor(device, format, tmp_path):
    model, x = convert(mlp(device), format), integers(5, 64)
    plain, state = quantize(mlp()[0].weight, format), model.state_dict()
    assert list(state)[:3] == ["0.weight", "0.bias", "0.weight_scale"]
    assert len(state) == 3 + 2 * len(plain.parts)
    save_file(state, path := tmp_path / "model.safetensors")
    assert torch.equal(dequantize(gemmcore.load_weight(path, "0")), dequantize(plain))
    with simulate("gfx942"):
        other = convert(mlp(seed=1), format)
        address = other[0].weight.codes.data_ptr()
        other.load_state_dict(load_file(path))
        assert other[0].weight.codes.data_ptr() == address
        assert (
            format != "mxfp4"
            or device.type == "cuda"
            or unwrap(other[0].weight.prepared).layout == "shuffled"
        )
        torch.testing.assert_close(other.state_dict(), load_file(path), rtol=0, atol=0)
    check_result(other[0](x), GemmSpec(x, plain, mlp()[0].bias))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("assign", [False, True])
def test_loading_into_an_empty_model_from_either_kind_of_checkpoint(device, format, assign):
    model, x = convert(mlp(device), format), integers(5, 64, device=device)
    for source in (model, mlp(device)):
        empty = convert(mlp("meta"), format)
        (empty if assign else empty.to_empty(device=device)).load_state_dict(
            source.state_dict(), assign=assign
        )
        assert torch.equal(empty(x), model(x)) and empty[0].format == format


def test_a_state_dict_of_another_kind_is_refused():
    state, x = convert(mlp(), "fp8_e4m3").state_dict(), integers(5, 64)
    later = copy.deepcopy(state)
    later._metadata = {name: {"version": 2} for name in state._metadata}
    for format, given, cause in (
        (None, state, "convert the model"),
        ("mxfp4", state, "it is fp8_e4m3, but the layer's is mxfp4"),
        ("fp8_e4m3", {name: each for name, each in state.items() if "scale" not in name}, "no weight_scale"),
        ("fp8_e4m3", convert(mlp(), "fp8_e4m3", scale="tensor").state_dict(), "it is fp8_e4m3 per tensor"),
        ("fp8_e4m3", later, "update gemmcore"),
    ):
        model = convert(mlp(seed=1), format)
        before = model(x)
        with pytest.raises(RuntimeError, match=cause):
            model.load_state_dict(given, strict=False)
        assert torch.equal(model(x), before)


def test_a_state_dict_may_spell_its_scales_as_other_producers_do():
    model, x = convert(mlp(), "int8"), integers(5, 64)
    state = {key: each.bfloat16() if "scale" in key else each for key, each in model.state_dict().items()}
    expected = GemmSpec(x, gemmcore.Quantized(state["0.weight"], state["0.weight_scale"].float(), "int8"))
    state["0.weight_scale_inv"] = state.pop("0.weight_scale").squeeze()
    model.load_state_dict(state | {"0.weight_zero_point": torch.zeros(96, dtype=torch.int8)})
    check_result(model[0](x), expected.replace(bias=model[0].bias))
    for name in ("pre_quant_scale", "weight_zero_point", "input_scale"):
        with pytest.raises(RuntimeError, match=name.removeprefix("weight_")):
            model.load_state_dict(state | {f"0.{name}": torch.ones(64)}, strict=False)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_other_code_reads_a_quantised_weights_real_values(mode):
    weight, x = convert(mlp(), "mxfp4")[0].weight, integers(5, 64)
    real = dequantize(weight.prepared, torch.bfloat16)
    with mode():
        assert torch.equal(F.linear(x, weight), F.linear(x, real)) and torch.equal(weight.T, real.T)
        assert (
            torch.equal(weight[3:9, 32:] + 0, real[3:9, 32:])
            and weight.float().abs().max() == real.abs().max()
        )
        with pytest.raises(SpecError, match="32 values there share a scale"):
            weight[:, 5:]


@pytest.mark.parametrize("format", FORMATS[:2])
def test_training_and_autocast(device, format):
    model, x = convert(mlp(device).float(), format), integers(5, 64, device=device).requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        result = model(x)
    result.sum().backward()
    assert result.dtype == torch.bfloat16 and x.grad.any() and model[0].bias.grad.any()
    assert (model[0].weight.grad is None) == bool(format)
    if format:
        with pytest.raises(SpecError, match="requires grad, but gets none"):
            model.requires_grad_()(x)


@pytest.mark.parametrize("format", FORMATS[:3])
def test_a_compiled_model_sees_new_weights_and_can_still_be_cast(device, format):
    torch.compiler.reset()
    model = convert(mlp(device), format)
    fast = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (5, 7):
        x = integers(m, 64, device=device)
        assert torch.equal(fast(x), model(x))
        model.load_state_dict(mlp(device, seed=m).state_dict())
    with torch.no_grad():
        watched = weakref.ref(model[0].weight)  # as the compiler's guards may
        assert model.half()[0].weight is watched()
        assert torch.equal(fast(x.half()), model(x.half()))


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS[:3])
def test_torchs_own_cuda_graphs(format):
    torch.compiler.reset()
    model = convert(mlp("cuda"), format)
    fast = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for step in range(4):
            x = integers(4, 64, device="cuda") + step
            assert torch.equal(fast(x), model(x))
