"""Random specs on every kernel that takes them; memory over many shapes; the limits."""

import collections
import gc
import os
import random
from pathlib import Path

import pytest
import torch
from helpers import sampled
from hypothesis import HealthCheck, Phase, given, seed, settings
from strategies import specs

import gemmcore
from gemmcore import GemmSpec, SpecError, UnsupportedError
from gemmcore._base import caches as _caches
from gemmcore._reference.buffers import Snapshot, poison
from gemmcore._selection.trust import Unchecked
from gemmcore.testing import check_result, simulate

SHARES = 16  # of a long run, so that processes can take one each


def check_random_specs(count, own_seed, strategy, wanted=lambda name: True):
    """Returns how often each kernel ran."""
    runs, problems, started = collections.Counter(), set(), []

    @seed(own_seed)
    @settings(max_examples=count, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    @given(strategy)
    def check(case):
        spec, exact = case
        found = gemmcore.explain(spec)
        able = [name for name, reasons in found.refusals.items() if reasons[0].startswith("could run")]
        for name in filter(wanted, [found.kernel, *able]):
            if spec.out is not None:
                poison(spec.out, "out")
            snapshot = Snapshot(spec)
            started.append(f"{name} on {found.problem}")
            pinned = spec.replace(kernel=Unchecked(name))  # whose allowances are the ones that count
            check_result(gemmcore.run(pinned), pinned, exact=exact)
            snapshot.check()
            runs[name] += 1
        runs["specs"] += 1
        problems.add(found.problem)

    try:
        check()
    except Exception as error:  # after a fault on a GPU, hypothesis cannot run the case again to show it
        error.add_note(f"the last run was {started[-1:]}")
        raise
    return runs + collections.Counter(distinct=len(problems))


def test_random_specs_on_the_cpu(request):
    count = request.config.getoption("stress") or 300
    assert check_random_specs(count, 0, specs(torch.device("cpu"), (7, 8, 10)))["torch.matmul"] == count


@pytest.mark.parametrize("arch", sampled(["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"], "gfx942"))
def test_random_specs_in_the_simulator(request, arch):
    count = request.config.getoption("stress")
    with simulate(arch):
        runs = check_random_specs(
            count or 40,
            arch,
            specs(torch.device("cpu"), (6, 7, 10), bool(count)),
            lambda name: name != "torch.matmul",
        )
    assert runs.total() > runs["specs"] + runs["distinct"] + 5


@pytest.mark.gpu
@pytest.mark.parametrize("share", range(SHARES))
def test_random_specs_on_the_gpu(request, share, record_property):
    count = -(-(request.config.getoption("stress") or 480) // SHARES)
    runs = check_random_specs(count, share, specs(torch.device("cuda", 0), (10, 12, 13)))
    record_property("runs", dict(runs))
    assert runs["specs"] == runs["torch.matmul"] == count and runs["cuda.tiled"]


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_memory_is_flat_over_100000_calls_of_10000_shapes(device, record_property):
    x, weight = (torch.ones(rows, 160, dtype=torch.bfloat16, device=device) for rows in (25, 160))
    shapes = [(m, 8 * n, 8 * k) for n in range(1, 21) for k in range(1, 21) for m in range(1, 26)]
    random.Random(0).shuffle(shapes)  # so that no kernel is still to be compiled by the first reading
    readings = []
    for index, (m, n, k) in enumerate(shapes, 1):
        spec = GemmSpec(x[:m, :k], weight[:n, :k])
        for _ in range(10):
            gemmcore.run(spec)
        if index in (_caches.CAPACITY + 1500, len(shapes)):  # once the caches are full, and at the end
            readings.append((resident_bytes(), torch.cuda.memory_reserved() if x.is_cuda else 0))
    record_property("host and device bytes", readings)
    (host, on_device), (later_host, later_on_device) = readings
    assert len(set(shapes)) == 10_000 and later_host - host < 2**23 and later_on_device == on_device


@pytest.mark.parametrize(
    ("m", "n", "k", "name"), [(1, 1, 2**41, "a"), (1, 2**21, 2**20, "b"), (2**21, 2**20, 1, "the result")]
)
def test_sizes_past_the_limit_are_refused_before_any_allocation(device, m, n, k, name):
    one = torch.ones((), device=device)
    with pytest.raises(SpecError, match=f"{name} has shape .* limit of 2.40 elements"):
        gemmcore.linear(one.expand(m, k), one.expand(n, k))


def test_sizes_past_a_kernels_limit_are_refused_before_any_allocation():
    one = torch.ones((), dtype=torch.bfloat16)
    with simulate("gfx942"), pytest.raises(UnsupportedError, match="K is 1073741824; needs 1 to 536870912"):
        gemmcore.run(GemmSpec(one.expand(1, 2**30), one.expand(1, 2**30), kernel="rocm.tiled"))
