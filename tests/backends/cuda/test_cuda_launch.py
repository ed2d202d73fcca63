"""The CUDA launch code, through the real cuda-bindings, against a stand-in for the driver."""

from pathlib import Path

import pytest
import torch
from helpers import ROOT

from gemmcore.backends.rocm.runtime import toolchain


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is here, and the suite runs on it")
def test_launches_against_a_stand_in_driver(python, tmp_path):
    """In a process of its own, as a library cannot be unloaded."""
    tools, source = toolchain.find(), (ROOT / "tests/data/cuda_stand_in.c").read_bytes()
    compiled = tools.compile(["--target=x86_64-linux-gnu", "-x", "c", "-fPIC", "-c"], source, "the stand-in")
    (tmp_path / "libcuda.so.1").write_bytes(tools.link([], [compiled], "the stand-in"))
    checks = Path(__file__).with_name("launch_checks.py")
    done = python("-m", "pytest", "-q", "-p", "no:xdist", checks, env={"LD_LIBRARY_PATH": str(tmp_path)})
    assert " passed" in done.stdout and "skipped" not in done.stdout
