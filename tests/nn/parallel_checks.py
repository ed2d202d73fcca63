"""What each of two ranks on gloo checks of the ecosystem's tools. test_sharded.py starts them."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from checkpoints import folder
from models import IDS, distance, logits, tiny
from torch.distributed.fsdp import fully_shard
from transformers.distributed import DistributedConfig

from gemmcore import SpecError
from gemmcore.nn import QuantizedWeight, convert, coverage, from_pretrained
from gemmcore.nn._sharded import local
from gemmcore.testing import simulate


def saved(model, path):
    if not dist.get_rank():
        path.mkdir()
    dist.barrier()
    model.save_pretrained(path)
    dist.barrier()
    return path


def elements(model):
    return sum(local(each).numel() for each in model.parameters())


def transformers_plans(root):
    """Tensor and expert parallelism, with a format given on loading, after it, or by the checkpoint."""
    plans = {"llama": {}, "qwen3_moe": {}, "gpt_oss": {"enable_expert_parallel": True}}
    for family, options in plans.items():
        path, split = (
            saved(tiny(family), root / family),
            {"distributed_config": DistributedConfig(tp_size=2, **options)},
        )
        for format in (None, "mxfp4", "int8"):
            whole = convert(tiny(family), format)
            stock = transformers.AutoModelForCausalLM.from_pretrained(path, **split)
            held = elements(stock)
            # transformers' own plan leaves most of Qwen3-MoE whole on each rank.
            assert held < 0.7 * elements(whole) or family == "qwen3_moe", family
            for sharded in (from_pretrained(path, format, **split), convert(stock, format)):
                assert elements(sharded) == held < elements(whole) and coverage(sharded).share > 0.95, family
                assert distance(logits(sharded), logits(whole)) < 1e-4, (family, format)
    source, options = folder("llmcompressor-fp8"), {"quantize_a": None, "dtype": torch.float32}
    sharded = from_pretrained(source, distributed_config=DistributedConfig(tp_size=2), **options)
    assert distance(logits(sharded), logits(from_pretrained(source, **options))) < 1e-4


def distributed_checkpoints(root):
    """Its loader fills the state dict in place, which must reach repacked weights too."""
    with simulate("gfx942"):
        first, second = (convert(torch.nn.Linear(256, 64).bfloat16(), "mxfp4") for _ in range(2))
        dist.broadcast(first.weight, 0)
        dcp.save(first.state_dict(), checkpoint_id=root / "dcp")
        dcp.load(second.state_dict(), checkpoint_id=root / "dcp")
        assert torch.equal(first.weight + 0, second.weight + 0)


def fsdp():
    dense, quantized = convert(tiny("llama")), convert(tiny("llama"), "int8")
    expected = logits(dense), logits(quantized)
    with pytest.raises(SpecError, match="ignored_params"):
        fully_shard(convert(tiny("llama"), "int8"))
    fully_shard(dense)
    fully_shard(
        quantized,
        ignored_params={each for each in quantized.parameters() if isinstance(each, QuantizedWeight)},
    )
    assert all(map(torch.equal, (logits(dense), logits(quantized)), expected))
    dense(IDS, labels=IDS).loss.backward()
    assert all(each.grad is not None for each in dense.parameters())


if __name__ == "__main__":
    dist.init_process_group("gloo")
    distributed_checkpoints(Path(sys.argv[1]))
    fsdp()
    transformers_plans(Path(sys.argv[1]))
    dist.destroy_process_group()
    print("checked")
