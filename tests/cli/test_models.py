"""A model's config.json on the command line."""

import json

import pytest
import torch
from helpers import ROOT

import gemmcore
from gemmcore.bench.report import Report

LLAMA = ROOT / "tests/data/llama-3-8b.json"
TINY = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture
def shapes(cli):
    def of(config, *arguments):
        status, text = cli("explain", "--config", config, "--tokens", 1, "--json", *arguments)
        assert status == 0, text
        return {row["layer"]: (row["problem"]["n"], row["problem"]["k"]) for row in json.loads(text)}

    return of


def test_llamas_layers_for_each_number_of_ranks(shapes):
    assert shapes(LLAMA) == {
        "qkv": (6144, 4096),
        "attention output": (4096, 4096),
        "gate-up": (28672, 4096),
        "down": (4096, 14336),
        "head": (128256, 4096),
    }
    assert list(shapes(LLAMA, "--tp", 4).values()) == [
        (1536, 4096),
        (4096, 1024),
        (7168, 4096),
        (4096, 3584),
        (32064, 4096),
    ]
    assert shapes(LLAMA, "--tp", 16)["qkv"] == (256 + 2 * 128, 4096)  # each head of keys is on two ranks


SMALL = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "vocab_size": 300,
    "intermediate_size": 96,
}
LATENT = {"q_lora_rank": 40, "kv_lora_rank": 24, "moe_intermediate_size": 48, "n_routed_experts": 8}


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"num_key_value_heads": 2}),
        ("qwen3", {"num_key_value_heads": 1, "head_dim": 24}),
        ("phi3", {"num_key_value_heads": 2, "pad_token_id": 0}),
        ("gpt_neox", {}),
        ("mixtral", {"num_key_value_heads": 2}),
        ("qwen2_moe", {"num_key_value_heads": 2, "moe_intermediate_size": 48}),
        ("deepseek_v3", LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 1}),
    ],
)
def test_the_shapes_are_those_of_transformers_own_model(shapes, tmp_path, family, fields):
    import transformers

    config = transformers.AutoConfig.for_model(family, bos_token_id=0, eos_token_id=0, **SMALL | fields)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    real = {tuple(each.shape[-2:]) for each in model.parameters() if each.dim() > 1 and each.shape[-2] > 1}
    fused, unfused = (set(shapes(tmp_path, *flags).values()) for flags in ((), ["--unfused"]))
    assert fused & unfused <= real <= fused | unfused


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_users_save_it(shapes, tmp_path, encoding):
    wrapped = {"note": "é", "vision_config": {"hidden_size": 3}, "text_config": json.loads(LLAMA.read_text())}
    (tmp_path / "config.json").write_text(
        json.dumps(wrapped, indent=2, ensure_ascii=False), encoding, newline="\r\n"
    )
    assert shapes(tmp_path) == shapes(LLAMA)


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_a_quantised_model_is_explained_as_convert_prepares_it(cli, arch):
    status, text = cli("explain", "--config", LLAMA, "--format", "mxfp4", "--target", arch, "--json")
    (a,), (b,) = (
        {(row["problem"][role]["format"], row["problem"][role]["layout"]) for row in json.loads(text)}
        for role in "ab"
    )
    assert (status, a, b) == (
        0,
        ("bf16", "packed"),
        ("mxfp4", "fragments" if arch == "sm_90" else "shuffled"),
    )


@pytest.mark.parametrize("command", ["explain", "bench", "tune", "precompile --target sm_90"])
@pytest.mark.parametrize(
    ("fields", "flags", "cause"),
    [
        (TINY, ["--tp", 3], "num_attention_heads is 4, which 3 ranks cannot share"),
        (TINY, ["--tp", 2, "--format", "mxfp4"], "down of"),
        (TINY | {"hidden_size": 64.5}, [], "hidden_size: Input should be a valid integer"),
        (TINY | {"vocab_size": 10**12}, [], "vocab_size: Input should be less than or equal to 16777216"),
        (TINY | {"is_encoder_decoder": True}, [], "encoder-decoder"),
        ({"hidden_size": 64, "num_attention_heads": 4}, [], "no intermediate_size"),
        ({}, [], "hidden_size: Field required"),
        ([], [], "not a language model's config"),
    ],
)
def test_a_bad_config(cli, tmp_path, command, fields, flags, cause):
    (path := tmp_path / "config.json").write_text(json.dumps(fields))
    status, text = cli(*command.split(), "--config", path, *flags)
    assert (status, cause in text, "config.json" in text) == (2, True, True), text


def test_flags_that_do_not_go_together(cli):
    for arguments, cause in (
        (["explain", LLAMA], "give it with --config"),
        (["explain", "--config", LLAMA, "-m", 4], "for M use --tokens"),
        (["bench", "--tp", 2], "give its --config"),
        (["tune"], "give a model's --config"),
        (["explain", "--config", "nowhere"], "there is no file nowhere"),
    ):
        status, text = cli(*arguments)
        assert (status, cause in text) == (2, True), text


def test_bench_takes_a_model(cli, tmp_path, device, quick_timing):
    (config := tmp_path / "config.json").write_text(json.dumps(TINY))
    flags = "--config", config, "--format", "mxfp4", "--tokens", 3, "--device", device, "--batch-invariant"
    assert cli("bench", *flags, "--json", tmp_path / "rows.json")[0] == 0
    (rows,) = Report.model_validate_json((tmp_path / "rows.json").read_bytes()).suites.values()
    assert [(row.problem.m, row.problem.n, row.problem.k) for row in rows] == [
        (3, 128, 64),
        (3, 64, 64),
        (3, 192, 64),
        (3, 64, 96),
    ]
    assert all(row.problem.batch_invariant for row in rows)


def test_logging_says_once_for_each_problem_which_kernel_ran(caplog):
    x = torch.ones(4, 64, dtype=torch.bfloat16)
    with caplog.at_level("INFO", "gemmcore"):
        for a in (x, x, x.view(2, 2, 64), x[:1], x):
            gemmcore.linear(a, x)
    assert caplog.messages == [
        f"M={m} N=4 K=64 (a bf16, b bf16, out bf16) on cpu runs torch.matmul" for m in (4, 1)
    ]
