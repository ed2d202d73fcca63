"""vLLM's compiler traces the calls as operators."""

import checkpoints
import pytest
import torch
from helpers import cpu_kernel
from served import Served, assert_near, compiled, decode_and_multiply, expected, inputs
from vllm.compilation.caching import aot_compile_hash_factors

from gemmcore import Access

pytestmark = pytest.mark.usefixtures("one_rank")


@pytest.mark.parametrize(
    ("name", "options", "calls"),
    [
        ("gptqmodel-v1-act-order", {}, {"gemm": 4}),
        ("modelopt-int8-smoothquant", {}, {"gemm": 4}),
        ("modelopt-moe-nvfp4", {}, {"gemm": 3, "moe": 1}),
        ("transformers-gpt-oss", {}, {"gemm": 2, "moe": 1}),
    ],
)
def test_one_graph_of_operators_serves_every_number_of_tokens(name, options, calls):
    served = Served(checkpoints.folder(name), options)
    run, operators = compiled(served)
    for tokens in (5, 2, 7):
        torch.testing.assert_close(run(inputs(tokens=tokens)), served(inputs(tokens=tokens)))
    assert operators == calls


def test_inductor_matches_a_stock_model(tmp_path):
    name = "llmcompressor-moe-fp8"
    run, _ = compiled(Served(checkpoints.save_decoded(name, tmp_path)), "inductor")
    assert_near(run(inputs()), expected(checkpoints.decoded_model(name), inputs()))


def test_a_cached_graph_is_not_used_for_weights_in_another_layout(add_kernels):
    def key():
        return aot_compile_hash_factors(Served(checkpoints.folder("quark-mxfp4"), dtype="bfloat16").config)

    plain = key()
    assert key() == plain
    repacked = Access(layouts=("packed", "fragments"))
    add_kernels(cpu_kernel(launch=decode_and_multiply, formats=(("bf16", "mxfp4", "bf16"),), b=repacked))
    assert key() != plain
