"""Converted models under peft and accelerate."""

import accelerate
import peft
import pytest
import torch
from checkpoints import folder
from models import IDS, distance, logits, tiny

from gemmcore import dequantize, quantize
from gemmcore.nn import QuantizedWeight, convert, coverage, from_pretrained, warm_up

TARGETS = {"llama": "q_proj", "gpt2": "attn.c_proj"}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", TARGETS)
@pytest.mark.parametrize(("converts_first", "safe_merge"), [(False, False), (True, True)])
def test_adapters_train_and_merge(family, converts_first, safe_merge):
    config = peft.LoraConfig(target_modules=[TARGETS[family]], init_lora_weights=False, r=4)
    model = peft.get_peft_model(convert(tiny(family), "fp8") if converts_first else tiny(family), config)
    trainable = {name: each for name, each in model.named_parameters() if each.requires_grad}
    if not converts_first:
        convert(model, "fp8")
    model(IDS, labels=IDS).loss.backward()
    assert trainable and all(model.get_parameter(name).grad.any() for name in trainable)

    name, adapted = next(
        each for each in model.base_model.model.named_modules() if hasattr(each[1], "lora_A")
    )
    update = adapted.lora_B.default.weight @ adapted.lora_A.default.weight * adapted.scaling["default"]
    total, before = adapted.base_layer.weight + update.detach(), logits(model.eval())
    merged = model.merge_and_unload(safe_merge=safe_merge)
    weight = merged.get_submodule(name).weight
    assert type(weight) is QuantizedWeight and distance(logits(merged), before) < 0.05
    assert torch.equal(dequantize(weight.prepared), dequantize(quantize(total, "fp8")))


def offloaded(model):
    return accelerate.cpu_offload(model, torch.device("cpu"))


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss"])
@pytest.mark.parametrize("format", [None, "fp8", "int4"])
def test_offloading_before_or_after_converting(family, format, tmp_path):
    expected = logits(convert(tiny(family), format))
    for model in (convert(offloaded(tiny(family)), format), offloaded(convert(tiny(family), format))):
        assert coverage(model).share > 0.99 and all(each.is_meta for each in model.parameters())
        warm_up(model, 2)
        with torch.no_grad():
            assert torch.equal(model(IDS).logits, expected)
        accelerate.hooks.remove_hook_from_submodules(model)
        assert torch.equal(logits(model), expected)


def test_a_dispatched_model_and_one_that_is_partly_on_disk(tmp_path):
    places = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "cpu"}
    places |= {"model.rotary_emb": "cpu", "lm_head": "cpu"}
    model = accelerate.dispatch_model(tiny("llama"), places, offload_dir=tmp_path / "offloaded")
    expected = logits(convert(tiny("llama"), "mxfp4"))
    assert torch.equal(logits(convert(model, "mxfp4")), expected)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(from_pretrained(tmp_path / "saved")), expected)


def test_weights_that_are_tied_are_not_taken_for_others():
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(3)))
    model[1].weight, x = model[0].weight, torch.ones(32)
    expected = convert(model, "int8")(x)
    assert torch.equal(accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)(x), expected)


@pytest.mark.gpu
def test_a_device_map_that_leaves_layers_on_the_host():
    places = {
        "model.embed_tokens": 0,
        "model.layers": "cpu",
        "model.norm": 0,
        "model.rotary_emb": 0,
        "lm_head": 0,
    }
    options = {"dtype": torch.bfloat16, "quantize_a": None}
    found, expected = (
        logits(from_pretrained(folder("transformers-gpt-oss"), device_map=each, **options))
        for each in (places, 0)
    )
    assert distance(found, expected) < 0.01
