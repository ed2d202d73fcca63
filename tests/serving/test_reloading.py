"""Weights are reloaded as RL loops do it, and stay at the addresses that captured graphs have."""

import checkpoints
import pytest
import torch
from served import Served, addresses, assert_near, expected, inputs, reload, rewritten, tensors_of
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gemmcore import SpecError

pytestmark = pytest.mark.usefixtures("one_rank")

CASES = [
    ("llmcompressor-w4a16", None),
    ("llmcompressor-mixed", None),
    ("gptqmodel-v1-act-order", None),
    ("modelopt-int8-smoothquant", None),
    ("modelopt-moe-nvfp4", None),
    ("transformers-moe-fp8-block", None),
    ("transformers-gpt-oss", None),
    ("llmcompressor-moe-w4a16-asym", {}),
    ("llmcompressor-moe-w4a16-asym", {"format": "int4", "group_size": 32}),
    ("transformers-gpt-oss", {"format": "mxfp4"}),
]
"""With options, the checkpoint is the float one that was decoded from it."""


def checkpoint(name, options, folder):
    return checkpoints.folder(name) if options is None else checkpoints.save_decoded(name, folder)


class Graph(TorchDispatchMode):
    """As a CUDA graph does, it runs the same operators again on the same memory, and none of the model."""

    def __init__(self, served, x):
        super().__init__()
        self._steps = []
        with self:
            self._results = served(x)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self._steps.append(
                (operator, tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {})), result)
            )
        return result

    def replay(self):
        for operator, (args, kwargs), result in self._steps:
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)
        return self._results


def other_values(key, tensor):
    if tensor.dim() > 1:
        return tensor.view(torch.uint8).roll(1, 0).view(tensor.dtype)
    return tensor * 2 if tensor.is_floating_point() else tensor


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_a_graph_from_before_a_reload_gives_the_new_results(name, options, mode, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    folder = checkpoint(name, options, tmp_path / "float")
    served = Served(rewritten(folder, tmp_path / "other", other_values), options or {})
    old, before, wanted = served(inputs()), addresses(served), Served(folder, options or {})(inputs())
    graph = Graph(served, inputs())
    reload(served, folder)
    assert addresses(served) == before
    for stale, *results, right in zip(old, served(inputs()), graph.replay(), wanted, strict=True):
        assert all(torch.equal(each, right) for each in results) and not torch.equal(stale, right)


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_a_model_that_starts_with_dummy_weights_takes_real_ones(name, options, tmp_path):
    folder = checkpoint(name, options, tmp_path)
    served = Served(folder, options or {}, load_format="dummy")
    assert all(each.isfinite().all() for each in served(inputs()))
    reload(served, folder)
    assert all(map(torch.equal, served(inputs()), Served(folder, options or {})(inputs())))


def test_an_update_that_graphs_could_not_follow_is_refused_and_changes_nothing(tmp_path):
    served = Served(folder := checkpoints.folder("llmcompressor-w4a16"))
    wider = rewritten(folder, tmp_path, lambda key, each: each.float() if "weight_scale" in key else each)
    with pytest.raises(SpecError, match=r"down_proj was loaded as .*bf16.* is now .*fp32"), served.running():
        served.model.load_weights(tensors_of(wider))
    assert_near(served(inputs()), expected(checkpoints.decoded_model("llmcompressor-w4a16"), inputs()))
