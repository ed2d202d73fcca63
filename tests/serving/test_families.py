"""Families whose loaders or layers treat a weight in a way of their own."""

import pytest
import torch
from served import Served, assert_near, expected, inputs, random_model, rounded, stock_model
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights

import gemmcore

pytestmark = pytest.mark.usefixtures("one_rank")


def test_phi3_whose_layers_are_fused_on_disk(tmp_path):
    folder = random_model("phi3", tmp_path / "float", intermediate_size=96, num_key_value_heads=2)
    served = Served(folder, {"format": "mxfp4", "ignore": ["*.down_proj"]})
    stock = rounded(folder, tmp_path / "rounded", ["model.layers.0.mlp.down_proj.weight"], format="mxfp4")
    assert_near(served(inputs()), expected(stock, inputs()))


@pytest.mark.parametrize("is_saved", [False, True], ids=["as it loads", "in the checkpoint"])
def test_falcon_whose_loader_reorders_the_heads(is_saved, tmp_path):
    folder = random_model("falcon", tmp_path / "float", new_decoder_architecture=True, num_kv_heads=2)
    if is_saved:
        model = stock_model(folder)
        layer = model.transformer.h[0].self_attention.query_key_value
        layer.__class__ = torch.nn.Linear  # which computes the same
        gemmcore.nn.convert(model, "int4", filter=lambda name, each: each is layer)
        model.save_pretrained(tmp_path / "int4")
    served = Served(tmp_path / "int4") if is_saved else Served(folder, {"format": "int4"})
    stock = rounded(folder, tmp_path / "rounded", format="int4").transformer.h[0].self_attention
    with served.running():
        by_group = stock.query_key_value(inputs()).unflatten(1, (2, 4, -1))
        wanted = torch.cat([each.flatten(1) for each in by_group.split([2, 1, 1], 2)], 1)
        torch.testing.assert_close(served.attention.query_key_value(inputs())[0], wanted)


@pytest.mark.parametrize("options", [{}, {"format": "int8"}], ids=str)
def test_llama4_whose_routing_weights_scale_the_input(options, tmp_path):
    sizes = {"intermediate_size": 64, "num_local_experts": 4, "num_key_value_heads": 2, "head_dim": 32}
    folder = random_model("llama4_text", tmp_path / "float", **sizes)
    stock = rounded(folder, tmp_path / "rounded", **options) if options else stock_model(folder)
    torch.testing.assert_close(Served(folder, options)(inputs())[1:], list(expected(stock, inputs())[1:]))


def test_deepseek_whose_attention_reads_a_weight_by_multiplying(tmp_path):
    """The identity must not be quantised: MXFP4 holds a one exactly, but NVFP4 does not."""
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    routing = {"first_k_dense_replace": 0, "n_group": 2, "topk_group": 1}
    routing |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    folder = random_model(
        "deepseek_v3", tmp_path, q_lora_rank=64, num_key_value_heads=4, **experts, **routing
    )
    stock = stock_model(folder).model.layers[0]
    with (served := Served(folder)).running():
        torch.testing.assert_close(served.mlp(inputs()), stock.mlp(inputs()[None])[0])

    served = Served(folder, {"format": "nvfp4", "quantize_a": "nvfp4"})
    wanted = gemmcore.dequantize(gemmcore.quantize(stock.self_attn.kv_b_proj.weight.detach(), "nvfp4"))
    with served.running():
        assert torch.equal(get_and_maybe_dequant_weights(served.attention.kv_b_proj), wanted)
