"""from_pretrained, on the real producers' checkpoints and on float ones."""

import contextlib
import json
import shutil
import warnings

import pytest
import torch
from checkpoints import NAMES, decoded_model, folder
from helpers import sampled
from models import FAMILIES, distance, logits, tiny
from safetensors.torch import load_file, save_file

from gemmcore import GemmWarning, SpecError
from gemmcore._base.errors import forget_warnings
from gemmcore.nn import QuantizedWeight, convert, coverage, from_pretrained
from gemmcore.testing import simulate

pytestmark = pytest.mark.filterwarnings("ignore:the model does not run quite")
ROUNDING = 0.03
"""Between logits in bf16 and in fp32. A wrong scale or order of rows gives about 1."""


@contextlib.contextmanager
def edited(name, tmp_path):
    """A copy of a checkpoint, with its tensors and its config to change."""
    shutil.copytree(folder(name), tmp_path, dirs_exist_ok=True)
    tensors, config = (
        load_file(folder(name) / "model.safetensors"),
        json.loads((tmp_path / "config.json").read_text()),
    )
    yield tensors, config
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("name", NAMES)
def test_a_producers_checkpoint_gives_the_logits_of_its_decoded_weights(name):
    model = from_pretrained(folder(name), quantize_a=None, dtype=torch.float32)
    assert distance(logits(model), expected := logits(decoded_model(name))) < 1e-5
    assert coverage(model).share > 0.95 and any(type(each) is QuantizedWeight for each in model.parameters())
    assert distance(logits(from_pretrained(folder(name), dtype=torch.float32)), expected) < 0.3


@pytest.mark.parametrize("name", sampled(NAMES, "auto-round-awq", "transformers-gpt-oss"))
def test_so_it_does_in_the_simulator(name):
    with simulate("gfx942") as simulation:
        found = logits(from_pretrained(folder(name), quantize_a=None, dtype=torch.bfloat16))
    assert simulation.launches and distance(found, logits(decoded_model(name))) < ROUNDING


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:gemmcore has no fast kernel")
@pytest.mark.parametrize("name", NAMES)
def test_so_it_does_on_a_gpu(name):
    expected = logits(decoded_model(name))
    for quantize_a, tolerance in ((None, ROUNDING), ("checkpoint", 0.3)):
        model = from_pretrained(folder(name), quantize_a=quantize_a, dtype=torch.bfloat16, device_map="cuda")
        assert distance(logits(model), expected) < tolerance


@pytest.mark.parametrize(
    ("name", "dtype"), [("llmcompressor-fp8", torch.float32), ("llmcompressor-mixed", torch.bfloat16)]
)
def test_the_activations_recipe_is_the_one_that_the_producers_own_package_runs(name, dtype):
    from transformers import AutoModelForCausalLM

    theirs = logits(AutoModelForCausalLM.from_pretrained(folder(name), dtype=dtype))
    followed, weight_only = (
        distance(logits(from_pretrained(folder(name), dtype=dtype, quantize_a=each)), theirs)
        for each in ("checkpoint", None)
    )
    assert followed < weight_only / 2


def test_another_recipe_is_said_once():
    forget_warnings()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            model = from_pretrained(folder("llmcompressor-moe-nvfp4"))
    said = [str(each.message) for each in caught if each.category is GemmWarning]
    assert len(said) == 1 and "scaled per token" in said[0]
    assert model(torch.tensor([[1, 2]])).logits.isfinite().all()  # outside no_grad


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("format", [None, "int4"])
def test_a_float_checkpoint_is_quantised_as_convert_would(family, format, tmp_path):
    (model := tiny(family, torch.bfloat16)).save_pretrained(tmp_path)
    expected, loaded = (
        convert(type(model).from_pretrained(tmp_path), format),
        from_pretrained(tmp_path, format),
    )
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert torch.equal(logits(loaded), logits(expected))


def test_only_one_layer_is_ever_in_floats(tmp_path, monkeypatch):
    from gemmcore.nn._transformers.loading import Quantizer

    tiny("mixtral", num_hidden_layers=3).save_pretrained(tmp_path)
    quantize, held = Quantizer.quantize, []

    def watching(quantizer, *arguments):
        floats = [
            key
            for key, each in quantizer.model.named_parameters()
            if key in quantizer.sites and not each.is_meta and type(each) is not QuantizedWeight
        ]
        held.append(floats)
        quantize(quantizer, *arguments)

    monkeypatch.setattr(Quantizer, "quantize", watching)
    from_pretrained(tmp_path, "fp8", device_map="auto")
    assert len(held) == 3 * 6 + 1 and not any(held)


def test_a_device_map_counts_the_quantised_size(tmp_path):
    size = (folder("auto-round-gptq") / "model.safetensors").stat().st_size
    model = from_pretrained(folder("auto-round-gptq"), device_map="auto", max_memory={"cpu": 2 * size})
    assert model.device.type == "cpu"
    with pytest.raises(SpecError, match="cannot be offloaded to disk"):
        from_pretrained(
            folder("auto-round-gptq"), device_map={"model": "disk", "lm_head": "cpu"}, offload_folder=tmp_path
        )


LAYER = "model.layers.0.mlp.down_proj"
EXPERT = "experts.1.up_proj"


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (
            "llmcompressor-fp8",
            lambda t, c: t.update({f"{LAYER}.input_rotation": torch.ones(4)}),
            "input_rotation",
        ),
        ("llmcompressor-fp8", lambda t, c: t.update({f"{LAYER}.bias": torch.ones(128)}), "has no place"),
        ("llmcompressor-fp8", lambda t, c: c.update(intermediate_size=32), "but the model's is"),
        ("llmcompressor-fp8", lambda t, c: c.update(mlp_bias=True), "lacks .*bias"),
        ("auto-round-gptq", lambda t, c: t.pop(f"{LAYER}.scales"), "scales is missing"),
        ("auto-round-gptq", lambda t, c: c["quantization_config"].update(bits=3), "3-bit"),
        ("auto-round-gptq", lambda t, c: c["quantization_config"].update(quant_method="bitsandbytes"), "NF4"),
        (
            "llmcompressor-moe-fp8",
            lambda t, c: [t.pop(key) for key in list(t) if EXPERT in key],
            "expert 1's up",
        ),
    ],
)
def test_what_cannot_be_honoured_is_named(name, change, cause, tmp_path):
    with edited(name, tmp_path) as (tensors, config):
        change(tensors, config)
    with pytest.raises(SpecError, match=cause):
        from_pretrained(tmp_path)


def test_old_files_keep_their_config_apart_and_store_biases_of_zero(tmp_path):
    with edited("auto-round-gptq", tmp_path) as (tensors, config):
        (tmp_path / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
        tensors[f"{LAYER}.bias"] = torch.zeros(128)
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(from_pretrained(folder("auto-round-gptq"))))


def test_a_layer_that_the_filter_leaves_is_decoded():
    name = "modelopt-int8-smoothquant"
    options = {"quantize_a": None, "dtype": torch.float32}
    model = from_pretrained(folder(name), filter=lambda name, layer: name != LAYER, **options)
    assert type(model.get_submodule(LAYER)) is torch.nn.Linear
    assert distance(logits(model), logits(decoded_model(name))) < 1e-5


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((folder("llmcompressor-fp8"), "int4"), "quantised already"),
        ((folder("llmcompressor-fp8") / "config.json",), "give the checkpoint's folder"),
        (("./no/such/folder",), "there is no folder"),
        ((folder("llmcompressor-fp8"), "int3"), "format is 'int3'"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(SpecError, match=cause):
        from_pretrained(*arguments)
