"""What vLLM hands to routed experts: ids of padding, and its activations."""

import checkpoints
import pytest
import torch
from served import Served, config_of, inputs
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers import activation as theirs

import gemmcore
from gemmcore.integrations.vllm.activations import activation_of

pytestmark = pytest.mark.usefixtures("one_rank")


def test_padding_adds_nothing():
    served = Served(checkpoints.folder("transformers-gpt-oss"))
    experts = served.mlp.experts.routed_experts
    ids = torch.tensor([[0, 3], [-1, -1], [2, -1]], dtype=torch.int32)
    x, weights = inputs(tokens=3), torch.full((3, 2), 0.5)
    wanted = experts.forward_modular(x, weights * (ids >= 0), ids.clamp(min=0))
    x[1] = torch.nan  # a padding token's values are left over from earlier steps
    torch.testing.assert_close(found := experts.forward_modular(x, weights, ids), wanted)
    assert found.any(1).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("settings", "make"),
    [
        (("silu", None, None, None), theirs.SiluAndMul),
        (("silu", 2.0, None, None), lambda: theirs.SiluAndMulWithClamp(2.0)),
        (("gelu", None, None, None), theirs.GeluAndMul),
        (("gelu_tanh", None, None, None), lambda: theirs.GeluAndMul("tanh")),
        (("swigluoai", None, None, None), theirs.SwigluOAIAndMul),
        (("swigluoai_uninterleave", 3.0, 1.5, 1.0), lambda: theirs.SiluAndMulWithClamp(3.0, 1.5, 1.0)),
        (("relu2_no_mul", None, None, None), theirs.ReLUSquaredActivation),
    ],
    ids=lambda each: each[0] if isinstance(each, tuple) else "",
)
def test_an_activation_is_vllms(settings, make):
    x = 5 * inputs()
    with set_current_vllm_config(config_of(checkpoints.folder("llmcompressor-moe-fp8"))):
        wanted = make().forward_native(x)
    found = gemmcore.run(gemmcore.GemmSpec(x, torch.eye(128), epilogue=activation_of(*settings)))
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("settings", [("situ", None, None, None), ("gelu", 2.0, None, None)], ids=str)
def test_any_other_is_refused(settings):
    with pytest.raises(gemmcore.SpecError, match=f"no activation {settings[0]}"):
        activation_of(*settings)
