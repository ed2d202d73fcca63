"""Times several ways of doing one thing, in turns, so that drift in the clocks falls on all alike."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from gemmcore.formats import Matrix, each_tensor, stored

Key = TypeVar("Key")
Call = Callable[[int], object]
"""Does the work once, on the given copy of the weights."""

ROUNDS = 9
MIN_CALLS = 24
ROTATED_BYTES = 256 * 2**20  # several times any L2, so that weights come from memory
MAX_COPIES = 1024


def copies_of(nbytes: int) -> int:
    """So many copies of a weight that none is still cached when its turn comes."""
    return min(MAX_COPIES, math.ceil(ROTATED_BYTES / max(1, nbytes)))


def rotation(weight: Matrix) -> list[Matrix]:
    """That many copies, each in the weight's layout."""
    count = copies_of(stored(weight).nbytes)
    return [weight, *(each_tensor(_copy, weight) for _ in range(count - 1))]


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.new_empty(0).set_(tensor.untyped_storage().clone(), *layout)


def device_times(calls: Mapping[Key, Call], copies: int, device: torch.device) -> dict[Key, float]:
    """Microseconds per call: on a GPU from replays of a graph, elsewhere by the wall clock."""
    return times_in_turns({key: (call, copies) for key, call in calls.items()}, device, MIN_CALLS, ROUNDS)


def times_in_turns(
    calls: Mapping[Key, tuple[Call, int]], device: torch.device, min_calls: int, rounds: int
) -> dict[Key, float]:
    """The same, where each call has its own number of copies."""
    if device.type != "cuda":
        return _medians({key: wall_timer(*each, device) for key, each in calls.items()}, rounds)
    torch.cuda.empty_cache()  # earlier graphs keep their memory until then, and a capture cannot free it
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        return _medians({key: _graph_timer(*each, min_calls) for key, each in calls.items()}, rounds)


def host_times(calls: Mapping[Key, Callable[[], object]], device: torch.device) -> dict[Key, float]:
    """Microseconds until an eager call returns. The bursts are too short to fill a GPU's queue."""
    burst = 200

    def timer(call: Callable[[], object]) -> Callable[[], float]:
        def run() -> float:
            _finish(device)
            start = time.perf_counter()
            for _ in range(burst):
                call()
            return (time.perf_counter() - start) * 1e6 / burst

        return run

    return _medians({key: timer(call) for key, call in calls.items()}, rounds=5 * ROUNDS)


def _medians(timers: Mapping[Key, Callable[[], float]], rounds: int) -> dict[Key, float]:
    samples = [{key: timer() for key, timer in timers.items()} for _ in range(1 + rounds)][1:]
    return {key: statistics.median(sample[key] for sample in samples) for key in timers}


def _graph_timer(call: Call, copies: int, min_calls: int) -> Callable[[], float]:
    call(0)
    graph, count = torch.cuda.CUDAGraph(), math.ceil(min_calls / copies) * copies
    graph.capture_begin()
    for index in range(count):
        call(index % copies)
    graph.capture_end()

    def run() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the timed replay is submitted
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / count

    return run


def wall_timer(call: Call, copies: int, device: torch.device) -> Callable[[], float]:
    turn = 0

    def run() -> float:
        nonlocal turn
        turn += 1
        start = time.perf_counter()
        call(turn % copies)
        _finish(device)
        return (time.perf_counter() - start) * 1e6

    return run


def _finish(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
