"""`gemmcore precompile`, and a cache that cannot be written."""

import errno
import json
from pathlib import Path

import pytest
import torch

import gemmcore
from gemmcore import Problem, Target
from gemmcore._problem.problem import plain_problem
from gemmcore._selection.tuning import Entry, Tuning
from gemmcore.backends.cuda.kernels import quantizer
from gemmcore.backends.cuda.runtime.compiler import code
from gemmcore.backends.rocm.runtime import launch
from gemmcore.jit import cache
from gemmcore.testing import simulate

TINY = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "vocab_size": 1000}


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMCORE_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    return tmp_path


def is_cached(name, problem, target):
    return code(gemmcore.kernels()[name].config(problem, target).program(), target.arch).cached() is not None


def test_cubins_for_a_gpu_that_is_not_here(cli, config):
    status, text = cli(
        "precompile", "--config", config, "--format", "fp8_e4m3", "--max-tokens", 16, "--target", "sm_80"
    )
    target, entries = Target.preset("sm_80"), list(cache.directory().iterdir())
    assert (status, f"has the {len(entries)} programs" in text) == (0, True), text
    for m in range(1, 17):
        problem = plain_problem(m, 768, 256, ("bf16", "fp8_e4m3", "bf16"))
        assert is_cached(gemmcore.explain(problem, target).kernel, problem, target)
    assert code(quantizer.rows_program("ToE4m3", "bf16", threads=128, group=0), "sm_80").cached()


def test_a_tuning_file_gives_the_gpu_and_the_kernels(cli, config):
    problem, target = Problem(m=4, n=64, k=64), Target.preset("sm_90").replace(multiprocessors=114)
    entry = Entry(problem=problem, kernel="cuda.tiled", times_us={"cuda.decode": 2, "cuda.tiled": 1})
    tuning = Tuning(version=1, device="another", target=target, software={}, entries=(entry,))
    (path := config / "tuning.json").write_text(tuning.model_dump_json())
    assert cli("precompile", "--shape", "4x64x64", "--tuning", path)[0] == 0
    assert is_cached("cuda.tiled", problem, target) and not is_cached("cuda.decode", problem, target)
    assert cli("precompile", "--shape", "4x64x64", "--tuning", path, "--target", "sm_80")[0] == 2


def test_an_amd_model_then_runs_from_a_read_only_cache(cli, config, monkeypatch):
    def refuse(*_):
        raise PermissionError("read-only")

    def run():
        with simulate("gfx942") as simulation:
            return gemmcore.nn.convert(layer, "mxfp4")(torch.ones(3, 512).bfloat16()), len(
                simulation.launches
            )

    layer = torch.nn.Linear(512, 256, False).bfloat16()
    expected, _ = run()  # which leaves the simulator's own builds in memory
    launch._code_object.cache_clear()
    monkeypatch.setenv("GEMMCORE_CACHE_DIR", str(config / "precompiled"))
    assert (
        cli("precompile", "--config", config, "--format", "mxfp4", "--tokens", 3, "--target", "gfx942")[0]
        == 0
    )
    monkeypatch.setattr(Path, "write_bytes", refuse)  # which the compiler needs too
    found, launches = run()
    assert torch.equal(found, expected) and launches == 2  # with the first-use check


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bf16", "mxfp4"])
def test_a_converted_model_then_needs_no_compiler(cli, config, python, format):
    assert cli("precompile", "--config", config, "--format", format, "--max-tokens", 40)[0] == 0
    script = f"""
import sys, torch, gemmcore
model = torch.nn.Sequential(*(torch.nn.Linear(*nk, False) for nk in ((256, 512), (512, 256), (256, 1000))))
gemmcore.nn.convert(model.to("cuda", torch.bfloat16), {None if format == "bf16" else format!r})
for m in range(1, 41):
    model(torch.ones(m, 256, device="cuda", dtype=torch.bfloat16))
assert "cupy" not in sys.modules
"""
    python("-W", "error::UserWarning", "-c", script)


def test_a_full_disk_is_a_failure(cli, config, monkeypatch):
    def full(path, _):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    status, text = cli("precompile", "--shape", "1x64x64", "--target", "a100")
    assert (status, "No space left" in text, list(cache.directory().iterdir())) == (1, True, [])


def test_with_nothing_to_compile_for(cli, config):
    if not torch.cuda.is_available():
        assert "name the one to compile for" in cli("precompile", "--config", config)[1]
    assert cli("precompile", "--target", "sm_90")[0] == 2
