"""An element-wise function as data: what problems store, and what every backend evaluates in fp32."""

import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Literal, Self, get_args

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

Gating = Literal["halves", "interleaved"]
"""Which rows of `b` are the gate's, and which the up projection's: its two halves, or the even and odd."""
GATINGS: tuple[Gating, ...] = get_args(Gating)
"""The ways in which a gated weight can hold its two sides."""

Kinks = tuple[tuple[int, str, tuple[int | None, ...]], ...]
"""The values that stand for torch's relu, abs or clamp: each one's number, that name, and its arguments.

Kernels compute them with `min` and `max`, whose gradient at a tie is not that of the call that was written.
"""


class Step(Frozen):
    """One operation of an `Expression`."""

    op: Operation
    of: tuple[Annotated[int, Field(ge=0, strict=True)], ...] = ()
    """Values are numbered: the inputs, then each step's."""
    value: Annotated[float, Field(ge=-LARGEST, le=LARGEST)] = 0
    """The value of a constant."""


class Expression(Frozen):
    """An element-wise function as a list of steps. Its result is the last value."""

    inputs: Annotated[int, Field(ge=1, le=MAX_INPUTS, strict=True)] = 1
    steps: Annotated[tuple[Step, ...], Field(max_length=MAX_STEPS)] = ()
    gated: Gating | None = None
    """If it is a gated epilogue, whose first two inputs are sums: where their rows lie in `b`."""

    @property
    def sums(self) -> int:
        """How many of its inputs are sums, when it is an epilogue."""
        return 2 if self.gated else 1

    def split(self, sums: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Its first inputs as an epilogue, as views of a GEMM's N columns."""
        if self.gated == "interleaved":
            return sums[..., 0::2], sums[..., 1::2]
        half = sums.shape[-1] // 2
        return (sums[..., :half], sums[..., half:]) if self.gated else (sums,)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.inputs < self.sums:
            raise ValueError("a gated function needs two inputs, the gate and the up projection")
        for number, step in enumerate(self.steps, self.inputs):
            count = 2 * (step.op in BINARY) + (step.op in UNARY)
            if len(step.of) != count or max(step.of, default=0) >= number:
                raise ValueError(
                    f"value {number}, {step.op}, needs {count} earlier values; it has {list(step.of)}"
                )
        return self

    def evaluate(self, tensors: Sequence[torch.Tensor], kinks: Kinks = ()) -> torch.Tensor:
        """Its values in fp32, by torch's operations."""
        values = [tensor.float() for tensor in tensors]
        written = {number: (name, arguments) for number, name, arguments in kinks}
        for step in self.steps:
            if len(values) in written:
                name, arguments = written[len(values)]
                values.append(
                    getattr(torch, name)(values[arguments[0] or 0], *self._bounds(arguments[1:], values))
                )
            elif step.op == "constant":
                values.append(values[0].new_full((), step.value))
            else:
                values.append(FUNCTIONS[step.op](*(values[each] for each in step.of)))
        return values[-1]

    def _bounds(self, numbers: Sequence[int | None], values: list[torch.Tensor]) -> list[object]:
        """A clamp's bounds. torch takes two numbers or two tensors, and has a gradient for each way."""
        steps = {
            each: self.steps[each - self.inputs]
            for each in numbers
            if each is not None and each >= self.inputs
        }
        constants = {number: step.value for number, step in steps.items() if step.op == "constant"}
        as_numbers = all(each is None or each in constants for each in numbers)
        return [None if each is None else constants[each] if as_numbers else values[each] for each in numbers]

    def __str__(self) -> str:
        name = f"gated ({self.gated}) " if self.gated else ""
        return f"{name}f({self.inputs} inputs: {' '.join(step.op for step in self.steps if step.of)})"
