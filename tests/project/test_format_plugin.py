"""The example plugin with a format of its own, in everything that a built-in format can do."""

import ast
import importlib
import io
import json
import pickle

import pytest
import torch
from helpers import ROOT, integers

import gemmcore
from gemmcore import GemmSpec, Problem, Quantized, SpecError
from gemmcore.jit import cache
from gemmcore.testing import check_kernel, check_result, conformance_cases

FOLDER = ROOT / "examples/format_plugin"


@pytest.fixture(autouse=True)
def plugin(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    gemmcore.register(module := importlib.import_module("gemmcore_ternary"))
    return module


def test_it_imports_only_public_names():
    for path in FOLDER.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "gemmcore":
                public = getattr(importlib.import_module(node.module), "__all__", ["cuda"])
                assert "._" not in node.module and {each.name for each in node.names} <= set(public), path


def test_its_values_are_those_of_the_formula():
    x = torch.randn(5, 128, generator=torch.Generator().manual_seed(0))
    scale = x.view(5, 2, 64).abs().mean(-1).bfloat16().float().repeat_interleave(64, -1)
    weight = gemmcore.quantize(x, "ternary")
    assert (weight.data.shape, weight.scale.shape) == ((5, 32), (5, 2))
    assert torch.equal(gemmcore.dequantize(weight), (x / scale).round().clamp(-1, 1) * scale)
    with pytest.raises(SpecError, match="ternary needs a multiple of 64"):
        gemmcore.quantize(x[:, :96], "ternary")


def test_without_the_plugin_its_name_is_an_error(plugin):
    gemmcore.unregister(plugin)
    with pytest.raises(SpecError, match="Other formats need their plugin"):
        Quantized(torch.zeros(4, 16, dtype=torch.uint8), torch.ones(4, 1).bfloat16(), "ternary")


def test_the_torch_backend_takes_it_plain_and_repacked():
    cases = [case for case in conformance_cases("torch.matmul", "cpu") if "b ternary" in case.name]
    assert len(cases) > 5 and {case.run().status for case in cases} <= {"passed", "skipped"}


@pytest.mark.gpu
def test_its_kernel_passes_the_suite():
    outcomes = check_kernel("example.ternary", "cuda")
    assert sum(each.status == "passed" for each in outcomes) > 100


def test_a_converted_model_saves_loads_and_compiles(device, tmp_path):
    def converted(seed):
        torch.manual_seed(seed)
        return gemmcore.nn.convert(
            torch.nn.Sequential(torch.nn.Linear(128, 40)).to(device, torch.bfloat16), "ternary"
        )

    model, other, x = converted(0), converted(1), integers(3, 128, device=device)
    weight = model[0].weight.prepared
    with torch.no_grad():
        check_result(y := model(x), spec := GemmSpec(x, weight, model[0].bias))
        if device.type == "cuda":
            assert (gemmcore.explain(spec).kernel, spec.problem.b.layout) == ("example.ternary", "lanes")
        torch.save(model.state_dict(), saved := io.BytesIO())
        other.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
        gemmcore.save_weights(tmp_path / "w.safetensors", {"w": weight})
        loaded = gemmcore.load_weight(tmp_path / "w.safetensors", "w", device)
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        for again in (
            other(x),
            pickle.loads(pickle.dumps(model))(x),
            compiled(x),
            gemmcore.linear(x, loaded, model[0].bias),
        ):
            assert torch.equal(again, y)


def test_precompile_compiles_its_kernel(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMCORE_CACHE_DIR", str(tmp_path))
    status, text = cli("precompile", "--shape", "4x64x128", "--b-format", "ternary", "--target", "h100")
    assert status == 0, text
    assert [b"gemmcore_kernel" in each.read_bytes() for each in cache.directory().iterdir()] == [True]


def test_it_is_in_the_generated_docs_and_in_problem_json(cli, tmp_path):
    assert cli("docs", "--out", tmp_path)[0] == 0
    formats = (tmp_path / "formats-and-packings.md").read_text()
    assert all(word in formats for word in ("`ternary`", "`lanes`", "example.ternary.md"))
    assert "bf16 × ternary" in (tmp_path / "example.ternary.md").read_text()
    problem = Problem.model_validate_json(json.dumps({"m": 4, "n": 64, "k": 128, "b": {"format": "ternary"}}))
    assert gemmcore.explain(problem, "h100").kernel == "example.ternary"
