"""HuggingFaceTB/SmolLM2-135M-Instruct: converted, and one layer with the activations of a real prompt.

It is downloaded. For the layer, GEMMCORE_TEST_LAYER may instead name a file from examples/capture_layer.py.
"""

import copy
import os

import pytest
import torch
from helpers import ROOT

import gemmcore
from gemmcore import GemmSpec
from gemmcore.cli.layer import load_layer
from gemmcore.testing import check_result

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(MODEL, "model.safetensors")
    except Exception as error:
        pytest.skip(f"{MODEL} cannot be downloaded, so this proves nothing: {error}")


@torch.no_grad()
def test_the_converted_model_answers_and_in_bf16_has_the_originals_logits(device):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    download()
    tokenizer, chat = (
        AutoTokenizer.from_pretrained(MODEL),
        [{"role": "user", "content": "What is the capital of France?"}],
    )
    prompt = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    ).to(device)
    original = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).to(device)
    theirs, exact = original(**prompt).logits, copy.deepcopy(original).float()(**prompt).logits
    for format in (None, "fp8_e4m3", "mxfp4"):
        model = gemmcore.nn.convert(copy.deepcopy(original), format)
        assert not any(type(each) is torch.nn.Linear for each in model.modules())
        assert model.lm_head.weight is model.get_input_embeddings().weight
        if format is None:  # rounding is what parts the original from the same model in fp32
            ours, rounding = model(**prompt).logits, (theirs - exact).norm()
            assert (ours - exact).norm() < 1.25 * rounding and (ours - theirs).norm() < 1.5 * rounding
        assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=7, do_sample=False)[0])


def test_the_demo_answers(cli, monkeypatch):
    download()
    monkeypatch.setattr("gemmcore.cli.answer.NEW_TOKENS", 7)
    status, text = cli("demo", "--prompt", "What is the capital of France?", "--format", "fp8")
    assert status == 0 and "Paris" in text


@pytest.fixture(scope="module")
def layer(python, tmp_path_factory):
    if not (path := os.environ.get("GEMMCORE_TEST_LAYER")):
        download()
        path = tmp_path_factory.mktemp("layer") / "layer.safetensors"
        python(ROOT / "examples/capture_layer.py", path)
    return load_layer(str(path), 11)


@pytest.mark.parametrize("dtype", ["bfloat16", "half"])
def test_a_real_layer_is_within_the_bound(layer, device, dtype):
    assert len(layer) == 7
    for matrix in layer:
        weight, inputs = (
            getattr(tensor.to(device, copy=True), dtype)() for tensor in (matrix.weight, matrix.inputs)
        )
        for b in (weight, gemmcore.prepare(weight)):
            for a in (inputs[-1:], inputs[:4], inputs[:16]):
                spec = GemmSpec(a, b)
                assert gemmcore.explain(spec).kernel.startswith(
                    "cuda." if device.type == "cuda" else "torch."
                )
                assert check_result(gemmcore.run(spec), spec) <= 1
