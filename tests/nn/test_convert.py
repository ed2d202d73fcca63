"""What `convert` reaches, and what it says of the rest."""

import copy
import logging

import pytest
import torch
from helpers import integers
from models import FAMILIES, IDS, distance, logits, tiny
from torch import nn

import gemmcore
from gemmcore import GemmWarning, dequantize, quantize
from gemmcore.nn import Experts, Linear, convert, coverage, warm_up


def decoded(family, format):
    """A stock model with the weights that the format leaves."""
    model = tiny(family)
    kept = {id(model.get_input_embeddings().weight)}
    for name, weight in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        kind = type(module).__name__
        if (
            weight.dim() > 1
            and "bias" not in name
            and id(weight) not in kept
            and kind.endswith(("Linear", "Conv1D", "Experts", "NaiveMoe"))
        ):
            values = (
                weight.data.mT if kind in ("Conv1D", "GptOssExperts", "Llama4TextExperts") else weight.data
            )
            values.copy_(dequantize(quantize(values, format)))
    return model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_a_family_is_reached_and_computes_the_same(family, format):
    model = convert(tiny(family), format)
    assert coverage(model).share > 0.99
    assert distance(logits(model), logits(decoded(family, format) if format else tiny(family))) < 1e-5
    other = convert(tiny(family, initializer_range=0.5).requires_grad_(False), format)
    for state in (tiny(family).state_dict(), model.state_dict()):  # in floats, it is the stock model's
        for each in other.parameters():
            each.zero_()
        other.load_state_dict(state)
        assert torch.equal(logits(other), logits(model))


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_a_family_on_a_gpu(family, format):
    on_cpu = convert(tiny(family, torch.bfloat16), format)
    assert distance(logits(copy.deepcopy(on_cpu).cuda()), logits(on_cpu)) < 0.05


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_experts_compile_whole_warm_up_and_pass_gradients_on(family):
    torch.compiler.reset()
    model, stock = convert(tiny(family), "int4"), decoded(family, "int4")
    warm_up(model, 20)
    expected = logits(model)
    assert distance(logits(torch.compile(model, fullgraph=True, backend="aot_eager")), expected) < 1e-5
    for each in (model, stock):
        each(IDS, labels=IDS).loss.backward()
    assert distance(*(each.get_input_embeddings().weight.grad for each in (model, stock))) < 1e-4


@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("gate", [False, True])
def test_a_layer_of_experts_is_a_call_of_moe(device, format, gate):
    activation = (
        gemmcore.gated(lambda gate, up: gate * up) if gate else gemmcore.elementwise(lambda up: up * up)
    )
    layer = Experts(4, 128, 256, True, device, torch.bfloat16, activation=activation, format=format)
    x, ids = integers(3, 128, device=device), torch.tensor([[0, 3], [2, -1], [1, 1]], device=device)
    shares, names = torch.rand(3, 2, device=device), ("gate_up_proj" if gate else "up_proj", "down_proj")
    weights = [getattr(each := getattr(layer, name), "prepared", each) for name in names]
    biases = {"gate_up_bias": getattr(layer, f"{names[0]}_bias"), "down_bias": layer.down_proj_bias}
    with torch.no_grad():
        expected = gemmcore.moe(x, *weights, ids, shares, activation=activation, **biases)
        assert torch.equal(layer(x, ids, shares), expected) and layer.format == format


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss"])
def test_a_filter_is_always_shown_a_linear_layer(family):
    seen = {}

    def narrow(name, layer):
        assert isinstance(layer, nn.Linear) and layer.weight.shape == (layer.out_features, layer.in_features)
        seen[name] = layer.in_features, layer.bias is not None
        return layer.in_features <= 128

    left = coverage(convert(tiny(family), "int8", filter=narrow)).left
    wide = "transformer.h.0.mlp.c_proj" if family == "gpt2" else "model.layers.0.mlp.experts.down_proj"
    assert seen[wide] == (512 if family == "gpt2" else 256, True)
    assert next(each for name, each in left.items() if name.startswith(wide)).reason == "it was not chosen"


class Plain(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Clamped(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(max=1e9)


class Dropping(nn.Linear):
    def forward(self, x):
        return super().forward(nn.functional.dropout(x, training=self.training))


class WithMethod(nn.Linear):
    def norm(self):
        return self.weight.norm()


def test_a_subclass_is_converted_if_it_only_multiplies_and_the_rest_is_reported(caplog):
    kinds = Plain, Clamped, Dropping, WithMethod
    model = nn.Sequential(*(kind(32, 32) for kind in kinds), nn.MultiheadAttention(32, 1)).eval()
    with pytest.warns(
        GemmWarning, match=r"(?s)converted 12.5% of the 8,192.*Clamped does more than multiply"
    ):
        convert(model, "int8")
    assert [type(each) for each in model[:4]] == [Linear, *kinds[1:]]
    assert "never calls it" in coverage(model).left["4.out_proj.weight"].reason
    with caplog.at_level(logging.INFO, "gemmcore"):
        convert(tiny("llama"), "mxfp4", filter=lambda *_: False)
        convert(tiny("qwen3_moe", moe_intermediate_size=8), "mxfp4")
    quiet, loud = (each for each in caplog.records if "converted" in each.message)
    assert (quiet.levelname, loud.levelname) == ("INFO", "WARNING")
    assert "left model.layers.*.mlp.experts.down_proj (5.8%): x has K = 8" in loud.message


def test_hooks_can_be_removed_and_a_compiled_layer_runs_its_new_weights():
    torch.compiler.reset()
    model, x, seen = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), torch.ones(32), []
    expected = convert(copy.deepcopy(model), "mxfp4")(x)
    handle = model[0].register_forward_hook(lambda *_: seen.append("call"))
    model[0].register_load_state_dict_pre_hook(lambda layer, *_: seen.append(type(layer)))
    model[1].compile(backend="eager")
    model(x)
    assert torch.equal(convert(model, "mxfp4")(x), expected) and model[1]._compiled_call_impl
    handle.remove()
    model(x)
    model.load_state_dict(model.state_dict())
    assert seen == ["call", "call", Linear]


def test_converting_again_says_so_if_it_ends_the_quantising_of_activations():
    model = convert(torch.nn.Sequential(torch.nn.Linear(128, 8)), "fp8", quantize_a="fp8")
    assert convert(model, quantize_a="fp8", batch_invariant=True)[0].quantize_a == "fp8_e4m3"
    with pytest.warns(GemmWarning, match="such as 0, will no longer quantise their activations"):
        assert convert(model, batch_invariant=True)[0].quantize_a is None
