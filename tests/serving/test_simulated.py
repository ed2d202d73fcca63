"""The same blocks on the ROCm kernels, in the simulator."""

import checkpoints
import pytest
import torch
from served import (
    IN_BF16,
    Served,
    addresses,
    assert_near,
    compiled,
    expected,
    inputs,
    reload,
    stock_model,
)

from gemmcore.testing import simulate

pytestmark = pytest.mark.usefixtures("one_rank")


@pytest.mark.parametrize(
    ("name", "is_quantized"),
    [("llmcompressor-moe-fp8", False), ("quark-mxfp4", True), ("transformers-gpt-oss", True)],
)
def test_the_blocks_match_a_stock_model_eagerly_and_compiled(name, is_quantized, tmp_path, log):
    x, floats = inputs(torch.bfloat16), checkpoints.save_decoded(name, tmp_path, torch.bfloat16)
    with simulate("gfx942") as simulation:
        served = Served(checkpoints.folder(name) if is_quantized else floats, dtype="bfloat16")
        assert " rocm." in log.text
        for run in (served, compiled(served)[0]):
            simulation.launches.clear()
            assert_near(run(x), expected(stock_model(floats), x), IN_BF16)
            assert len(simulation.launches) >= 2


def test_repacked_weights_are_reloaded_in_place(tmp_path):
    x, folder = inputs(torch.bfloat16), checkpoints.folder(name := "quark-mxfp4")
    with simulate("gfx942"):
        served = Served(folder, dtype="bfloat16", load_format="dummy")
        before = addresses(served)
        reload(served, folder)
        assert addresses(served) == before
        assert_near(served(x), expected(checkpoints.decoded_model(name), x), IN_BF16)
