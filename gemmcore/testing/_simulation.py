"""Treats CPU tensors as being on an AMD GPU, so that the ROCm backend uses its wavefront simulator."""

import contextlib
import random
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from gemmcore import SpecError, Target, hookimpl, register, unregister
from gemmcore._problem.target import PRESETS, as_target

ARCHS = tuple(name for name, target in PRESETS.items() if target.vendor == "amd")
MIN_LDS_BYTES = 32 * 1024


@dataclass(frozen=True)
class Traffic:
    """Bytes that a launch moved to and from one tensor."""

    address: int
    read: int
    read_again: int
    """The part of `read` that the launch had read before."""
    written: int


@dataclass(frozen=True)
class SimulatedLaunch:
    entry: str
    traffic: tuple[Traffic, ...]
    """For each tensor among the arguments."""
    bank_conflicts: int | None = None
    """The cycles that LDS lost to them, if they were counted."""


@dataclass(eq=False)
class Simulation:
    target: Target
    chance: random.Random = field(repr=False)
    launches: list[SimulatedLaunch] = field(default_factory=list, repr=False)
    """Every launch so far, those of first-use checks among them."""
    counts_banks: bool = False
    """Set it to count LDS bank conflicts, which is slower."""

    @hookimpl(tryfirst=True)
    def gemmcore_target(self, device: torch.device) -> Target | None:
        return self.target if device.type == "cpu" else None


active: list[Simulation] = []
"""The innermost is last."""


@contextlib.contextmanager
def simulate(target: Target | str, *, seed: int = 0) -> Iterator[Simulation]:
    """Within the block, and in every thread, CPU tensors are on that GPU. The seed shuffles its waves."""
    arch = target.arch if isinstance(target, Target) else target
    if arch not in ARCHS:
        raise SpecError(f"cannot simulate {arch!r}; the simulator has {', '.join(ARCHS)}")
    target, most = as_target(target), PRESETS[arch].shared_memory
    if not MIN_LDS_BYTES <= target.shared_memory <= most:
        raise SpecError(f"shared_memory is {target.shared_memory}; {arch} can have {MIN_LDS_BYTES} to {most}")
    simulation = Simulation(target.replace(simulated=True), random.Random(seed))
    active.append(simulation)
    register(simulation)
    try:
        yield simulation
    finally:
        unregister(simulation)
        active.remove(simulation)
