"""One problem: gemmcore beside torch."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, field_validator

import gemmcore
from gemmcore import GemmSpec, Problem
from gemmcore._problem import Frozen
from gemmcore._registry import target_of
from gemmcore.backends.cuda import floor
from gemmcore.bench.timing import Call, device_times, rotation
from gemmcore.testing import check_result

Mode = Literal["plain", "prepared", "plain_between", "prepared_between"]

# Up to this M the time goes into reading the weights: only then do prepare, the neighbouring kernels and the
# floor matter.
MEMORY_BOUND_M = 256


class Timing(Frozen):
    ours_us: PositiveFloat
    peer_us: PositiveFloat

    @property
    def speedup(self) -> float:
        return self.peer_us / self.ours_us


class Row(Frozen):
    problem: Problem
    kernel: str
    peer: str
    error: float
    """The worst error, as a share of its bound."""
    timings: dict[Mode, Timing]
    """In the "between" modes a small torch operation precedes each call, on both sides, and is timed too."""
    floor_us: float | None
    """One launch that only reads the weights."""

    @field_validator("timings")
    @classmethod
    def _has_plain(cls, timings: dict[Mode, Timing]) -> dict[Mode, Timing]:
        if "plain" not in timings:
            raise ValueError("the plain timing is missing")
        return timings


def peer_for(spec: GemmSpec) -> tuple[str, Callable[[torch.Tensor], torch.Tensor]]:
    """What a torch user would call, as a function of the weight."""
    a, bias = spec.a, spec.bias
    if a.dtype == torch.int8:
        return "torch._int_mm", lambda b: torch._int_mm(a, b.mT)
    if spec.b.dim() > 2:
        return "torch.bmm", lambda b: torch.bmm(a, b.mT)
    return "F.linear", lambda b: F.linear(a, b, bias)


def compare(spec: GemmSpec) -> Row:
    """Check the result, then time it."""
    device, problem, weights = spec.a.device, spec.problem, rotation(spec.b)
    peer_name, peer = peer_for(spec)
    try:
        peer(spec.b)
    except RuntimeError as refusal:
        raise gemmcore.SpecError(f"{peer_name}, the peer, refuses {problem}: {refusal}") from None
    thorough = device.type == "cuda" and problem.m <= MEMORY_BOUND_M and not problem.batch

    ours: dict[Mode, list[GemmSpec]] = {"plain": [spec.replace(b=weight) for weight in weights]}
    if thorough:
        ours["prepared"] = [spec.replace(b=gemmcore.prepare(weight)) for weight in weights]
    error = max(check_result(gemmcore.run(specs[-1]), specs[-1]) for specs in ours.values())

    calls: dict[str, Call] = {mode: _running(specs) for mode, specs in ours.items()}
    calls["peer"] = lambda index: peer(weights[index])
    if thorough:
        calls |= {f"{name}_between": _after_a_torch_op(call, spec.a) for name, call in calls.items()}
        if read := _reader(spec.b):
            calls["floor"] = lambda index: read(weights[index])
    times = device_times(calls, len(weights), device)

    timings = {
        mode: {"ours_us": time, "peer_us": times["peer_between" if "between" in mode else "peer"]}
        for mode, time in times.items()
        if not mode.startswith(("peer", "floor"))
    }
    return Row.model_validate(
        {
            "problem": problem,
            "kernel": gemmcore.explain(spec).kernel,
            "peer": peer_name,
            "error": error,
            "timings": timings,
            "floor_us": times.get("floor"),
        }
    )


def _running(specs: list[GemmSpec]) -> Call:
    return lambda index: gemmcore.run(specs[index])


def _after_a_torch_op(call: Call, activations: torch.Tensor) -> Call:
    return lambda index: (activations.mul_(1), call(index))


def _reader(weight: torch.Tensor) -> Callable[[torch.Tensor], None] | None:
    target = target_of(weight.device)
    if target.vendor != "nvidia" or not weight.is_contiguous() or weight.data_ptr() % 16:
        return None
    try:
        return floor.reader(weight, target)
    except gemmcore.BackendUnavailableError:
        return None
