"""vLLM's own model classes load float checkpoints and the producers' through the plugin."""

import gc
import pickle

import checkpoints
import pytest
import torch
import transformers
from served import Served, assert_near, config_of, expected, inputs, methods, rewritten, stock_model

import gemmcore
from gemmcore import SpecError
from gemmcore._weights.checkpoints.layers import Layers

pytestmark = pytest.mark.usefixtures("one_rank")

FAMILIES = {
    "qwen2": "llmcompressor-w4a16",
    "qwen2_moe": "llmcompressor-moe-w4a16-asym",
    "qwen3_moe": "auto-round-moe-gptq",
    "mixtral": "llmcompressor-moe-fp8",
    "gpt_oss": "transformers-gpt-oss",
}
DOWN = "model.layers.0.mlp.down_proj"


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


def rounded(folder, out, left=(), **options):
    def change(key, tensor):
        if not key.endswith(("_proj.weight", "_proj", "w1.weight", "w2.weight", "w3.weight")) or key in left:
            return tensor
        matrix = tensor.mT if tensor.dim() == 3 else tensor
        values = gemmcore.dequantize(gemmcore.quantize(matrix, **options))
        return (values.mT if tensor.dim() == 3 else values).contiguous()

    return stock_model(rewritten(folder, out, change))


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


def test_a_checkpoint_whose_layers_are_fused_on_disk(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": 32, "pad_token_id": 0, "eos_token_id": 2}
    config = transformers.Phi3Config(num_hidden_layers=1, **sizes, **tokens)
    transformers.Phi3ForCausalLM(config).save_pretrained(folder := tmp_path / "float")
    served = Served(folder, {"format": "mxfp4", "ignore": ["*.down_proj"]})
    stock = rounded(folder, tmp_path / "rounded", [f"{DOWN}.weight"], format="mxfp4")
    assert_near(served(inputs()), expected(stock, inputs()))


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


def test_the_summary_names_the_kernels(log):
    Served(checkpoints.folder("auto-round-moe-gptq"))
    assert log.text.count("gemmcore runs") == 1 and "leaves 0 to vLLM" in log.text
    assert "1 × [256, 128] in int4 group32_fp16: torch.matmul at M = 1, torch.matmul at M = 64" in log.text
    assert "1 × 4 experts of [128, 128] in int4 group32_fp16" in log.text


def test_the_config_reaches_a_worker_by_pickle():
    config = config_of(checkpoints.folder("quark-mixed")).quant_config
    assert pickle.loads(pickle.dumps(config))._sources.source(DOWN).layout.recipe.format == "nvfp4"


def test_a_layer_that_gemmcore_cannot_take_goes_to_vllm(tmp_path, log):
    """Its blocks are narrower than any that gemmcore has."""

    def in_narrow_blocks(key, tensor):
        return tensor.repeat_interleave(2, 0).repeat_interleave(2, 1) if key.endswith("_inv") else tensor

    name = "transformers-moe-fp8-block"
    folder = rewritten(checkpoints.folder(name), tmp_path, in_narrow_blocks, weight_block_size=[64, 64])
    served = Served(folder, dtype="bfloat16")
    assert "Fp8LinearMethod" in methods(served.model)
    assert log.text.count("leaves model.layers.0.self_attn.qkv_proj to vLLM's Fp8LinearMethod") == 1


def test_what_neither_can_take_is_an_error_that_names_it(tmp_path):
    folder = rewritten(checkpoints.folder("auto-round-gptq"), tmp_path, bits=3)
    with pytest.raises(SpecError, match=r"neither gemmcore nor vLLM can run model.layers.0.*3-bit"):
        Served(folder)


@pytest.mark.parametrize(
    ("name", "dropped", "message"),
    [
        ("llmcompressor-w4a16-asym", "k_proj.weight_zero_point", "k_proj: .*weight_zero_point is missing"),
        ("llmcompressor-w4a16-asym", "k_proj", "qkv_proj: only 192 of its 256 rows"),
        ("auto-round-moe-awq", "experts.2.up_proj", "experts.2.up_proj was not loaded"),
    ],
)
def test_a_missing_tensor_is_an_error_that_names_it(name, dropped, message, tmp_path):
    folder = rewritten(checkpoints.folder(name), tmp_path, lambda key, each: None if dropped in key else each)
    with pytest.raises(SpecError, match=message):
        Served(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int4"}, "for float checkpoints"),
        ({"format": "int3"}, "int3"),
        ({"fromat": "int4"}, "fromat"),
        ({"group_size": 64}, "group_size needs a format"),
        ({"quantize_a": "fp5"}, "fp5"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(SpecError, match=message):
        Served(checkpoints.folder("llmcompressor-w4a16"), options)
