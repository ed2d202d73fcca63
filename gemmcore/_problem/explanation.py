"""The outcome of choosing a kernel, and how it prints."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gemmcore._problem.problem import Problem
    from gemmcore._problem.target import Target


@dataclass(frozen=True)
class Explanation:
    problem: Problem
    target: Target
    kernel: str | None
    """The name of the kernel that `run` would use, or None if it would raise `UnsupportedError`."""
    refusals: dict[str, tuple[str, ...]]
    """For every other kernel, all the reasons why it is not used."""
    verified: str = ""
    """How far the chosen kernel has been verified on this architecture."""

    def __str__(self) -> str:
        rows = [("kernel", "verdict")]
        if self.kernel is not None:
            rows.append((self.kernel, f"chosen: {self.verified}"))
        for name, reasons in self.refusals.items():
            rows += [("" if index else name, reason) for index, reason in enumerate(reasons)]
        width = max(len(name) for name, _ in rows)
        table = (f"{name:<{width}}  {verdict}" for name, verdict in rows)
        where = f"{'a simulated ' * self.target.simulated}{self.target.arch}"
        return "\n".join([f"{self.problem} on {where}", "", *table])
