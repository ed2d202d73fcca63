"""A layer of HuggingFaceTB/SmolLM2-135M-Instruct, with the activations of a real prompt.

It is downloaded, unless GEMMCORE_TEST_LAYER names a file from examples/capture_layer.py.
"""

import os

import pytest
from conftest import ROOT

import gemmcore
from gemmcore import GemmSpec
from gemmcore.cli.checkpoint import load_layer
from gemmcore.testing import check_result

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def layer(python, tmp_path_factory):
    if not (path := os.environ.get("GEMMCORE_TEST_LAYER")):
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download(MODEL, "model.safetensors")
        except Exception as error:
            pytest.skip(f"{MODEL} cannot be downloaded, so this proves nothing: {error}")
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
