"""Tensor parallelism, with two processes on this machine."""

from concurrent.futures import ThreadPoolExecutor

from helpers import ROOT

ONE_MACHINE = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"


def test_two_ranks_agree_with_one(python, tmp_path):
    def rank(index):
        return python(
            ROOT / "tests/nn/sharded_checks.py",
            tmp_path / "meeting",
            index,
            env=ONE_MACHINE,
            path=[ROOT / "tests"],
        ).stdout

    with ThreadPoolExecutor(2) as pool:
        assert all("checked" in printed for printed in pool.map(rank, range(2)))


def test_the_torchrun_example(python):
    done = python(*TORCHRUN, ROOT / "examples/tensor_parallel.py", env=ONE_MACHINE)
    assert "2 ranks on cpu agree with one" in done.stdout and "[512, 512], format='mxfp4'" in done.stdout


def test_distributed_checkpoints_fsdp_and_transformers_plans(python, tmp_path):
    done = python(
        *TORCHRUN, ROOT / "tests/nn/parallel_checks.py", tmp_path, env=ONE_MACHINE, path=[ROOT / "tests"]
    )
    assert done.stdout.count("checked") == 2
