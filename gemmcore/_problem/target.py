"""Hardware as data."""

import functools
import re
from typing import Any

from pydantic import Field

from gemmcore._base import plugins
from gemmcore._base.caches import LOCK, Cache
from gemmcore._base.errors import SpecError
from gemmcore._base.frozen import Frozen


class Target(Frozen):
    """The device that a kernel is chosen and built for."""

    vendor: str
    arch: str
    """The exact architecture, as its compiler names it: "sm_90", "gfx942"."""
    multiprocessors: int = Field(default=1, ge=1)
    """The number of SMs, or of CUs."""
    shared_memory: int = Field(default=0, ge=0)
    """The most bytes of shared memory (LDS) that one block can have."""
    simulated: bool = False
    """Within `gemmcore.testing.simulate`: its tensors are on the CPU."""

    @classmethod
    def preset(cls, name: str) -> "Target":
        """A GPU by its name, such as "h100" or "MI300X", or the best-known part of an architecture."""
        known = presets()
        if not isinstance(name, str) or (found := known.get(_key(name))) is None:
            raise SpecError(f"target is {name!r:.60}; the presets are {', '.join(known)}")
        return found


_presets: Cache[None, dict[str, Target]] = Cache()


def presets() -> dict[str, Target]:
    """Every plugin's presets. A name stays with whoever had it first."""

    def accept(offered: Any) -> dict[str, Target]:
        return {_key(name): plugins.expect(Target, target) for name, target in offered.items()}

    with LOCK:
        plugins.loaded()
        if None not in _presets:
            found = {"cpu": Target(vendor="cpu", arch="cpu")}
            for offered in plugins.answers("gemmcore_presets", accept, newest_first=False):
                found |= {name: target for name, target in offered.items() if name not in found}
            _presets.put(None, found)
        return dict(_presets[None])


def _key(name: str) -> str:
    return name.lower().replace(" ", "").replace("-", "")


def as_target(target: Target | str) -> Target:
    return target if isinstance(target, Target) else Target.preset(target)


@functools.lru_cache(1024)
def arch_matches(pattern: str, arch: str) -> bool:
    """Whether an architecture is the one named, or one that "sm_80+" or "*" stands for."""
    if first := re.fullmatch(r"(\D+)(\d+)\+", pattern):
        found = re.fullmatch(r"(\D+)(\d+)", arch)
        return found is not None and found[1] == first[1] and int(found[2]) >= int(first[2])
    return pattern in ("*", arch)
