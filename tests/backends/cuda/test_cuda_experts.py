"""The steps of a MoE layer that the CUDA kernels fuse, on inputs at which that could change a result."""

import math

import pytest
import torch
from expert_layers import RECIPES, normal

import gemmcore
from gemmcore import MoeSpec
from gemmcore.backends.cuda.kernels.moe.grouped import MAX_STEP_PAIRS
from gemmcore.testing import check_result

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("hidden", "width"), [(160, 96), (2080, 768)])
def test_few_tokens_are_quantised_in_groups_as_the_quantiser_does(dtype, hidden, width):
    x = normal(5, hidden, dtype=dtype, device="cuda")
    x[1, :128], x[2, -1], x[3, 7], x[4, -32:] = 0, math.nan, math.inf, x[4, -32:] * 2.0**-12
    routing = torch.arange(10, device="cuda").view(5, 2) % 3, torch.full((5, 2), 0.5, device="cuda")
    options = {"quantize_a": "fp8", "a_scale": "group", "kernel": "cuda.gemv_moe"}
    weights = (
        RECIPES["fp8 blocks"](normal(3, n, k, scale=k**-0.5, dtype=dtype, device="cuda"))
        for n, k in ((2 * width, hidden), (hidden, width))
    )
    result = gemmcore.run(spec := MoeSpec(x, *weights, *routing, **options))
    assert result.isnan().all(1).tolist() == [False, False, True, True, False]
    check_result(result, spec)


@pytest.mark.parametrize("kernel", ["cuda.hopper_moe", "cuda.tiled_moe"])
@pytest.mark.parametrize("quantize_a", [None, "fp8"])
def test_more_pairs_than_one_sort_takes_go_in_steps(kernel, quantize_a):
    top_k, experts, hidden = 16, 3, 128
    tokens = MAX_STEP_PAIRS // top_k + 77
    ids = torch.randint(-1, experts + 1, (tokens, top_k), device="cuda")
    x, shares = normal(tokens, hidden, device="cuda"), torch.rand(ids.shape, device="cuda")
    convert = RECIPES["fp8 blocks"] if quantize_a else lambda weight: weight
    weights = [convert(normal(experts, n, hidden, scale=0.1, device="cuda")) for n in (2 * hidden, hidden)]
    options = {"quantize_a": quantize_a, "a_scale": "group"} if quantize_a else {}
    result = gemmcore.run(MoeSpec(x, *weights, ids, shares, kernel=kernel, **options))
    some = torch.arange(tokens - 1, -1, -37, device="cuda")
    check_result(result[some], MoeSpec(x[some], *weights, ids[some], shares[some], kernel=kernel, **options))
