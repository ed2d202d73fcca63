"""Checkpoints that the real producers wrote, against what their own decoders made of them."""

import base64
import json
import shutil

import checkpoints
import pytest
import torch

from gemmcore import SpecError, dequantize, load_weight, save_weights
from gemmcore._weights.checkpoints.layers import Layers

SMOOTHED = "modelopt-int8-smoothquant"


def evidence(name):
    return json.loads((checkpoints.folder(name) / "decoded.json").read_text())


def assert_decodes_to(weight, dtype, product):
    """The producer rounded each value to `dtype`; then only the order of fp32 factors may differ."""
    values = dequantize(weight, torch.float32).to(getattr(torch, dtype)).double().cpu()
    k = values.shape[-1]
    probe = torch.arange(1, k + 1, dtype=torch.float64).square().sin() + 4 * (torch.arange(k) % 2) - 2
    expected = torch.frombuffer(bytearray(base64.b64decode(product)), dtype=torch.float32)
    error = ((values @ probe).flatten() - expected).abs()
    assert (error <= 2**-22 * (values.abs() @ probe.abs()).flatten()).all(), error.max()


@pytest.mark.parametrize("name", checkpoints.NAMES)
def test_every_weight_is_what_its_producer_decodes(name, device):
    layers, decoded = Layers(checkpoints.folder(name), device), evidence(name)
    assert sorted(layers.quantized) == sorted(decoded)
    for layer, (dtype, product) in decoded.items():
        assert layers.description.layout(layer) is not None
        loaded = layers.load(layer)
        assert (loaded.smoothing is not None) == (name == SMOOTHED)
        weight = loaded.weight if name == SMOOTHED else load_weight(checkpoints.folder(name), layer, device)
        assert weight.device == device
        assert_decodes_to(weight, dtype, product)


@pytest.mark.parametrize("name", checkpoints.NAMES)
def test_with_no_config_a_weight_is_right_or_refused(name, tmp_path):
    for file in checkpoints.folder(name).glob("*.safetensors"):
        shutil.copy(file, tmp_path)
    ambiguous = "gptq" in name or name in ("auto-round-mixed", "quark-mixed", SMOOTHED)
    for layer, (dtype, product) in evidence(name).items():
        try:
            weight = load_weight(tmp_path, layer)
        except SpecError as error:
            assert ambiguous and layer in str(error), error
        else:
            assert_decodes_to(weight, dtype, product)


@pytest.mark.parametrize("name", checkpoints.NAMES)
def test_every_weight_is_saved_and_loads_again(name, tmp_path):
    layers = Layers(checkpoints.folder(name))
    weights = {layer: layers.load(layer).weight for layer in layers.quantized}
    save_weights(path := tmp_path / "weights.safetensors", weights)
    for layer, weight in weights.items():
        found = load_weight(path, layer)
        assert (found.format, found.scaling) == (weight.format, weight.scaling)
        assert torch.equal(dequantize(found), dequantize(weight))


def test_a_smoothing_vector_is_never_dropped():
    with pytest.raises(SpecError, match="pre_quant_scale"):
        load_weight(checkpoints.folder(SMOOTHED), "model.layers.0.mlp.down_proj")


@pytest.mark.parametrize(
    ("name", "layer", "expected"),
    [
        ("llmcompressor-w4a16", "down_proj", (None, None)),
        ("llmcompressor-fp8", "down_proj", ("fp8_e4m3", "static")),
        ("llmcompressor-nvfp4", "down_proj", ("nvfp4", "static")),
        ("llmcompressor-mxfp8", "down_proj", ("mxfp8", None)),
        ("llmcompressor-mixed", "gate_proj", ("fp8_e4m3", "row")),
        ("modelopt-nvfp4", "down_proj", ("nvfp4", "static")),
        (SMOOTHED, "down_proj", ("int8", "static")),
        ("quark-mxfp4", "down_proj", ("mxfp4", None)),
        ("quark-mixed", "down_proj", ("nvfp4", "static")),
        ("quark-mixed", "up_proj", ("fp8_e4m3", "row")),
        ("transformers-moe-fp8-block", "experts.0.up_proj", ("fp8_e4m3", "group")),
    ],
)
def test_the_activations_recipe_is_the_checkpoints(name, layer, expected):
    loaded = Layers(checkpoints.folder(name)).load(f"model.layers.0.mlp.{layer}")
    assert (loaded.activations.quantize_a, loaded.activations.a_scale) == expected
    assert (loaded.a_scale is not None) == (expected[1] == "static")


def test_two_producers_agree_on_a_static_scale_that_one_stores_inverted():
    ours, theirs = (
        Layers(checkpoints.folder(name)).load("model.layers.0.self_attn.q_proj").a_scale
        for name in ("llmcompressor-nvfp4", "modelopt-nvfp4")
    )
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0)
