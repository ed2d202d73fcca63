"""A kernel, as a backend offers it."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch

from gemmcore._base.errors import SpecError
from gemmcore._problem.problem import Problem
from gemmcore._problem.support import Support
from gemmcore._problem.target import Target
from gemmcore._spec.spec import GemmSpec

Launch = Callable[[GemmSpec, torch.Tensor], object]
"""Writes every element of `out`, on the current stream. See docs/backends.md for what it is handed."""


@dataclass(frozen=True)
class Verified:
    """How far a kernel has been checked on one architecture."""

    arch: str
    how: Literal["hardware", "simulated", "compiled"]
    note: str = ""
    toolchain: str | None = None
    """What `check_available` returned there, if the claim holds only for that compiler."""

    def __post_init__(self) -> None:
        if self.how not in VERIFIED_WORDS:
            raise SpecError(f"how is {self.how!r}; it must be {' or '.join(VERIFIED_WORDS)}")


VERIFIED_WORDS = {
    "hardware": "run on hardware",
    "simulated": "simulated, not yet run on hardware",
    "compiled": "compiled, never run",
}


def describe_verified(claims: tuple[Verified, ...]) -> str:
    archs = {
        words: [claim.arch for claim in claims if claim.how == how] for how, words in VERIFIED_WORDS.items()
    }
    return "; ".join(f"{words}: {', '.join(found)}" for words, found in archs.items() if found) or "nowhere"


@dataclass(frozen=True)
class Kernel:
    """A GEMM kernel: what it takes, how it is built, and how it ranks."""

    name: str
    """Unique, by convention "<backend>.<kernel>": letters, digits, '_', '-' and '.'."""
    support: Support
    build: Callable[[Problem, Target], Launch]
    """Called once per problem and device, with that device current."""
    priority: int = 0
    """The highest that admits a problem wins, unless it has an `estimate`. Built-in ones stay below 100."""
    _: KW_ONLY
    summary: str = ""
    config: Callable[[Problem, Target], Hashable] | None = None
    """Which variant `build` would choose. The conformance suite runs every variant that it finds."""
    check_available: Callable[[], object] | None = None
    """Raises `BackendUnavailableError` if this machine lacks something. Must be quick and compile nothing.

    It may return its compiler's version: first-use checks are repeated when that changes.
    """
    verified: tuple[Verified, ...] = ()
    """On an architecture with no "hardware" claim, each config checks itself at first use."""
    precompiles: bool = False
    """Whether `build` reaches the device only through gemmcore's launchers, and so can run without one."""
    estimate: Callable[[Problem, Target], float] | None = None
    """Its time for an admitted problem, in µs.

    If the kernel of the highest priority has one, then the least estimate of all that admit the problem wins.
    """
    scratch: Callable[[Problem, Target], int] | None = None
    """The most bytes of device memory that a launch takes besides its result. `explain` reports it."""

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and re.fullmatch(r"\w[\w.-]{0,99}", self.name, re.ASCII)):
            raise SpecError(
                f"a kernel's name is {self.name!r}; use up to 100 letters, digits, '_', '-' and '.'"
            )
        for field, kind in (("support", Support), ("priority", int)):
            if not isinstance(getattr(self, field), kind):
                raise SpecError(
                    f"{field} of {self.name} is {getattr(self, field)!r}; it must be a {kind.__name__}"
                )
        if not callable(self.build):
            raise SpecError(f"build of {self.name} is {self.build!r}; it must be a function")
