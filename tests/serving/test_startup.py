"""The entry point, and what happens between loading and serving."""

import logging
import pickle
import re
import shlex

import checkpoints
import pytest
import torch
from helpers import ROOT, cpu_kernel
from served import MAX_TOKENS, Served, config_of, decode_and_multiply, inputs, rewritten
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

import gemmcore
from gemmcore.integrations.vllm.config import GemmcoreConfig
from gemmcore.integrations.vllm.options import Options

pytestmark = pytest.mark.usefixtures("one_rank")

DOWN = "model.layers.0.mlp.down_proj"


def test_the_entry_point_adds_a_name_and_imports_nothing_else(python, tmp_path):
    script = """
import sys
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.plugins import load_general_plugins
load_general_plugins()
print("found:", "gemmcore" in QUANTIZATION_METHODS, *(name for name in sys.modules if "gemmcore" in name))
"""
    assert "found: True gemmcore_vllm\n" in python("-c", script, checkout=False, cwd=tmp_path).stdout


def test_it_claims_no_checkpoint_unless_it_is_asked():
    config = config_of(checkpoints.folder("llmcompressor-w4a16"), quantization=None, dtype="bfloat16")
    assert config.quant_config.get_name() == "compressed-tensors"


def test_another_version_of_vllm_is_an_error_only_for_those_who_ask(monkeypatch):
    monkeypatch.setattr("gemmcore_vllm.KNOWN_VERSIONS", ("0.34",))
    folder = checkpoints.folder("llmcompressor-w4a16")
    assert not isinstance(config_of(folder, quantization=None, dtype="bfloat16").quant_config, GemmcoreConfig)
    with pytest.raises(gemmcore.BackendUnavailableError, match=r"needs vLLM 0\.34, and this is vLLM 0\.35"):
        config_of(folder)


def test_the_config_reaches_a_worker_by_pickle():
    config = config_of(checkpoints.folder("quark-mixed")).quant_config
    assert pickle.loads(pickle.dumps(config))._sources.source(DOWN).layout.recipe.format == "nvfp4"


def test_the_commands_on_the_page_parse():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    lines = re.findall(r"^vllm serve (.*)", (ROOT / "docs/serving.md").read_text("utf-8"), re.M)
    parsed = [parser.parse_args(["--model", *shlex.split(line)]) for line in lines]
    assert {each.quantization for each in parsed} == {"gemmcore"}
    assert {Options.of(each.additional_config).format for each in parsed} == {None, "int4"}


def test_the_summary_names_the_kernels(log):
    Served(checkpoints.folder("auto-round-moe-gptq"))
    assert log.text.count("gemmcore runs") == 1 and "leaves 0 to vLLM" in log.text
    assert "1 × [256, 128] in int4 group32_fp16: torch.matmul at M = 1, torch.matmul at M = 8" in log.text
    assert "1 × 4 experts of [128, 128] in int4 group32_fp16" in log.text


@pytest.mark.parametrize("name", ["auto-round-gptq", "modelopt-nvfp4"])
def test_vllm_warns_only_of_the_tensors_that_it_does_cast(name, caplog, monkeypatch, tmp_path):
    def wider_norm(key, tensor):
        return tensor.float() if key == "model.norm.weight" else tensor

    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    Served(rewritten(checkpoints.folder(name), tmp_path, wider_norm), dtype="bfloat16")
    (warning,) = (each for each in caplog.messages if "Attempted to load weight" in each)
    assert "norm.weight" in warning


def test_every_number_of_tokens_is_warmed_up_as_the_model_loads(add_kernels):
    built = set()

    def build(problem, target):
        built.add((problem.m, problem.n, problem.k))
        return decode_and_multiply

    add_kernels(cpu_kernel(build=build, formats=(("bf16", "mxfp4", "bf16"),)))
    Served(checkpoints.folder("quark-mxfp4"), dtype="bfloat16")
    assert built == {(m, n, 128) for m in range(1, MAX_TOKENS + 1) for n in (128, 256)}


def test_vllms_batch_invariant_mode_sets_ours(monkeypatch, log):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    served = Served(checkpoints.folder("llmcompressor-moe-w4a16-asym"), dtype="bfloat16")
    lines = [line for line in log.text.splitlines() if " at M = " in line]
    assert len(lines) > 2 and all("batch-invariant" in line for line in lines)
    x = inputs(torch.bfloat16)
    assert all(torch.equal(many[:1], one) for many, one in zip(served(x), served(x[:1]), strict=True))
