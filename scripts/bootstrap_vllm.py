"""Makes .venv-vllm: .venv's packages, vLLM's official wheel, and this project with its entry point.

.venv/bin/python scripts/bootstrap_vllm.py

vLLM pins a CUDA build of torch and several GB of GPU libraries. The plugin's tests run none of vLLM's
compiled kernels, so those are left out, and .venv's torch serves. So are large packages that only vLLM's
other features import.
"""

import importlib.metadata
import re
import shutil
import tempfile

from bootstrap import ROOT, create, install

VENV = ROOT / ".venv-vllm"
VLLM = "vllm==0.35.0"
LEFT_OUT = re.compile(
    r"torch|nvidia-|flashinfer|humming|quack|tilelang|tokenspeed|PyNv|nvtx|fastsafetensors|instanttensor"
    r"|anthropic|mcp|mistral_common|model-hosting|numba|opencv|opentelemetry|outlines"
)
SOURCES = ("gemmcore", "backends", "csrc_cuda", "csrc_hip")
FILES = ("gemmcore_vllm.py", "pyproject.toml", "README.md")


def install_vllm() -> None:
    """With no bytecode, as most of its modules are never imported."""
    create(VENV)
    install("--no-compile", "--no-deps", VLLM, into=VENV)
    (vllm,) = importlib.metadata.distributions(
        name="vllm", path=[*map(str, VENV.glob("lib/*/site-packages"))]
    )
    needed = [each for each in vllm.requires or () if not LEFT_OUT.match(each) and "extra ==" not in each]
    install("--no-compile", "--no-warn-conflicts", *needed, into=VENV)


def install_project() -> None:
    """From a copy, as building leaves files beside the sources."""
    with tempfile.TemporaryDirectory() as copy:
        for name in SOURCES:
            shutil.copytree(ROOT / name, f"{copy}/{name}", symlinks=True)
        for name in FILES:
            shutil.copy(ROOT / name, copy)
        install("--no-compile", "--no-deps", "--no-build-isolation", "--force-reinstall", copy, into=VENV)


def main() -> None:
    stamp, state = VENV / "installed", f"{ROOT} {VLLM} {LEFT_OUT.pattern}"
    if not (stamp.exists() and stamp.read_text("utf-8") == state):
        print(f"Setting up {VENV}", flush=True)
        install_vllm()
        stamp.write_text(state, "utf-8")
    install_project()


if __name__ == "__main__":
    main()
