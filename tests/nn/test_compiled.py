"""A compiled quantised layer reads a mirror of its parameters, which must follow every change to them."""

import copy
import io
import pickle

import pytest
import torch
from torch.func import functional_call

import gemmcore
from gemmcore.nn import Experts, Linear

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch._dynamo")


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def layer_of(seed, format="int4"):
    torch.manual_seed(seed)
    return Linear(128, 32, format=format, dtype=torch.bfloat16)


def tokens():
    return torch.randn(3, 128, generator=torch.Generator().manual_seed(0)).bfloat16()


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | options)


def inputs_of(function, *arguments, **options):
    seen = []
    compiled(function, backend=lambda graph, inputs: seen.extend(inputs) or graph, **options)(*arguments)
    return seen


def through_a_file(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layer_of(0),
        lambda: gemmcore.nn.convert(torch.nn.Linear(128, 32, dtype=torch.bfloat16), "fp8"),
        lambda: copy.deepcopy(layer_of(0)),
        lambda: through_a_file(layer_of(0)),
        lambda: layer_of(0).half().bfloat16(),
    ],
    ids=["made", "converted", "copied", "loaded", "cast"],
)
def test_the_graph_takes_only_ordinary_parameters(make):
    tensors = [each for each in inputs_of(make(), tokens(), dynamic=True) if isinstance(each, torch.Tensor)]
    assert [type(each) for each in tensors].count(torch.nn.Parameter) == len(tensors) - 1 == 3


def test_so_does_that_of_experts():
    layer = Experts(2, 128, 128, bias=True, dtype=torch.bfloat16, format="mxfp4")
    arguments = tokens(), torch.tensor([[0], [1], [1]]), torch.ones(3, 1)
    assert {type(each) for each in inputs_of(layer, *arguments)} == {torch.Tensor, torch.nn.Parameter}
    assert torch.equal(compiled(layer)(*arguments), layer(*arguments))


CHANGES = {
    "attribute": lambda layer, new: setattr(layer, "weight", new.weight),
    "item": lambda layer, new: layer._parameters.__setitem__("weight", new.weight),
    "update": lambda layer, new: layer._parameters.update(bias=new.bias),
    "table": lambda layer, new: vars(layer).update(_parameters=dict(new._parameters)),
    "data": lambda layer, new: setattr(layer.weight, "data", new.weight),
    "copy": lambda layer, new: layer.weight.copy_(new.weight),
    "edit": lambda layer, new: layer.weight.mul_(2),
    "assigned": lambda layer, new: layer.load_state_dict(new.state_dict(), assign=True),
    "swapped": lambda layer, new: torch.utils.swap_tensors(layer.weight, new.weight),
    "dense": lambda layer, new: setattr(layer, "weight", layer_of(1, None).weight),
    "format": lambda layer, new: setattr(layer.weight, "data", layer_of(1, "fp8").weight),
    "no bias": lambda layer, new: setattr(layer, "bias", None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_compiled_call_follows_a_change(change):
    layer, x = layer_of(0), tokens()
    fast = compiled(layer, backend="eager")
    before = fast(x)
    CHANGES[change](layer, layer_of(1))
    assert torch.equal(fast(x), layer(x)) and not torch.equal(layer(x), before)


def test_functional_call_around_and_within_a_compiled_function():
    layer, other, x = layer_of(0), layer_of(1), tokens()
    given = dict(other.named_parameters())
    assert torch.equal(compiled(lambda: functional_call(layer, given, x))(), other(x))
    expected = layer(x)
    layer.compile(backend="eager", fullgraph=True)
    assert torch.equal(layer(x), expected)
    assert torch.equal(functional_call(layer, given, x), other(x))
    assert torch.equal(layer(x), expected)


def test_compiled_code_can_read_the_weight_and_use_autocast():
    layer, x = layer_of(0), tokens().float()

    def function():
        with torch.autocast("cpu", torch.bfloat16):
            return layer(x) + layer(x.to(layer.weight.dtype)) + next(layer.parameters()).shape[0]

    assert torch.equal(compiled(function)(), function())


@pytest.mark.parametrize("part", [lambda weight: weight, lambda weight: weight.data], ids=["whole", "data"])
def test_a_write_in_compiled_code_comes_between_the_calls_around_it(part):
    def function(layer):
        before = layer(x)
        part(layer.weight).mul_(2)
        return torch.stack([before, layer(x)])

    x = tokens()
    assert torch.equal(compiled(function, fullgraph=False)(layer_of(0)), function(layer_of(0)))


def test_compiled_code_can_read_a_view_of_the_weight_but_not_write_one():
    layer, x = layer_of(0), tokens()
    assert torch.equal(compiled(lambda: x @ layer.weight.T)(), x @ layer.weight.T)
    with pytest.raises(Exception, match="cannot write to a view"):
        compiled(lambda: layer.weight[0].mul_(2), fullgraph=False)()
    compiled(lambda: layer.weight.__setitem__(0, 0), fullgraph=False)()
    assert not layer.weight[0].any()


def test_the_mirror_is_never_stored():
    assert b"_mirror" not in pickle.dumps(layer_of(0))
