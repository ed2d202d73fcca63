"""What each of two ranks on gloo checks. test_parallel.py starts them, and reads their outcomes."""

import sys
from pathlib import Path

import checkpoints
import pytest
import torch
from served import (
    EXACT,
    IN_BF16,
    Served,
    assert_near,
    compiled,
    expected,
    inputs,
    methods,
    random_model,
    ranks,
    reload,
    rewritten,
    rounded,
    stock_model,
)
from vllm.model_executor.layers.fused_moe import RoutedExperts

import gemmcore
from gemmcore.testing import simulate

ACT_ORDER = "gptqmodel-v1-act-order"
WITH_EXPERTS = [name for name in checkpoints.NAMES if "moe" in name or "gpt-oss" in name]


def load(folder, split, options=EXACT, **arguments):
    arguments |= {"tensor_parallel_size": 2, "enable_expert_parallel": split == "experts"}
    served = Served(folder, options, **arguments)
    assert all(each.startswith("Gemmcore") for each in methods(served.model))
    for each in (each for each in served.model.modules() if isinstance(each, RoutedExperts)):
        assert each.local_num_experts == each.global_num_experts // (2 if split == "experts" else 1)
    return served


def quantised(scratch, split, name):
    served = load(checkpoints.folder(name), split)
    assert_near(served(inputs()), expected(checkpoints.decoded_model(name), inputs()))


def in_floats(scratch, split, name):
    folder = checkpoints.save_decoded(name, scratch)
    assert_near(load(folder, split)(inputs()), expected(stock_model(folder), inputs()))


def quantised_as_it_loads(scratch, split, name):
    folder, options = checkpoints.save_decoded(name, scratch / "float"), {"format": "int4", "group_size": 32}
    stock = rounded(folder, scratch / "rounded", **options)
    assert_near(load(folder, split, options)(inputs()), expected(stock, inputs()))


def with_one_kv_head(scratch, split, name):
    """Both ranks have all of it."""
    folder = random_model(name, scratch.parent / name, intermediate_size=64, num_key_value_heads=1)
    torch.distributed.barrier()  # transformers saves on the first rank only
    stock = rounded(folder, scratch / "rounded", format="mxfp4")
    assert_near(load(folder, split, {"format": "mxfp4"})(inputs()), expected(stock, inputs()))


def reloaded(scratch, split, name):
    served = load(folder := checkpoints.folder(name), split, load_format="dummy")
    reload(served, folder)
    assert_near(served(inputs()), expected(checkpoints.decoded_model(name), inputs()))


def under_compile(scratch, split, name):
    run, operators = compiled(load(checkpoints.folder(name), split))
    assert_near(run(inputs()), expected(checkpoints.decoded_model(name), inputs()))
    assert operators["gemm"] and operators["moe"] == (name in WITH_EXPERTS)


def simulated(scratch, split, name):
    x = inputs(torch.bfloat16)
    with simulate("gfx942") as simulation:
        served = load(checkpoints.folder(name), split, dtype="bfloat16")
        simulation.launches.clear()
        assert_near(served(x), expected(checkpoints.decoded_model(name), x), IN_BF16)
        assert len(simulation.launches) >= 2


def experts_with_act_order(scratch, split, name):
    """They run whole, but cannot be cut."""

    def scattered(key, tensor):
        return tensor.roll(5) if key.endswith("g_idx") else tensor

    folder = rewritten(checkpoints.folder(name), scratch / "ordered", scattered, desc_act=True)
    if split == "experts":
        stock = gemmcore.nn.from_pretrained(folder, dtype=torch.float32)
        assert_near(load(folder, split)(inputs()), expected(stock, inputs()))
    else:
        with pytest.raises(
            gemmcore.SpecError, match=r"neither gemmcore nor vLLM can run .*experts.*act-order"
        ):
            load(folder, split, dtype="bfloat16")


CASES = {
    f"{check.__name__}-{split}-{name}": (check, split, name)
    for check, splits, names in [
        (quantised, ["tensors"], checkpoints.NAMES),
        (quantised, ["experts"], WITH_EXPERTS),
        (in_floats, ["tensors", "experts"], ["llmcompressor-moe-w4a16-asym", "transformers-gpt-oss"]),
        (quantised_as_it_loads, ["tensors", "experts"], ["llmcompressor-moe-fp8"]),
        (quantised_as_it_loads, ["experts"], ["transformers-gpt-oss"]),
        (with_one_kv_head, ["tensors"], ["llama"]),
        (reloaded, ["tensors", "experts"], ["auto-round-moe-gptq", "transformers-gpt-oss"]),
        (under_compile, ["tensors", "experts"], ["auto-round-moe-awq"]),
        (simulated, ["tensors", "experts"], ["transformers-gpt-oss"]),
        (reloaded, ["tensors"], [ACT_ORDER]),
        (under_compile, ["tensors"], [ACT_ORDER]),
        (experts_with_act_order, ["tensors", "experts"], ["auto-round-moe-gptq"]),
    ]
    for split in splits
    for name in names
}


def main(folder, rank, cases):
    """A failure ends it: the ranks' collectives would be out of step from there on."""
    with ranks(rank, 2, folder / "store"):
        for case in cases:
            check, *arguments = CASES[case]
            (scratch := folder / f"{case}-{rank}").mkdir()
            check(scratch, *arguments)
            (scratch / "passed").touch()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
