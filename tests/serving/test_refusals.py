"""What gemmcore cannot take goes to vLLM's own method, or is an error that names it."""

import json

import checkpoints
import pytest
import torch
from served import IN_BF16, Served, assert_near, expected, inputs, random_model, rewritten, rounded

import gemmcore
from gemmcore import SpecError
from gemmcore._weights.checkpoints.layers import Layers

pytestmark = pytest.mark.usefixtures("one_rank")


def test_a_layer_that_gemmcore_cannot_take_goes_to_vllm(tmp_path, log):
    """A quantised head. vLLM can run FP8 through torch, with none of its own kernels."""
    folder = checkpoints.folder(name := "llmcompressor-fp8")
    head = gemmcore.quantize(Layers(folder).tensor("model.embed_tokens.weight"), "fp8", scale="row")
    added = {"lm_head.weight": head.data, "lm_head.weight_scale": head.scale}
    groups = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"]
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    groups["head"] = {
        "format": "float-quantized",
        "targets": ["lm_head"],
        "weights": fp8 | {"strategy": "channel"},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
    }
    folder = rewritten(folder, tmp_path, added=added, ignore=[], config_groups=groups)
    served = Served(
        folder, dtype="bfloat16", linear_backend="torch", hf_overrides={"tie_word_embeddings": False}
    )
    assert log.text.count("gemmcore leaves lm_head to vLLM's CompressedTensorsLinearMethod") == 1
    assert "runs 4 layers, and leaves 1 to vLLM" in log.text
    x = inputs(torch.bfloat16)
    assert_near(served(x), expected(checkpoints.decoded_model(name), x), IN_BF16)
    with served.running():
        logits = served.model.compute_logits(x)
    wanted = gemmcore.run(gemmcore.GemmSpec(x, head, quantize_a="fp8"))
    assert (logits - wanted).abs().max() <= IN_BF16 * wanted.abs().max()


def test_a_layer_that_does_not_fit_the_format_stays_in_floats(tmp_path, log):
    folder = random_model("llama", tmp_path / "float", intermediate_size=48, num_key_value_heads=2)
    served, down = Served(folder, {"format": "mxfp4"}), "model.layers.0.mlp.down_proj"
    assert log.text.count("in floats") == log.text.count(f"gemmcore leaves {down} in floats") == 1
    stock = rounded(folder, tmp_path / "rounded", [f"{down}.weight"], format="mxfp4")
    assert_near(served(inputs()), expected(stock, inputs()))


def test_what_neither_can_take_is_an_error_that_names_it(tmp_path):
    folder = rewritten(checkpoints.folder("auto-round-gptq"), tmp_path, bits=3)
    with pytest.raises(SpecError, match=r"neither gemmcore nor vLLM can run model.layers.0.*3-bit"):
        Served(folder)


def test_data_parallel_experts_are_taken_only_if_vllm_gathers_their_tokens(tmp_path):
    """Only the choice: on a CPU, vLLM has neither those collectives nor a method of its own for experts."""
    served = Served(checkpoints.save_decoded("llmcompressor-moe-fp8", tmp_path))
    layer = served.mlp.experts.routed_experts

    def method(backend):
        parallel = layer.moe_config.moe_parallel_config
        parallel.use_ep, parallel.dp_size, parallel.all2all_backend = True, 2, backend
        with served.running():
            return type(served.config.quant_config.get_quant_method(layer, layer.layer_name)).__name__

    assert method("allgather_reducescatter") == "GemmcoreDenseExperts"
    with pytest.raises(SpecError, match=r"neither gemmcore nor vLLM can run .*experts.*deepep_low_latency"):
        method("deepep_low_latency")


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


def test_so_is_a_missing_shard_of_a_float_checkpoint(tmp_path):
    folder = checkpoints.save_decoded("llmcompressor-w4a16", tmp_path / "float")
    with pytest.raises(SpecError, match=r"qkv_proj: the shard weight.k was not loaded"):
        Served(rewritten(folder, tmp_path, lambda key, each: None if "k_proj.weight" in key else each))


def test_codes_are_not_loaded_as_floats(tmp_path):
    folder = rewritten(checkpoints.folder("llmcompressor-fp8"), tmp_path, ignore=["lm_head", "re:.*o_proj"])
    with pytest.raises(
        SpecError, match="o_proj: the config leaves it in floats, but its tensors are quantised"
    ):
        Served(folder)


def test_experts_in_gemmcores_own_layout_are_refused(tmp_path):
    gemmcore.nn.from_pretrained(checkpoints.folder("modelopt-moe-nvfp4")).save_pretrained(tmp_path)
    with pytest.raises(SpecError, match=r"neither gemmcore nor vLLM can run .*experts.*own layout"):
        Served(tmp_path)


def test_offloading_is_refused():
    with pytest.raises(SpecError, match="cpu-offload-gb"):
        Served(checkpoints.folder("llmcompressor-w4a16"), cpu_offload_gb=1)
