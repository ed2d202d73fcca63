"""An element-wise function as data: what problems store, and what every backend evaluates in fp32."""

import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator

from gemmcore._base.frozen import Frozen

MAX_INPUTS, MAX_STEPS = 16, 256

Operation = Literal[
    "constant",
    "add",
    "sub",
    "mul",
    "div",
    "min",
    "max",
    "neg",
    "exp",
    "tanh",
    "sigmoid",
    "silu",
    "gelu",
    "gelu_tanh",
]
BINARY: dict[str, Callable[..., torch.Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "min": torch.minimum,
    "max": torch.maximum,
}
UNARY: dict[str, Callable[..., torch.Tensor]] = {
    "neg": torch.neg,
    "exp": torch.exp,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
FUNCTIONS = BINARY | UNARY
LARGEST = torch.finfo(torch.float32).max


class Step(Frozen):
    op: Operation
    of: tuple[Annotated[int, Field(ge=0, strict=True)], ...] = ()
    """Values are numbered: the inputs, then each step's."""
    value: Annotated[float, Field(ge=-LARGEST, le=LARGEST)] = 0
    """A constant's."""


class Expression(Frozen):
    """Its result is the last value."""

    inputs: Annotated[int, Field(ge=1, le=MAX_INPUTS, strict=True)] = 1
    steps: Annotated[tuple[Step, ...], Field(max_length=MAX_STEPS)] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        for number, step in enumerate(self.steps, self.inputs):
            count = 2 * (step.op in BINARY) + (step.op in UNARY)
            if len(step.of) != count or max(step.of, default=0) >= number:
                raise ValueError(
                    f"value {number}, {step.op}, needs {count} earlier values; it has {list(step.of)}"
                )
        return self

    def evaluate(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """In fp32, with torch's operations."""
        values = [tensor.float() for tensor in tensors]
        for step in self.steps:
            if step.op == "constant":
                values.append(values[0].new_full((), step.value))
            else:
                values.append(FUNCTIONS[step.op](*(values[each] for each in step.of)))
        return values[-1]

    def __str__(self) -> str:
        return f"f({self.inputs} inputs: {' '.join(step.op for step in self.steps if step.of)})"
