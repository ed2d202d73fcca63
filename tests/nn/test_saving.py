"""save_pretrained: gemmcore loads the same bits back, and transformers alone loads them rightly or raises."""

import json
import pickle

import pytest
import torch
from checkpoints import NAMES, folder
from models import distance, logits, tiny
from transformers import AutoModelForCausalLM

import gemmcore
from gemmcore import SpecError
from gemmcore.nn import convert, from_pretrained
from gemmcore.testing import simulate

pytestmark = pytest.mark.filterwarnings("ignore:the model does not run quite")
THEIRS, OURS = "compressed-tensors", "gemmcore"
STATIC = torch.tensor(0.02)
RECIPES = {
    "fp8": ({"format": "fp8"}, THEIRS),
    "fp8-tensor": ({"format": "fp8", "scale": "tensor", "quantize_a": "fp8", "a_scale": STATIC}, THEIRS),
    "fp8-block": ({"format": "fp8", "scale": "block", "quantize_a": "fp8", "a_scale": "group"}, THEIRS),
    "fp8-group": ({"format": "fp8", "scale": "group"}, THEIRS),
    "w8a16": ({"format": "int8"}, THEIRS),
    "w8a8": ({"format": "int8", "quantize_a": "int8"}, THEIRS),
    "int8-zero": ({"format": "int8", "group_size": 64, "zero_point": True}, THEIRS),
    "int4": ({"format": "int4"}, THEIRS),
    "int4-zero": ({"format": "int4", "group_size": 32, "zero_point": True}, THEIRS),
    "int4-row": ({"format": "int4", "group_size": -1}, THEIRS),
    "mxfp4": ({"format": "mxfp4"}, THEIRS),
    "mxfp8": ({"format": "mxfp8", "quantize_a": "mxfp8"}, THEIRS),
    "nvfp4-tensor": ({"format": "nvfp4", "scale": "tensor"}, THEIRS),
    "nvfp4-row": ({"format": "nvfp4"}, OURS),
    "fnuz": ({"format": "fp8_e4m3fnuz", "quantize_a": "fp8_e4m3fnuz", "a_scale": STATIC}, OURS),
}


def round_trip(model, path):
    """The format that it was saved in."""
    model.save_pretrained(path)
    expected, loaded = logits(model), from_pretrained(path)
    assert torch.equal(logits(loaded), expected)
    for own, other in zip(model.parameters(), loaded.parameters(), strict=True):
        assert type(own) is type(other) and torch.equal(own + 0, other + 0)
    method = json.loads((path / "config.json").read_text())["quantization_config"]["quant_method"]
    try:
        theirs = logits(AutoModelForCausalLM.from_pretrained(path))
    except Exception:
        assert method == OURS or model.config.model_type not in ("llama", "gemma3_text")
    else:  # it keeps scales in the model's type, so it may round activations to other four-bit codes
        activations = distance(logits(from_pretrained(path, quantize_a=None)), expected)
        assert method == THEIRS and distance(theirs, expected) < max(0.1, activations)
    return method


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe(recipe, family, tmp_path):
    options, method = RECIPES[recipe]
    method = OURS if (options["format"], family) == ("nvfp4", "mixtral") else method
    assert round_trip(convert(tiny(family, torch.bfloat16, hidden_size=256), **options), tmp_path) == method


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("qwen3_moe", THEIRS),
        ("deepseek_v3", THEIRS),
        ("llama4_text", THEIRS),
        ("gemma3_text", THEIRS),
        ("falcon", THEIRS),
        ("gpt_oss", OURS),
        ("gpt2", OURS),
    ],
)
def test_each_family(family, method, tmp_path):
    assert round_trip(convert(tiny(family, torch.bfloat16), "int4", zero_point=True), tmp_path) == method


@pytest.mark.parametrize("name", NAMES)
def test_each_producers_checkpoint(name, tmp_path):
    round_trip(from_pretrained(folder(name)), tmp_path)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_mixed_formats_and_layers_in_floats(family, tmp_path):
    model = tiny(family, torch.bfloat16, num_hidden_layers=2)
    convert(model, "fp8", filter=lambda name, layer: "q_proj" in name)
    convert(model, "int4", filter=lambda name, layer: "layers.1.mlp" in name)
    assert round_trip(convert(model), tmp_path) == (THEIRS if family == "llama" else OURS)


@pytest.mark.parametrize(("recipe", "method"), [("fp8", THEIRS), ("w8a8", OURS), ("mxfp4", OURS)])
def test_experts_that_stay_in_floats(recipe, method, tmp_path):
    model = convert(tiny("mixtral", torch.bfloat16))
    convert(model, filter=lambda name, layer: "attn" in name, **RECIPES[recipe][0])
    assert round_trip(model, tmp_path) == method


def test_transformers_refuses_gemmcores_format_where_gemmcore_is_not_imported(python, tmp_path):
    convert(tiny("gpt_oss"), "mxfp4", filter=lambda name, layer: "experts" in name).save_pretrained(
        tmp_path / "a"
    )
    convert(tiny("llama"), "fp8_e4m3fnuz").save_pretrained(tmp_path / "b")
    script = (
        "import sys, pytest, transformers\n"
        "for path in sys.argv[1:]:\n"
        "    pytest.raises(RuntimeError, transformers.AutoModelForCausalLM.from_pretrained, path)"
    )
    python("-c", script, tmp_path / "a", tmp_path / "b")
    assert gemmcore.load_weight(tmp_path / "b", "lm_head").format == "fp8_e4m3fnuz"


def test_a_later_version_of_the_format_is_refused(tmp_path):
    convert(tiny("gpt2"), "int8").save_pretrained(tmp_path)
    (config := tmp_path / "config.json").write_text(
        config.read_text().replace('"version": 1', '"version": 2')
    )
    with pytest.raises(SpecError, match="update gemmcore"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss", "llama4_text"])
def test_a_model_in_floats_is_saved_as_it_was(family, tmp_path):
    convert(tiny(family)).save_pretrained(tmp_path)
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(tiny(family)))


def test_a_repacked_and_pickled_model_is_saved_in_the_plain_layout(tmp_path):
    with simulate("gfx942"):
        model = pickle.loads(pickle.dumps(convert(tiny("llama", torch.bfloat16), "mxfp4")))
        model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert torch.equal(
        logits(from_pretrained(tmp_path)), logits(convert(tiny("llama", torch.bfloat16), "mxfp4"))
    )


def test_a_model_of_which_only_a_part_was_converted_is_not_saved_wrongly(tmp_path):
    convert((model := tiny("llama")).model.layers, "fp8")
    with pytest.raises(SpecError, match="only a part of this model"):
        model.save_pretrained(tmp_path)
    assert round_trip(convert(model, filter=lambda *_: False), tmp_path) == THEIRS
