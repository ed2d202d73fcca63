"""Hardware as data."""

from pydantic import Field

from gemmcore._base.errors import SpecError
from gemmcore._base.frozen import Frozen


class Target(Frozen):
    vendor: str
    arch: str
    """The exact architecture, as its compiler names it: "sm_90", "gfx942"."""
    multiprocessors: int = Field(default=1, ge=1)
    shared_memory: int = Field(default=0, ge=0)
    """The most bytes of shared memory (LDS) that one block can have."""
    simulated: bool = False
    """Within `gemmcore.testing.simulate`: its tensors are on the CPU."""

    @classmethod
    def preset(cls, name: str) -> "Target":
        """The best-known part of an architecture."""
        if name not in PRESETS:
            raise SpecError(f"target is {name!r}; the presets are {', '.join(PRESETS)}")
        return PRESETS[name]


PRESETS = {
    arch: Target(vendor=vendor, arch=arch, multiprocessors=multiprocessors, shared_memory=kib * 1024)
    for vendor, arch, multiprocessors, kib in [
        ("cpu", "cpu", 1, 0),
        ("nvidia", "sm_75", 40, 64),  # T4
        ("nvidia", "sm_80", 108, 163),  # A100
        ("nvidia", "sm_86", 84, 99),  # A40
        ("nvidia", "sm_89", 142, 99),  # L40S
        ("nvidia", "sm_90", 132, 227),  # H100, H200
        ("nvidia", "sm_100", 148, 227),  # B200
        ("nvidia", "sm_120", 170, 99),  # RTX 5090
        ("amd", "gfx90a", 110, 64),  # MI250X, one die
        ("amd", "gfx942", 304, 64),  # MI300X
        ("amd", "gfx950", 256, 160),  # MI355X
        ("amd", "gfx1100", 48, 64),  # RX 7900 XTX, in pairs of CUs as HIP counts them
    ]
}


def as_target(target: Target | str) -> Target:
    return target if isinstance(target, Target) else Target.preset(target)
