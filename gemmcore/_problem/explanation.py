"""The outcome of choosing a kernel, and how it prints."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gemmcore._base.text import WIDTH, wrapped

if TYPE_CHECKING:
    from gemmcore._problem.problem import Problem
    from gemmcore._problem.target import Target

# How the reasons of `Support.refusals` and of the choice begin.
_OTHER_ARCHITECTURE, _COULD_RUN = "the architecture is ", "could run"


@dataclass(frozen=True)
class Explanation:
    """Which kernel takes a problem on a target, and why no other does."""

    problem: Problem
    target: Target
    kernel: str | None
    """The name of the kernel that `run` would use, or None if it would raise `UnsupportedError`."""
    refusals: dict[str, tuple[str, ...]]
    """For every other kernel, all the reasons why it is not used."""
    verified: str = ""
    """How far the chosen kernel has been verified on this architecture."""
    scratch_bytes: int | None = None
    """The most device memory that the call takes besides its result, if the kernel says."""

    def describe(self, *, all_kernels: bool = False) -> str:
        """A table of verdicts: the chosen kernel, those that could run, then the nearest misses.

        Kernels for other architectures are summed up in a line, unless `all_kernels` or none was chosen.
        """
        foreign = {
            name
            for name, reasons in self.refusals.items()
            if any(reason.startswith(_OTHER_ARCHITECTURE) for reason in reasons)
        }
        hidden = set() if all_kernels or self.kernel is None else foreign

        def distance(name: str) -> tuple[bool, bool, int]:
            reasons = self.refusals[name]
            return name in foreign, not any(each.startswith(_COULD_RUN) for each in reasons), len(reasons)

        rows = [("kernel", "verdict")]
        if self.kernel is not None:
            rows.append((self.kernel, f"chosen: {self.verified}"))
        if self.scratch_bytes:
            rows.append(("", f"takes up to {self.scratch_bytes:,} bytes of scratch memory"))
        for name in sorted((name for name in self.refusals if name not in hidden), key=distance):
            rows += [("" if index else name, reason) for index, reason in enumerate(self.refusals[name])]

        where = f"{'a simulated ' * self.target.simulated}{self.target.arch}"
        lines = [*wrapped(f"{self.problem} on {where}"), "", *_two_columns(rows)]
        return "\n".join([*lines, "", *wrapped(other_architectures(hidden))] if hidden else lines)

    def __str__(self) -> str:
        return self.describe()


def other_architectures(names: Iterable[str]) -> str:
    """One line that counts these kernels by their backends."""
    backends = Counter(f"{name.partition('.')[0]}.*" if "." in name else name for name in sorted(names))
    counts = ", ".join(f"{count} of {backend}" for backend, count in backends.items())
    return f"Kernels for other architectures: {counts}."


def _two_columns(rows: list[tuple[str, str]]) -> Iterable[str]:
    """A name that is too long for its column gets a line of its own."""
    width = min(max(len(name) for name, _ in rows), WIDTH // 3)
    for name, verdict in rows:
        if len(name) > width:
            yield name
        for index, line in enumerate(wrapped(verdict, WIDTH - width - 4)):
            label = name if not index and len(name) <= width else ""
            yield f"{label:<{width}}  {'  ' * bool(index)}{line}"
