"""Device code for a problem's element-wise functions: the same text for every vendor."""

import functools
import struct
from typing import NamedTuple

from gemmcore._functions.expression import Expression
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

    def counts(self) -> tuple[int, ...]:
        """How many tensors each is bound to."""
        epilogue, a, b = (each.inputs if each else 0 for each in self)
        return max(0, epilogue - 1), a, b

    @functools.lru_cache(256)  # noqa: B019 (they are small values)
    def source(self) -> str:
        """Three types, each with `kTensors` and `of(values)`. Only numbers and our own names are written."""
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
        f"  static ELEMENTWISE of(const float* x) {{\n{body}    return v{len(values) - 1};\n  }}\n}};\n"
    )
