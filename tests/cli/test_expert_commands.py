"""Layers of experts and the four-bit formats on the command line."""

import json

import pytest
from helpers import cpu_kernel

import gemmcore
from gemmcore.bench.report import Report
from gemmcore.testing import make_spec

MIXTURE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
MIXTURE |= {"num_local_experts": 8, "num_experts_per_tok": 2}


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(MIXTURE))
    return path


def explained(cli, *arguments):
    status, text = cli("explain", *arguments, "--json")
    assert status == 0, text
    return json.loads(text)


def test_flags_describe_groups_and_layers(cli):
    sizes = "-m", 4, "-n", 128, "-k", 256, "--experts", 8
    assert explained(cli, *sizes)["problem"]["groups"] == 8
    found = explained(cli, *sizes, "--top-k", 2, "--b-format", "nvfp4", "--prepared")
    assert found["problem"]["moe"]["down"]["format"] == "nvfp4" and found["scratch_bytes"] > 0
    for flags, cause in ((sizes[:6], "give its --experts"), (sizes, "moe takes 1 to 16")):
        status, text = cli("explain", *flags, "--top-k", 17)
        assert (status, cause in text) == (2, True), text


@pytest.mark.parametrize(
    ("flags", "scalings"),
    [
        ("--format fp16 --b-format int4", (None, "group128_fp16", "row")),
        ("--format int8 --b-format int4 --scale group32_bf16_zero", ("group32_bf16_zero",) * 2 + ("row",)),
        ("--format fp8 --b-format int4 --scale group64_fp16", ("row", "group64_fp16", "row")),
        ("--b-format fp8 --scale block --quantize-a fp8 --a-scale group", (None, "block", "group")),
    ],
)
def test_flags_describe_scales(cli, flags, scalings):
    problem = explained(cli, "-m", 4, "-n", 128, "-k", 256, *flags.split())["problem"]
    assert (problem["a"]["scale"], problem["b"]["scale"], problem["a_scale"]) == scalings


def test_bench_times_a_models_experts(cli, config, tmp_path, device, quick_timing):
    flags = "--config", config, "--format", "mxfp4", "--tokens", 1, "--device", device
    status, text = cli("bench", *flags, "--json", tmp_path / "rows.json")
    assert status == 0, text
    (rows,) = Report.model_validate_json((tmp_path / "rows.json").read_bytes()).suites.values()
    (row,) = (each for each in rows if each.problem.moe)
    assert (row.problem.groups, row.problem.n, row.peer) == (8, 192, "torch._grouped_mm, dequantised")


def test_tune_chooses_a_layers_kernel(cli, config, tmp_path, add_kernels, quick_timing):
    def slowly(spec, out):
        for _ in range(20):
            gemmcore.run(spec.replace(out=out, kernel="torch.matmul"))

    add_kernels(cpu_kernel("acme.moe", slowly, kinds=("moe",), gated=("halves",)))
    (problem,) = (
        row["problem"]
        for row in explained(cli, "--config", config, "--tokens", 4)
        if row["layer"] == "experts"
    )
    spec, path = make_spec(gemmcore.Problem(**problem)), tmp_path / "tuning.json"
    assert gemmcore.explain(spec).kernel == "acme.moe"
    assert cli("tune", "--config", config, "--tokens", 4, "--device", "cpu", "--out", path)[0] == 0
    try:
        gemmcore.load_tuning(path)
        assert gemmcore.explain(spec).kernel == "torch.matmul"
    finally:
        gemmcore.load_tuning(None)


@pytest.mark.parametrize(
    ("kind", "sizes"), [("moe", {(3, 192, 64)}), ("grouped", {(6, 192, 64), (6, 64, 96)})]
)
def test_precompile_builds_the_layer_or_its_gemms(cli, config, add_kernels, kind, sizes):
    built = []
    options = {"precompiles": True}
    add_kernels(
        cpu_kernel(
            build=lambda problem, target: built.append(problem),
            options=options,
            kinds=(kind,),
            gated=("halves",),
        )
    )
    assert cli("precompile", "--config", config, "--tokens", 3, "--target", "cpu")[0] == 0
    assert sizes <= {(each.m, each.n, each.k) for each in built} and {each.kind for each in built} == {kind}
