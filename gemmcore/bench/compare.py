"""One problem: gemmcore beside its peer."""

import math
from collections.abc import Callable, Collection
from typing import Any, Literal

import torch
from pydantic import PositiveFloat, field_validator

import gemmcore
from gemmcore import GemmSpec, Problem
from gemmcore._base.frozen import Frozen
from gemmcore._selection.registry import floor_of, target_of
from gemmcore.bench import experts
from gemmcore.bench.checks import checked_error
from gemmcore.bench.peers import peer_for
from gemmcore.bench.timing import Call, device_times, rotation
from gemmcore.formats import Matrix, Quantized, named, stored
from gemmcore.formats._packing import packings_for
from gemmcore.testing import make_spec

Mode = Literal["plain", "prepared", "plain_between", "prepared_between"]

# Up to this M the time goes into reading the weights: only then do prepare, the neighbouring kernels and the
# floor matter. A quantised weight may be repacked, which matters at any M.
MEMORY_BOUND_M = 256
# In any one operand: checking a result takes several float64 copies of it.
MAX_ELEMENTS = 2**31


class Timing(Frozen):
    """The time of one call, ours and the peer's."""

    ours_us: PositiveFloat
    peer_us: PositiveFloat

    @property
    def speedup(self) -> float:
        return self.peer_us / self.ours_us


class Row(Frozen):
    """What was measured for one problem."""

    problem: Problem
    kernel: str
    prepared_kernel: str | None = None
    peer: str
    error: float
    """The worst error, as a share of its bound."""
    timings: dict[Mode, Timing]
    """In the "between" modes a small torch operation precedes each call, on both sides, and is timed too."""
    floor_us: float | None
    """The time of one launch that only reads the weights."""

    @field_validator("timings")
    @classmethod
    def _has_plain(cls, timings: dict[Mode, Timing]) -> dict[Mode, Timing]:
        if "plain" not in timings:
            raise ValueError("the plain timing is missing")
        return timings


def check_timeable(problem: Problem) -> None:
    m, n, k, count = problem.stages[0].m, problem.n, problem.k, math.prod(problem.batch)
    if not m * n * k * count:
        raise gemmcore.SpecError(f"{problem} is empty: there is nothing to time")
    if count * max(m * k, n * k, m * n) > MAX_ELEMENTS:
        raise gemmcore.SpecError(
            f"{problem} is too large to time: an operand has over {MAX_ELEMENTS} elements"
        )


def timed_spec(problem: Problem, device: torch.device) -> GemmSpec:
    """Random operands for a problem, with a weight that is not yet prepared."""
    b, *down = (each.b.replace(layout="packed") if each.b.is_repacked else each.b for each in problem.stages)
    moe = problem.moe and problem.moe.replace(prepared=False, down=down[0])
    spec = make_spec(problem.replace(prepared=False, b=b, moe=moe), device, guard_bytes=0)
    if (
        b.layout == "column"
        and b.alignment == 16
        and not b.is_quantized
        and not problem.n * spec.b.itemsize % 16
    ):
        spec = spec.replace(b=spec.b.mT.contiguous().mT)  # as attention has it, with no gaps
    if problem.out.layout == "packed":  # a new result, as the peer has
        spec = spec.replace(out=None, out_dtype=named(problem.out.format).dtype)
    return spec


def weights_of(spec: Any) -> dict[str, Matrix]:
    """By their fields: `b`, and a MoE layer's `down`."""
    return {role: getattr(spec, role) for role in ("b", "down") if hasattr(spec, role)}


def turns(
    spec: GemmSpec, change: Callable[[str, Matrix], Any] = lambda role, weight: weight
) -> list[GemmSpec]:
    """The spec on enough copies of its weights, each changed so, that none is cached when its turn comes."""
    rotations = {role: rotation(weight) for role, weight in weights_of(spec).items()}
    copies = [
        spec.replace(**{role: change(role, each) for role, each in zip(rotations, weights, strict=True)})
        for weights in zip(*rotations.values(), strict=False)
    ]
    return experts.rerouted(spec, copies) if spec.problem.groups else copies


def compare(spec: GemmSpec) -> Row:
    """Check the result, then time it."""
    device, problem, specs = spec.a.device, spec.problem, turns(spec)
    weights = [each.b for each in specs]
    peer = experts.peer_for(specs) if problem.groups else peer_for(spec, weights)
    try:
        peer.call(0)
    except RuntimeError as refusal:
        raise gemmcore.SpecError(f"{peer.name}, the peer, refuses {problem}: {refusal}") from None
    thorough = device.type == "cuda" and not problem.batch
    thorough &= problem.m <= MEMORY_BOUND_M or (problem.b.is_quantized and bool(_packings(problem)))

    ours: dict[Mode, list[GemmSpec]] = {"plain": specs}
    prepared = turns(spec, lambda role, weight: gemmcore.prepare(weight)) if thorough else []
    if prepared_kernel := gemmcore.explain(prepared[0]).kernel if prepared else None:
        ours["prepared"] = prepared
    error = max(checked_error(specs[-1]) for specs in ours.values())

    calls: dict[str, Call] = {mode: running(specs) for mode, specs in ours.items()}
    calls["peer"] = peer.call
    if thorough:
        calls |= {f"{name}_between": _after_a_torch_op(call, spec.a) for name, call in calls.items()}
        if floor_call := None if problem.groups else _reading(weights):
            calls["floor"] = floor_call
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
            "prepared_kernel": prepared_kernel,
            "peer": peer.name,
            "error": error,
            "timings": timings,
            "floor_us": times.get("floor"),
        }
    )


def _packings(problem: Problem) -> Collection[str]:
    return packings_for(problem.b.format, problem.b.scale)


def running(specs: list[GemmSpec]) -> Call:
    return lambda index: gemmcore.run(specs[index])


def _after_a_torch_op(call: Call, activations: Matrix) -> Call:
    tensor = stored(activations)
    tensor = tensor.view(torch.uint8) if isinstance(activations, Quantized) else tensor
    return lambda index: (tensor.mul_(1), call(index))


def _reading(weights: list[Matrix]) -> Call | None:
    """A launch that only reads the weights, if the device's backend has one."""
    weight = stored(weights[0])
    if not weight.is_contiguous() or weight.data_ptr() % 16:
        return None
    tensors = [_bytes_of(each) for each in weights]
    read = floor_of(tensors[0], target_of(weight.device))
    return None if read is None else lambda index: read(tensors[index])


def _bytes_of(weight: Matrix) -> torch.Tensor:
    if not isinstance(weight, Quantized):
        return weight
    return torch.cat([each.reshape(-1).view(torch.uint8) for each in weight.tensors])
