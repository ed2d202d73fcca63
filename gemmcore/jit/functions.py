"""Device code for a problem's element-wise functions: the same text for every vendor."""

import functools
import struct
from typing import NamedTuple

from gemmcore._functions.expression import Expression, Gating
from gemmcore._problem.problem import Problem
from gemmcore.jit.sources import read_source


class Functions(NamedTuple):
    """A problem's element-wise functions, as part of a kernel's config."""

    epilogue: Expression | None = None
    a: Expression | None = None
    b: Expression | None = None

    @classmethod
    def of(cls, problem: Problem) -> "Functions":
        """The functions of a problem."""
        return cls(
            *(
                each.expression if each else None
                for each in (problem.epilogue, problem.fused_a, problem.fused_b)
            )
        )

    @property
    def gated(self) -> Gating | None:
        """Where gate and up lie in `b`, if the epilogue takes those two sums."""
        return self.epilogue.gated if self.epilogue else None

    def counts(self) -> tuple[int, ...]:
        """How many tensors each is bound to."""
        a, b = (each.inputs if each else 0 for each in (self.a, self.b))
        return self.epilogue.inputs - self.epilogue.sums if self.epilogue else 0, a, b

    @functools.lru_cache(256)  # noqa: B019 (they are small values)
    def source(self) -> str:
        """Three types, each with `kTensors` and `of(values)`. Only numbers and our own names are written.

        An epilogue's values are `kSums` sums and then its tensors'. Two sums are gate and up, whose rows of
        `b` are neighbours if `kInterleaved`, and N / 2 apart if not.
        """
        names = "EpilogueFunction", "FunctionA", "FunctionB"
        return read_source("gemmcore.jit", "elementwise.h") + "".join(
            map(_function, names, self, self.counts())
        )


PLAIN = Functions()
"""The functions of a problem that has none."""


def _function(name: str, expression: Expression | None, tensors: int) -> str:
    given = expression or Expression()
    values = [f"x[{index}]" for index in range(given.inputs)]
    for step in given.steps:
        bits = int.from_bytes(struct.pack("<f", step.value), "little")
        values.append(f"ew::{step.op}({', '.join(f'v{each}' for each in step.of) or f'{bits:#x}u'})")
    body = "".join(
        f"    [[maybe_unused]] const float v{index} = {value};\n" for index, value in enumerate(values)
    )
    return (
        f"struct {name} {{\n"
        f"  static constexpr bool kIsGiven = {int(expression is not None)};\n"
        f"  static constexpr int kTensors = {tensors};\n"
        f"  static constexpr int kSums = {given.sums};\n"
        f"  static constexpr bool kInterleaved = {int(given.gated == 'interleaved')};\n"
        f"  static ELEMENTWISE of(const float* x) {{\n{body}    return v{len(values) - 1};\n  }}\n}};\n"
    )
