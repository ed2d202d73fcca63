"""From a user's function to an `Expression`. Only the names in these tables, and numbers, get through."""

import inspect
import numbers
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from gemmcore._base.errors import SpecError, summarise
from gemmcore._base.validation import validated
from gemmcore._functions.expression import LARGEST, MAX_INPUTS, Expression, Step

ALLOWED = "+ - * /, whole powers, abs, minimum, maximum, clamp, relu, gelu, silu, sigmoid, tanh and exp"
_MODULES = (operator, torch, F, torch.special)
_SYNONYMS = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "minimum": "min",
    "maximum": "max",
    "clip": "clamp",
    "expit": "sigmoid",
}
MAX_POWER = 8


class _Value(int):
    """The number of a value, as opposed to a constant."""


class _Builder:
    """Each method lowers the operation of its name, and takes the arguments that torch's does."""

    def __init__(self, inputs: int) -> None:
        self._inputs, self._steps = inputs, list[Step]()

    def _step(self, op: Any, *operands: Any) -> _Value:
        return self._append(Step(op=op, of=tuple(int(self._value(each)) for each in operands)))

    def _value(self, operand: Any) -> _Value:
        if isinstance(operand, _Value):
            return operand
        if isinstance(operand, torch.Tensor):
            raise SpecError("the function uses a tensor of its own; it gets tensors only by bind")
        if not isinstance(operand, numbers.Real) or not abs(float(operand)) <= LARGEST:
            raise SpecError(f"the constant {operand!r:.40} is not a finite fp32 number")
        return self._append(
            Step(
                op="constant",
                value=torch.tensor(float(operand) + 0.0, device="cpu", dtype=torch.float32).item(),
            )
        )

    def _append(self, step: Step) -> _Value:
        self._steps.append(step)
        return _Value(self._inputs + len(self._steps) - 1)

    def _finish(self, result: Any) -> Expression:
        if self._value(result) != self._inputs + len(self._steps) - 1:
            self.mul(result, 1)
        return validated(
            Expression, {"inputs": self._inputs, "steps": tuple(self._steps)}, "the function is too long: "
        )

    def add(self, input: Any, other: Any, *, alpha: Any = None) -> _Value:
        return self._step("add", input, other if alpha is None else self.mul(other, alpha))

    def sub(self, input: Any, other: Any, *, alpha: Any = None) -> _Value:
        return self._step("sub", input, other if alpha is None else self.mul(other, alpha))

    def mul(self, input: Any, other: Any) -> _Value:
        return self._step("mul", input, other)

    def min(self, input: Any, other: Any) -> _Value:
        return self._step("min", input, _not_a_dim("min", other))

    def max(self, input: Any, other: Any) -> _Value:
        return self._step("max", input, _not_a_dim("max", other))

    def div(self, input: Any, other: Any) -> _Value:
        return self._step("div", input, other)

    def pow(self, input: Any, exponent: Any) -> Any:
        if isinstance(exponent, _Value) or exponent not in range(1, MAX_POWER + 1):
            raise SpecError(f"pow takes only the constant exponents 1 to {MAX_POWER}")
        return input if exponent == 1 else self.mul(self.pow(input, exponent - 1), input)

    def square(self, input: Any) -> _Value:
        return self.mul(input, input)

    def abs(self, input: Any) -> _Value:
        return self._step("max", input, self._step("neg", input))

    def clamp(self, input: Any, min: Any = None, max: Any = None) -> Any:
        input = input if min is None or min == -torch.inf else self._step("max", input, min)
        return input if max is None or max == torch.inf else self._step("min", input, max)

    def clamp_min(self, input: Any, min: Any) -> Any:
        return self.clamp(input, min)

    def clamp_max(self, input: Any, max: Any) -> Any:
        return self.clamp(input, None, max)

    def relu(self, input: Any) -> Any:
        return self.clamp(input, 0)

    def gelu(self, input: Any, approximate: str = "none") -> _Value:
        if approximate not in ("none", "tanh"):
            raise SpecError(f"gelu's approximate is {approximate!r:.40}; it must be 'none' or 'tanh'")
        return self._step("gelu" if approximate == "none" else "gelu_tanh", input)

    def float(self, input: Any) -> Any:
        return input

    pos = float


def _not_a_dim(name: str, other: Any) -> _Value:
    if not isinstance(other, _Value):
        raise SpecError(f"{name} of a tensor and a number is not element-wise in torch; use clamp")
    return other


def _lower(builder: _Builder, node: Node, values: dict[Node, Any]) -> Any:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    is_torchs = node.op == "call_method" or any(getattr(each, name, None) is node.target for each in _MODULES)
    arguments = [values[each] if isinstance(each, Node) else each for each in node.args]
    options = {key: values[each] if isinstance(each, Node) else each for key, each in node.kwargs.items()}
    options = {
        key: each
        for key, each in options.items()
        if (key, each) not in (("inplace", False), ("rounding_mode", None))
    }
    op = _SYNONYMS.get(name, name)
    lower: Any = None if op.startswith("_") else getattr(builder, op, None)
    if op in ("neg", "exp", "tanh", "sigmoid", "silu"):
        lower = lambda input: builder._step(op, input)  # noqa: E731
    if not (is_torchs and lower):
        shown = f".{arguments[1]}" if name == "getattr" else name
        raise SpecError(f"elementwise cannot fuse {shown}; it takes {ALLOWED}")
    try:
        inspect.signature(lower).bind(*arguments, **options)
    except TypeError as error:
        raise SpecError(f"elementwise cannot fuse this use of {name}: {error}") from None
    return lower(*arguments, **options)


def trace(function: Callable[..., Any]) -> Expression:
    count, graph = _arity(function), Graph()
    tracer = GraphAppendingTracer(graph)
    inputs = [graph.placeholder(f"x{index}") for index in range(count)]
    try:
        result = function(*(Proxy(node, tracer) for node in inputs))
    except Exception as error:
        advice = "It must not branch on its arguments (as Python's min and max do)"
        raise SpecError(f"elementwise cannot trace the function: {summarise(error)}. {advice}.") from error
    if not isinstance(result, Proxy):
        raise SpecError(
            f"the function returns a {type(result).__name__}; it must return one of its own tensors"
        )
    builder, last = _Builder(count), result.node
    values: dict[Node, Any] = {node: _Value(index) for index, node in enumerate(inputs)}
    for node in graph.nodes:
        if node not in values:
            values[node] = _lower(builder, node, values)
    return builder._finish(values[last])


def _arity(function: Callable[..., Any]) -> int:
    """Parameters with defaults keep those, as constants."""
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):
        raise SpecError(
            f"elementwise cannot count the arguments of {function!r:.60}; pass a lambda"
        ) from None
    count = sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
    if not 1 <= count <= MAX_INPUTS or any(each.kind == each.VAR_POSITIONAL for each in parameters):
        raise SpecError(f"the function must name each of its arguments, 1 to {MAX_INPUTS} of them")
    return count
