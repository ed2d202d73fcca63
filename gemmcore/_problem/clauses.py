"""The clauses of a `Support` that speak of one size or one operand."""

from collections.abc import Iterable, Iterator
from typing import Self

from pydantic import Field, field_validator, model_validator

from gemmcore._base.frozen import Frozen
from gemmcore._problem.problem import LAYOUTS, MAX_ALIGNMENT, Alignment, Layout, Operand
from gemmcore.formats._packing import is_declared


class Dim(Frozen):
    """The sizes that a kernel takes along M, N or K."""

    min: int = Field(default=1, ge=0)
    max: int | None = None
    multiple_of: int = Field(default=1, ge=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.admits(self.nearest(0)):
            raise ValueError(f"no size is {self}")
        return self

    def admits(self, size: int) -> bool:
        """Whether the kernel takes that size."""
        return self.min <= size and (self.max is None or size <= self.max) and size % self.multiple_of == 0

    def nearest(self, size: int) -> int:
        """The first admitted size from `size` upwards, or else the largest."""
        step = self.multiple_of
        size = -(-max(size, self.min) // step) * step
        return size if self.max is None else min(size, self.max // step * step)

    def inside(self) -> list[int]:
        """The admitted sizes at each limit and next to it."""
        ends = [self.nearest(0)] + ([] if self.max is None else [self.nearest(self.max)])
        return sorted({self.nearest(end + side * self.multiple_of) for end in ends for side in (-1, 0, 1)})

    def outside(self) -> list[int]:
        """The refused sizes next to those of `inside`."""
        steps = (-self.multiple_of, -1, 1, self.multiple_of)
        near = {size + step for size in self.inside() for step in steps}
        return sorted(size for size in near if size >= 0 and not self.admits(size))

    def __str__(self) -> str:
        if self.max is None:
            span = f"{self.min} or more" if self.min else "any"
        else:
            span = str(self.min) if self.min == self.max else f"{self.min} to {self.max}"
        return span if self.multiple_of == 1 else f"{span}, a multiple of {self.multiple_of}"


class Access(Frozen):
    """The layouts in which a kernel takes one operand, and the alignment that it needs, in bytes."""

    layouts: tuple[Layout, ...] = Field(default=("packed",), min_length=1)
    alignment: Alignment = MAX_ALIGNMENT

    @field_validator("layouts")
    @classmethod
    def _check_layouts(cls, layouts: tuple[Layout, ...]) -> tuple[Layout, ...]:
        for layout in layouts:
            if layout not in LAYOUTS and not is_declared(layout):
                raise ValueError(f"{layout!r:.40} is neither {either(LAYOUTS)} nor the name of a Packing")
        return layouts

    @classmethod
    def any(cls) -> Self:
        """Every layout but the packings, at any alignment."""
        return cls(layouts=LAYOUTS, alignment=1)

    def refusals(self, name: str, operand: Operand) -> Iterator[str]:
        """Every reason why the operand of that name is not admitted."""
        if operand.layout not in self.layouts:
            yield f"{name} has layout {operand.layout}; needs {either(self.layouts)}"
        if operand.alignment < self.alignment:
            yield f"{name} is aligned to {operand.alignment} bytes; needs {self.alignment}"

    def __str__(self) -> str:
        repacked = [layout for layout in self.layouts if layout not in LAYOUTS]
        layouts = either(["any layout", *repacked] if set(self.layouts) >= set(LAYOUTS) else self.layouts)
        return f"{layouts}; " + (
            f"aligned to {self.alignment} bytes" if self.alignment > 1 else "any alignment"
        )


def either(choices: Iterable[str]) -> str:
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last
