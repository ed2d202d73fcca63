"""A model's config.json on the command line."""

import json
import sys

import checkpoints
import pytest
import torch
from helpers import ROOT

import gemmcore
from gemmcore._weights.checkpoints.layers import Layers
from gemmcore.bench.report import Report
from gemmcore.cli.model import families
from gemmcore.formats import FLOATS

LLAMA = ROOT / "tests/data/llama-3-8b.json"
TINY = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}


def rows_in(text):
    """Any warnings of transformers, on stderr, follow them."""
    return json.JSONDecoder().raw_decode(text)[0]


@pytest.fixture
def shapes(cli):
    def of(config, *arguments):
        status, text = cli("explain", "--config", config, "--tokens", 1, "--json", *arguments)
        assert status == 0, text
        return {row["layer"]: (row["problem"]["n"], row["problem"]["k"]) for row in rows_in(text)}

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
        ("qwen3_next", {"num_hidden_layers": 4, "num_experts": 16, "moe_intermediate_size": 48}),
        ("gemma3_text", {}),
    ],
)
def test_the_shapes_are_those_of_transformers_own_model(shapes, tmp_path, family, fields):
    import transformers

    config = transformers.AutoConfig.for_model(family, bos_token_id=0, eos_token_id=0, **SMALL | fields)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    real = {
        tuple(each.shape[-2:])
        for name, each in model.named_parameters()
        if each.dim() > 1 and "conv" not in name
    }
    assert set(shapes(tmp_path, "--unfused").values()) == real


@pytest.mark.parametrize("family", sorted(families.GATED - {""} | families.UNGATED))
def test_without_transformers_a_known_family_has_the_same_shapes(shapes, tmp_path, monkeypatch, family):
    import transformers

    even = {"moe_intermediate_size": 256} if family == "deepseek_v2" else {}
    transformers.AutoConfig.for_model(family, num_hidden_layers=4, **even).save_pretrained(tmp_path)
    built = {each for each in shapes(tmp_path, "--tp", 2).values() if each[0] > 1}
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert set(shapes(tmp_path, "--tp", 2).values()) == built


def test_without_transformers_another_family_is_refused(cli, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"model_type": "qwen3_next"}))
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, text = cli("explain", "--config", tmp_path)
    assert (status, "needs transformers" in text) == (2, True), text


def test_a_config_that_leaves_its_defaults_out(shapes, tmp_path):
    """As Gemma 3 4B's does."""
    text = {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 2,
    }
    config = {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "text_config": text,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert list(shapes(tmp_path).values()) == [
        (4096, 2560),
        (2560, 2048),
        (20480, 2560),
        (2560, 10240),
        (262208, 2560),
    ]


def test_a_name_on_the_hub(shapes):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name := "HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")
    except Exception as error:
        pytest.skip(f"the hub cannot be reached, so this proves nothing: {error}")
    assert shapes(name)["qkv"] == (960, 576)


@pytest.mark.parametrize("name", checkpoints.NAMES)
def test_a_checkpoints_recipes_are_those_that_it_loads_with(cli, name):
    status, text = cli("explain", "--config", checkpoints.folder(name), "--unfused", "--tokens", 1, "--json")
    assert status == 0, text
    problems = [row["problem"] for row in rows_in(text)]
    found = {
        (each["b"]["format"], each["quantize_a"]) for each in problems if each["b"]["format"] not in FLOATS
    }
    layers = Layers(checkpoints.folder(name))
    assert found == {
        (each.weight.format, each.activations.quantize_a) for each in map(layers.load, layers.quantized)
    }


def test_shards_that_would_cut_a_group_are_padded(shapes, tmp_path):
    import transformers

    stored = json.loads((checkpoints.folder("transformers-gpt-oss") / "config.json").read_text())
    config = transformers.GptOssConfig(num_hidden_layers=2).to_dict()
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"quantization_config": stored["quantization_config"]})
    )
    found = shapes(tmp_path, "--tp", 4)
    assert (found["experts"], found["expert down"], found["qkv"]) == (
        (2 * 736, 2880),
        (2880, 736),
        (1280, 2880),
    )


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
        {(row["problem"][role]["format"], row["problem"][role]["layout"]) for row in rows_in(text)}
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
        (TINY | {"intermediate_size": 48}, ["--format", "mxfp4"], "down of"),
        (TINY | {"model_type": "acme"}, [], "does not know the model_type 'acme'"),
        (TINY | {"model_type": "llama", "num_hidden_layers": 10**9}, [], "less than or equal to 1024"),
        (TINY | {"quantization_config": {"quant_method": "bitsandbytes"}}, [], "bitsandbytes"),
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
        (["explain", "--config", "nowhere.json"], "there is no file nowhere.json"),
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
