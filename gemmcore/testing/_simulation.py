"""Treats CPU tensors as being on a GPU, so that its backend runs kernels in a simulator."""

import contextlib
import random
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from gemmcore import LaunchError, SpecError, Target, hookimpl, kernels, register, unregister
from gemmcore._problem.target import as_target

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
    """One launch in a simulator: its entry point, and what it did to memory."""

    entry: str
    traffic: tuple[Traffic, ...]
    """For each tensor among the arguments."""
    bank_conflicts: int | None = None
    """The cycles that LDS lost to them, if they were counted."""


@dataclass(eq=False)
class Simulation:
    """An open `simulate` block: its target, its source of seeds, and the log of its launches."""

    target: Target
    chance: random.Random = field(repr=False)
    launches: list[SimulatedLaunch] = field(default_factory=list, repr=False)
    """Every launch so far, those of first-use checks among them."""
    counts_banks: bool = False
    """Set it to count LDS bank conflicts, which is slower."""

    @hookimpl(tryfirst=True)
    def gemmcore_target(self, device: torch.device) -> Target | None:
        """The hook by which CPU tensors count as being on the simulated GPU."""
        return self.target if device.type == "cpu" else None


_active: list[Simulation] = []  # the innermost is last


def current_simulation() -> Simulation:
    """The innermost open `simulate` block. A backend's simulator takes its seeds from it, and logs to it."""
    if not _active:
        raise LaunchError("a simulated kernel was launched outside gemmcore.testing.simulate")
    return _active[-1]


def simulated_archs() -> list[str]:
    """The architectures that have a simulator: those on which a registered kernel says it was simulated."""
    claims = (claim for kernel in kernels().values() for claim in kernel.verified)
    return list(dict.fromkeys(claim.arch for claim in claims if claim.how == "simulated"))


@contextlib.contextmanager
def simulate(target: Target | str, *, seed: int = 0) -> Iterator[Simulation]:
    """Treat CPU tensors as being on a simulated GPU, within the block and in every thread.

    target: a `Target`, or a preset's name: an architecture ("gfx942") or a GPU ("mi300x")
    seed:   shuffles the order in which workgroups and waves run
    """
    archs, name = simulated_archs(), target.arch if isinstance(target, Target) else target
    with contextlib.suppress(SpecError):  # an unknown name is refused below, with the names that would do
        target = as_target(target)
    if not isinstance(target, Target) or target.arch not in archs:
        raise SpecError(f"cannot simulate {name!r}; the simulator has {', '.join(archs)}")
    most = Target.preset(target.arch).shared_memory
    if not MIN_LDS_BYTES <= target.shared_memory <= most:
        raise SpecError(
            f"shared_memory is {target.shared_memory}; {target.arch} can have {MIN_LDS_BYTES} to {most}"
        )
    simulation = Simulation(target.replace(simulated=True), random.Random(seed))
    _active.append(simulation)
    register(simulation)
    try:
        yield simulation
    finally:
        unregister(simulation)
        _active.remove(simulation)
