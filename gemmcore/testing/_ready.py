"""Cases about streamed input."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from gemmcore._base.devices import synchronize
from gemmcore._reference.buffers import poison
from gemmcore._reference.judging import check_result
from gemmcore.formats._quantized import stored
from gemmcore.testing._subject import Skipped, Subject


def flags_already_set(subject: Subject) -> None:
    """Chunks smaller than a tile, larger, and not in step with any."""
    for m, rows in ((1, 1), (300, 7), (1100, 256), (1100, 300), (70, 1000)):
        subject.check_problem(subject.problem(m, 136, 64).replace(ready_rows=rows))


def rows_that_arrive_late(subject: Subject) -> None:
    """On a GPU the producer is a kernel, for which there must be room. It does not keep to the pivot."""
    on_gpu = subject.device.type == "cuda"
    problem = subject.problem(*((4100, 4096, 64) if on_gpu else (300, 40, 64)))
    spec = subject.spec(problem.replace(ready_rows=problem.m // 5 + 1))
    if not subject.admits(spec.problem):
        raise Skipped("the kernel takes no ready=")
    assert spec.ready
    (flags, rows, *_), a = spec.ready, stored(spec.a)
    values = a.clone()

    def produce() -> None:
        with torch.cuda.stream(torch.cuda.Stream(subject.device)) if on_gpu else contextlib.nullcontext():
            for chunk in reversed(range(len(flags))):
                time.sleep(0.02)
                a[chunk * rows : (chunk + 1) * rows].copy_(values[chunk * rows : (chunk + 1) * rows])
                flags[chunk : chunk + 1].fill_(1)

    subject.check(spec)
    produce()  # so that its kernels are loaded: loading may wait for the device
    time.sleep(0.02)
    poison(a, "a")
    flags.zero_()
    synchronize(subject.device)
    with ThreadPoolExecutor(1) as pool:
        producer = pool.submit(produce)
        result = subject.run(spec.replace(out=None))
        producer.result()
    check_result(result, spec, exact=True)


CASES = (flags_already_set, rows_that_arrive_late)
