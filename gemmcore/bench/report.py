"""A benchmark's results, as `gemmcore bench --json` stores them."""

import statistics
from typing import Annotated, Literal

from pydantic import Field

from gemmcore import Target
from gemmcore._base.frozen import Frozen
from gemmcore.bench.compare import Mode, Row
from gemmcore.bench.overhead import Overhead
from gemmcore.bench.recipes import Cell


class Report(Frozen):
    version: Literal[1] = 1
    """The version of this JSON format."""
    device: str
    target: Target
    software: dict[str, str]
    pinned: str | None = None
    """The name or pattern that kernels had to match."""
    suites: dict[str, Annotated[list[Row], Field(min_length=1)]]
    overhead: Overhead | None = None
    recipes: list[Cell] = Field(default_factory=list)
    disabled: list[str] = Field(default_factory=list)
    """The kernels that GEMMCORE_DISABLE had switched off."""

    def recipes_by_name(self) -> dict[str, list[Cell]]:
        names = dict.fromkeys(each.recipe for each in self.recipes)
        return {name: [each for each in self.recipes if each.recipe == name] for name in names}

    def recipes_title(self) -> str:
        return f"recipes on {self.device}" + f", with {len(self.disabled)} kernels off" * bool(self.disabled)

    def label(self, suite: str) -> str:
        return f"{suite} ({self.pinned})" if self.pinned else suite


def summary(rows: list[Row], mode: Mode) -> tuple[float, float] | None:
    """The geometric mean and the least of the speed-ups, if every row was timed in that mode."""
    if not all(mode in row.timings for row in rows):
        return None
    speedups = [row.timings[mode].speedup for row in rows]
    return statistics.geometric_mean(speedups), min(speedups)
