"""Streamed input that is malformed, or never comes. The shared suite has that which does."""

import pytest
import torch
from helpers import integers

from gemmcore import GemmSpec, LaunchError, Ready, SpecError, run
from gemmcore.testing import simulate

X, W, FLAGS = integers(2, 5, 16), integers(8, 16), torch.ones(3, dtype=torch.int32)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ready": FLAGS}, "must be Ready"),
        ({"ready": ([1, 1, 1], 4)}, "flags is a list"),
        ({"ready": (FLAGS.bool(), 4)}, "torch.int32"),
        ({"ready": (FLAGS, 5)}, r"10 rows in chunks of 5 need .*\[2\]"),
        ({"ready": (FLAGS.repeat(2)[::2], 4)}, "contiguous"),
        ({"ready": (FLAGS.to("meta"), 4)}, "on meta"),
        ({"ready": (FLAGS, 0)}, "positive"),
        ({"ready": (FLAGS, 4.0)}, "positive integer"),
        ({"ready": (FLAGS, 4, 3)}, "pivot is 3; it must be a chunk, 0 to 2"),
        ({"ready": (FLAGS, 4, -1)}, "pivot is -1"),
        ({"ready": Ready(FLAGS, 4, timeout_s=float("inf"))}, "at most 60"),
        ({"ready": (FLAGS, 4), "b": integers(2, 8, 16)}, "no batch"),
        ({"ready": (FLAGS, 4), "split_k": 2}, "no split_k"),
    ],
)
def test_bad_parameters_are_refused(options, cause):
    run(GemmSpec(X, W, ready=(FLAGS, 4)))
    with pytest.raises(SpecError, match=cause):
        run(GemmSpec(**{"a": X, "b": W} | options))


LATE = GemmSpec(X, W, ready=Ready(torch.tensor([1, 0, 1], dtype=torch.int32), 4, timeout_s=0.05))


def test_a_flag_that_never_comes_is_an_error():
    with pytest.raises(LaunchError, match=r"flag 1 .* within 0.05 s"):
        run(LATE)


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
def test_so_it_is_in_the_simulator(arch):
    with simulate(arch), pytest.raises(LaunchError, match="trapped"):
        run(LATE)


@pytest.mark.gpu
def test_so_it_is_on_a_gpu(python):
    script = """
import torch, gemmcore
x = torch.ones(512, 64, dtype=torch.bfloat16, device="cuda")
flags = torch.zeros(2, dtype=torch.int32, device="cuda")
print("started", flush=True)
gemmcore.run(gemmcore.GemmSpec(x, x, ready=gemmcore.Ready(flags, 256, timeout_s=0.2)))
torch.cuda.synchronize()
"""
    done = python("-c", script, check=False)
    assert done.returncode and "started" in done.stdout
    assert "CUDA error" in done.stderr or "did not come" in done.stderr
