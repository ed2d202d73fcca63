"""The wheel, the example plugin as a user installs it, and what importing costs."""

import re
import shutil
import subprocess
import zipfile

import pytest
from helpers import ROOT

PIP_INSTALL = ("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target")


def git(*arguments, cwd=ROOT):
    return subprocess.run(["git", *arguments], cwd=cwd, capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the work tree's files, whether or not they are committed yet."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    folder = tmp_path_factory.mktemp("clone")
    for name in git("ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git("init", cwd=folder)
    git("add", ".", cwd=folder)
    git("-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "all", cwd=folder)
    return folder


def test_the_wheel_from_the_sdist_has_every_source_file(python, clone, tmp_path):
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, clone)
    (wheel,) = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    tracked = git("ls-files", "gemmcore/", "backends/", "csrc_*", cwd=clone).splitlines()
    sources = (name for name in tracked if not (clone / name).is_symlink())
    assert packed == {"gemmcore_vllm.py", *("gemmcore/" + name.removeprefix("gemmcore/") for name in sources)}


def test_installed_from_a_git_url_it_works_elsewhere(python, clone, tmp_path):
    site = tmp_path / "site"
    python(*PIP_INSTALL, site, f"git+{clone.as_uri()}")
    script = """
import gemmcore
from gemmcore.backends.cuda import runtime
from gemmcore.backends.cuda.kernels import floor
runtime.compile_cubin(floor.PROGRAM, "sm_90")
print(gemmcore.__file__, runtime.__file__)
"""
    elsewhere = {"path": [site], "checkout": False, "cwd": tmp_path}
    assert python("-c", script, **elsewhere).stdout.count(str(site)) == 2
    assert "right, by torch.matmul" in python(site / "bin/gemmcore", "doctor", **elsewhere).stdout


@pytest.mark.parametrize(
    "cases",
    [pytest.param(("--case", "values"), id="some"), pytest.param((), id="all", marks=pytest.mark.exhaustive)],
)
def test_the_example_plugin_is_found_and_passes_the_suite(python, tmp_path, device, cases):
    pytest.importorskip("triton")
    source = shutil.copytree(ROOT / "examples/triton_plugin", tmp_path / "source")
    python(*PIP_INSTALL, tmp_path / "site", source)
    command = ("-m", "gemmcore", "test", "--kernel", "example.triton", "--device", device, *cases)
    done = python(
        *command, path=[tmp_path / "site"], env={"TRITON_INTERPRET": str(int(device.type == "cpu"))}
    )
    assert f"example.triton on {device}" in done.stdout
    assert re.search(r"\b[1-9]\d* passed.*\b0 failed", done.stdout, re.S), done.stdout


def test_importing_and_explaining_load_no_compiler_and_touch_no_gpu(python):
    script = """
import sys, torch
before = set(sys.modules)
import gemmcore, gemmcore.testing
gemmcore.explain(gemmcore.Problem(m=1, n=64, k=64), "sm_90")
loaded = set(sys.modules) - before
print({"cupy", "triton", "typer", "rich", "backends"} & loaded, torch.cuda.is_initialized())
"""
    assert python("-c", script).stdout.split() == ["set()", "False"]
