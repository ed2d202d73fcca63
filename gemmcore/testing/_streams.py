"""Cases about when a kernel runs: streams, threads, graphs, and calls that depend on each other."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

import gemmcore
from gemmcore import GemmSpec, Problem
from gemmcore._base.devices import synchronize
from gemmcore._reference.buffers import bits, poison
from gemmcore._reference.judging import ConformanceError, check_result
from gemmcore._spec.operands import named_tensors
from gemmcore.formats import FLOATS
from gemmcore.formats._quantized import stored
from gemmcore.testing._subject import Skipped, Subject

THREADS = 8


@contextlib.contextmanager
def new_stream(subject: Subject) -> Iterator[None]:
    """Work inside goes to a stream of its own, and has finished afterwards."""
    if subject.device.type != "cuda":
        raise Skipped("needs a GPU with streams and graphs")
    synchronize(subject.device)
    with torch.cuda.stream(torch.cuda.Stream(subject.device)):
        try:
            yield
        finally:
            synchronize(subject.device)


def hold_the_stream() -> None:
    """For some milliseconds, so that what follows queues up."""
    torch.cuda._sleep(20_000_000)


def _splitting_k(subject: Subject) -> list[Problem]:
    """A problem on which kernels split K of their own accord, and if they can be made to, many times."""
    problem, counts = subject.problem(13, 128, 2880), subject.support.split_k
    return [problem, problem.replace(split_k=counts.nearest(11))] if counts else [problem]


def current_stream(subject: Subject) -> None:
    """On any other stream the kernel would run before its input is written."""
    spec = subject.spec(subject.problem())
    subject.check(spec)
    values = stored(spec.a).clone()
    poison(stored(spec.a), "a")
    with new_stream(subject):
        hold_the_stream()
        stored(spec.a).copy_(values)
        result = subject.run(spec).clone()
    check_result(result, spec, exact=True)


def threads(subject: Subject) -> None:
    """Eight new threads, each on its own stream, with a small N and a long K, where kernels split K."""
    problems = _splitting_k(subject)
    specs = [subject.spec(problems[seed % len(problems)], seed=seed) for seed in range(THREADS)]
    on_gpu = subject.device.type == "cuda"
    subject.run(specs[0].replace(out=None))
    synchronize(subject.device)

    def work(spec: GemmSpec) -> list[torch.Tensor]:
        first = subject.run(spec)  # before torch has given this thread a context
        with new_stream(subject) if on_gpu else contextlib.nullcontext():
            return [first, *(subject.run(spec.replace(out=None)) for _ in range(20 if on_gpu else 1))]

    with ThreadPoolExecutor(THREADS) as pool:
        for spec, results in zip(specs, list(pool.map(work, specs)), strict=True):
            for result in results:
                check_result(result, spec, exact=True)


def graph_replay(subject: Subject) -> None:
    """Warm up on one stream, capture on another, run a larger problem, then replay with new inputs."""
    problem = _splitting_k(subject)[-1]
    spec = subject.spec(problem).replace(out=None)
    unseen = subject.spec(subject.problem(3, 136, 1368)).replace(out=None)  # first built during the capture
    with new_stream(subject):
        subject.run(spec)
    graph = torch.cuda.CUDAGraph()
    with new_stream(subject), torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        results = subject.run(spec), subject.run(unseen)
    subject.check_problem(subject.problem(103, 656, 3072))
    for seed in (1, 2):
        fresh = named_tensors(subject.spec(problem, seed=seed))
        for name, tensor in named_tensors(spec).items():
            tensor.copy_(fresh[name])
        graph.replay()
        check_result(results[0], spec, exact=True)
        check_result(results[1], unseen, exact=True)


def dependent_calls(subject: Subject) -> None:
    """Back to back, each call reads what the last one wrote, and overwrites what it read."""
    rows = [
        formats for formats in subject.support.formats if formats[0] == formats[2] and formats[0] in FLOATS
    ]
    problem = subject.problem(16, 2048, 2048, rows[0] if rows else None).replace(bias=None)
    if not rows or problem.n != problem.k:
        raise Skipped("the kernel cannot take its own result as an operand")

    def chain(prepared: bool, wait: bool) -> list[torch.Tensor]:
        spec = subject.spec(problem, "normal")
        weight: Any = gemmcore.dequantize(gemmcore.prepare(spec.b), spec.a.dtype).mul_(problem.k**-0.5)
        if isinstance(spec.b, gemmcore.Quantized):
            weight = gemmcore.quantize(weight, spec.b.format, scale=spec.b.scaling)
        weight = gemmcore.prepare(weight) if prepared else weight
        x, y, results = spec.a.clone(), torch.zeros_like(spec.a), []
        hold_the_stream()
        for _ in range(8):
            for step in (GemmSpec(x, weight, out=y), GemmSpec(x, y), GemmSpec(y, weight, out=x)):
                if subject.admits(step.problem):
                    results.append(subject.run(step.replace(kernel=spec.kernel)))
                if wait:
                    synchronize(subject.device)
        return results

    for prepared in (False, True):
        with new_stream(subject):
            pairs = list(zip(chain(prepared, wait=True), chain(prepared, wait=False), strict=True))
        if not all(torch.equal(bits(apart), bits(together)) for apart, together in pairs):
            raise ConformanceError("calls made back to back differ from the same calls made one at a time")


CASES = (current_stream, threads, graph_replay, dependent_calls)
