"""What a call costs on the host: every time, and the first time."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.nn.functional as F

import gemmcore
from gemmcore import GemmSpec
from gemmcore._base.devices import synchronize
from gemmcore._base.frozen import Frozen
from gemmcore.bench.timing import host_times


class Overhead(Frozen):
    kernel: str | None
    linear_us: float
    run_us: float
    plan_us: float
    first_call_s: float
    """The first call in a new process, with an empty kernel cache."""
    first_cached_call_s: float
    """The first call in another new process, with the cache that the first left."""


def measure_overhead(device: torch.device) -> Overhead:
    x, weight = _operands(device)
    step = gemmcore.plan(GemmSpec(x, weight))
    calls = {
        "linear_us": lambda: F.linear(x, weight),
        "run_us": lambda: gemmcore.run(GemmSpec(x, weight)),
        "plan_us": lambda: step(x),
    }
    times = host_times(calls, device)
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as cache,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        first, cached = pool.map(_first_call, [device] * 2, [cache] * 2)
    return Overhead(kernel=step.kernel, first_call_s=first, first_cached_call_s=cached, **times)


def _operands(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    weight = torch.randn(64, 64, dtype=torch.bfloat16, device=device)
    return weight[:1].clone(), weight


def _first_call(device: torch.device, cache: str) -> float:
    os.environ["GEMMCORE_CACHE_DIR"] = cache
    spec = GemmSpec(*_operands(device))
    synchronize(device)
    start = time.perf_counter()
    gemmcore.run(spec)
    synchronize(device)
    return time.perf_counter() - start
