"""What each of two ranks on gloo checks. test_sharded.py starts them."""

import copy
import sys

import pytest
import torch
from helpers import integers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from gemmcore import GemmSpec, SpecError, quantize
from gemmcore.nn import convert
from gemmcore.nn._options import matrix_of
from gemmcore.testing import check_result, simulate

KINDS = [
    (None, None),
    ("mxfp4", None),
    ("int8", "row"),
    ("int4", "group64_bf16_zero"),
    ("nvfp4", "row"),
    ("nvfp4", "tensor"),
    ("mxfp8", None),
    *(("fp8_e4m3", each) for each in ("tensor", "row", "block", "group")),
]


def layer(n, k, seed=0):
    torch.manual_seed(seed)
    return nn.Linear(k, n).bfloat16()


def styles(**options):
    return (
        ColwiseParallel(output_layouts=Replicate(), **options),
        RowwiseParallel(input_layouts=Replicate(), **options),
    )


def each_way_gives_the_unsharded_result(mesh, kinds):
    x = integers(2, 3, 256)
    for format, scale in kinds:
        n = 256 if scale == "block" else 37  # which the ranks cannot share evenly
        dense = layer(n, 256)
        spec = GemmSpec(
            x, quantize(dense.weight, format, scale=scale) if format else dense.weight, dense.bias
        )
        for dim, style in enumerate(styles()):
            # Rank 0's weights count, as torch has it.
            first = parallelize_module(
                convert(layer(n, 256, mesh.get_rank()), format, scale=scale), mesh, style
            )
            second = convert(parallelize_module(layer(n, 256), mesh, style), format, scale=scale)
            loaded = parallelize_module(convert(layer(n, 256, 5), format, scale=scale), mesh, style)
            loaded.load_state_dict(first.state_dict())
            for sharded in (first, second, loaded, copy.deepcopy(first).to("cpu")):
                check_result(sharded(x) + 0, spec)
                assert sharded.weight.placements == (Shard(dim),) and sharded.format == format
            if format:
                assert matrix_of(first.weight).shape[dim] <= (dense.weight.shape[dim] + 1) // 2
                state = copy.deepcopy(loaded).state_dict()
                assert torch.equal(state["weight_scale"].float().full_tensor(), spec.b.scale.float())
                assert state["weight"].shape == spec.b.data.shape


def an_mlp_has_the_same_gradients_and_compiles(mesh):
    for format in (None, "mxfp4"):
        whole = convert(nn.Sequential(layer(128, 64), nn.ReLU(), layer(32, 128)).float(), format)
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        sharded = parallelize_module(copy.deepcopy(whole), mesh, plan)
        inputs = [integers(4, 64, dtype=torch.float32).requires_grad_() for _ in range(2)]
        results = [model(x) for model, x in zip((sharded, whole), inputs, strict=True)]
        for result in results:
            result.square().sum().backward()
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(x.grad for x in inputs))
        for ours, theirs in zip(sharded.parameters(), whole.parameters(), strict=True):
            torch.testing.assert_close(
                ours.grad if ours.grad is None else ours.grad.full_tensor(), theirs.grad
            )
        with torch.no_grad():
            compiled = torch.compile(sharded, fullgraph=True, backend="aot_eager")
            torch.testing.assert_close(compiled(inputs[0]), results[1])
        with torch.inference_mode():
            torch.testing.assert_close(sharded(inputs[0].detach()), results[1])


def a_cut_through_a_block_of_scales_is_refused(mesh):
    with pytest.raises(SpecError, match="cannot be cut to 0:48 along K"):
        parallelize_module(convert(layer(8, 96), "mxfp4"), mesh, RowwiseParallel())


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", world_size=2, rank=int(sys.argv[2]))
    ranks = init_device_mesh("cpu", (2,))
    each_way_gives_the_unsharded_result(ranks, KINDS)
    with simulate("gfx942"):  # where weights are repacked
        each_way_gives_the_unsharded_result(ranks, KINDS[1:2])
    an_mlp_has_the_same_gradients_and_compiles(ranks)
    a_cut_through_a_block_of_scales_is_refused(ranks)
    torch.distributed.destroy_process_group()
    print("checked")
