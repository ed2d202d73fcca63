"""vLLM's own model classes load float checkpoints and the producers' through the plugin."""

import gc

import checkpoints
import pytest
import torch
from served import Served, assert_near, expected, inputs, methods, rewritten, rounded, stock_model

import gemmcore
from gemmcore._weights.checkpoints.layers import Layers

pytestmark = pytest.mark.usefixtures("one_rank")

FAMILIES = {
    "qwen2": "llmcompressor-w4a16",
    "qwen2_moe": "llmcompressor-moe-w4a16-asym",
    "qwen3_moe": "auto-round-moe-gptq",
    "mixtral": "llmcompressor-moe-fp8",
    "gpt_oss": "transformers-gpt-oss",
}


@pytest.mark.parametrize("name", checkpoints.NAMES)
def test_a_checkpoint_matches_a_stock_model_with_its_decoded_weights(name):
    served = Served(checkpoints.folder(name))
    assert all(each.startswith("Gemmcore") for each in methods(served.model))
    assert_near(served(inputs()), expected(checkpoints.decoded_model(name), inputs()))


@pytest.mark.parametrize("name", ["llmcompressor-mixed", "gptqmodel-v1-act-order", "auto-round-moe-gptq"])
def test_it_does_so_if_the_files_headers_are_not_at_hand(name, monkeypatch):
    monkeypatch.setattr(
        "gemmcore.integrations.vllm.config.get_safetensors_params_metadata", lambda *_, **__: {}
    )
    served = Served(checkpoints.folder(name))
    assert_near(served(inputs()), expected(checkpoints.decoded_model(name), inputs()))


@pytest.mark.parametrize(
    "name",
    [
        "llmcompressor-fp8",
        "llmcompressor-mxfp8",
        "modelopt-nvfp4",
        "modelopt-int8-smoothquant",
        "quark-mixed",
    ],
)
def test_activations_are_quantised_as_the_checkpoint_says(name):
    served, layers, x = Served(checkpoints.folder(name), {}), Layers(checkpoints.folder(name)), inputs()

    def alone(layer):
        weight, static, smoothing, recipe = layers.load(f"model.layers.0.{layer}")
        a_scale = recipe.a_scale if static is None else static
        assert recipe.quantize_a
        a = x if smoothing is None else x * smoothing
        return gemmcore.run(gemmcore.GemmSpec(a, weight, quantize_a=recipe.quantize_a, a_scale=a_scale))

    wanted = torch.cat([alone("mlp.gate_proj"), alone("mlp.up_proj")], -1), alone("mlp.down_proj")
    with served.running():
        torch.testing.assert_close((served.mlp.gate_up_proj(x), served.mlp.down_proj(x)), wanted)


@pytest.mark.parametrize(
    ("name", "quantize_a", "tolerance"),
    [
        ("llmcompressor-moe-fp8", "fp8_e4m3", 0.1),
        ("transformers-moe-fp8-block", "fp8_e4m3", 0.1),
        ("modelopt-moe-nvfp4", "nvfp4", 0.3),
    ],
)
def test_so_are_those_of_experts(name, quantize_a, tolerance, log):
    found = Served(checkpoints.folder(name), {})(inputs())
    assert any(
        "experts of" in line and f"activations in {quantize_a}" in line for line in log.text.split("\n")
    )
    exact = expected(checkpoints.decoded_model(name), inputs())
    assert_near(found, exact, tolerance)
    assert not torch.allclose(found[2], exact[2], atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_float_checkpoint_runs_on_gemmcore(family, tmp_path):
    served = Served(folder := checkpoints.save_decoded(FAMILIES[family], tmp_path))
    assert methods(served.model) <= {"GemmcoreDenseLinear", "GemmcoreDenseExperts"}
    assert_near(served(inputs()), expected(stock_model(folder), inputs()))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"format": "int4", "group_size": 64, "zero_point": True}),
        ("qwen2", {"format": "fp8", "scale": "tensor"}),
        ("qwen2_moe", {"format": "nvfp4"}),
        ("qwen3_moe", {"format": "int8"}),
        ("mixtral", {"format": "mxfp8"}),
        ("gpt_oss", {"format": "int4", "group_size": 32}),
    ],
    ids=str,
)
def test_it_is_quantised_as_it_loads(family, options, tmp_path):
    served = Served(folder := checkpoints.save_decoded(FAMILIES[family], tmp_path / "float"), options)
    assert_near(served(inputs()), expected(rounded(folder, tmp_path / "rounded", **options), inputs()))


@pytest.mark.parametrize("name", ["llmcompressor-w4a16", "auto-round-moe-gptq", "transformers-gpt-oss"])
def test_weights_are_held_once(name):
    def storages():
        gc.collect()
        tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
        codes = (each.untyped_storage() for each in tensors if each.dtype in (torch.uint8, torch.int32))
        return {each.data_ptr(): each.nbytes() for each in codes if each.device.type == "cpu"}

    before = storages()
    served, layers = Served(checkpoints.folder(name)), Layers(checkpoints.folder(name))
    held = sum(size for address, size in storages().items() if address not in before)
    parts = [each for layer in layers.quantized for each in layers.load(layer).weight.tensors]
    assert held == pytest.approx(sum(each.nbytes for each in parts if each.dtype == torch.uint8), rel=0.02)
    assert served.model


def test_the_scales_of_a_quantised_kv_cache_reach_attention(tmp_path):
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    if not CPUAttentionBackend.supports_kv_cache_dtype("fp8"):
        pytest.skip("vLLM has no FP8 KV cache on a CPU without AVX-512, so this proves nothing here")
    scheme = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}
    scales = {
        f"model.layers.0.self_attn.{name}_scale": torch.tensor([size])
        for name, size in zip("kv", (2.0, 4.0), strict=True)
    }
    name = "llmcompressor-fp8"
    folder = rewritten(checkpoints.folder(name), tmp_path, added=scales, kv_cache_scheme=scheme)
    served = Served(folder, dtype="bfloat16")
    attention = served.attention.attn
    assert attention.kv_cache_dtype.startswith("fp8")
    assert (attention._k_scale.item(), attention._v_scale.item()) == (2, 4)


def test_a_model_that_gemmcore_saved_in_its_own_layout(tmp_path):
    name = "gptqmodel-v1-act-order"
    gemmcore.nn.from_pretrained(checkpoints.folder(name)).save_pretrained(tmp_path)
    served = Served(tmp_path, quantization=None)
    assert methods(served.model) == {"GemmcoreLinear"}
    assert_near(served(inputs()), expected(checkpoints.decoded_model(name), inputs()))
